"""The built-in datasets, from a local directory or the Hugging Face Hub."""

import hashlib
import json
from functools import cache
from http.client import HTTPException
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple
from urllib.request import urlopen

import numpy as np

from lifelong.data.files import READERS, open_path
from lifelong.data.objects import concatenate_sources
from lifelong.data.source import Chunk
from lifelong.errors import DataError, ResourceError
from lifelong.progress import logger
from lifelong.storage.atomic import write_atomically

if TYPE_CHECKING:
    import pyarrow as pa


class HubDataset(NamedTuple):
    repository: str
    configuration: str
    inputs: dict[str, tuple[str, ...]]  # each input column, and the hub's columns that are joined as its lines
    label_column: str
    test_split: str = "test"
    domains_url: str | None = None


_CLINC_DOMAINS_URL = (  # the hub's copy lacks the domains
    "https://raw.githubusercontent.com/clinc/oos-eval/828f8093932c8fe6ca7936c3d2e52903b1c523de/data/domains.json"
)
_YAHOO = "community-datasets/yahoo_answers_topics", "yahoo_answers_topics"
HUB_DATASETS = {
    "banking77": HubDataset("PolyAI/banking77", "default", {"text": ("text",)}, "label"),
    "clinc150": HubDataset("clinc/clinc_oos", "plus", {"text": ("text",)}, "intent", domains_url=_CLINC_DOMAINS_URL),
    # This copy keeps the title apart, which the `skills` benchmark needs.
    "agnews": HubDataset("sh0416/ag_news", "default", {"text": ("title", "description")}, "label"),
    "amazon": HubDataset("SetFit/amazon_reviews_multi_en", "default", {"text": ("text",)}, "label"),
    "dbpedia": HubDataset("fancyzhx/dbpedia_14", "dbpedia_14", {"text": ("title", "content")}, "label"),
    "yahoo": HubDataset(*_YAHOO, {"text": ("question_title", "best_answer")}, "topic"),
    "yahoo-qa": HubDataset(*_YAHOO, {"question": ("question_title",), "answer": ("best_answer",)}, "topic"),
    "cifar10-jpeg": HubDataset("uoft-cs/cifar10", "plain_text", {"image": ("img",)}, "label"),
    "cifar100": HubDataset("uoft-cs/cifar100", "cifar100", {"image": ("img",)}, "fine_label"),
    "tinyimagenet": HubDataset("zh-plus/tiny-imagenet", "default", {"image": ("image",)}, "label", "valid"),
}
_OUT_OF_SCOPE_LABEL = "oos"  # in CLINC150


def read_split(directory: Path, split: str) -> Chunk:
    """Read all columns of the "train" or "test" split, which is a file of any format or a directory of images."""
    paths = [path for suffix in ("", *READERS) if (path := directory / f"{split}{suffix}").exists()]
    if not paths:
        raise DataError(f"{directory} has no {split} file, such as {split}.csv or {split}.parquet.")
    source = concatenate_sources([open_path(paths[0])])
    chunks = list(source.iter_chunks())
    columns = {name: [cell for chunk in chunks for cell in chunk[name]] for name in source.columns}
    if image_column := source.find_column("image"):
        columns[image_column] = [directory / cell if isinstance(cell, str) else cell for cell in columns[image_column]]
    return columns


def _download_table(dataset: HubDataset, split: str) -> "pa.Table":
    import pyarrow.parquet as pq
    from huggingface_hub import snapshot_download

    from lifelong.encoders.download_progress import DownloadProgressBar

    pattern = f"{dataset.configuration}/{dataset.test_split if split == 'test' else split}/*.parquet"
    try:
        directory = snapshot_download(
            dataset.repository,
            repo_type="dataset",
            revision="refs/convert/parquet",
            allow_patterns=pattern,
            tqdm_class=DownloadProgressBar,
        )
        return pq.read_table(sorted(Path(directory).glob(pattern)))
    except Exception as error:  # the errors of the hub client, its HTTP library and the OS have no common base
        raise ResourceError(
            f"{dataset.repository} could not be downloaded ({type(error).__name__}). Pass `data_dir` with a local copy."
        ) from None


@cache
def _download_domains(url: str) -> dict[str, str]:
    """Return the domain of each label, from a JSON file that lists each domain's labels. Empty if it is unavailable."""
    from huggingface_hub import cached_assets_path

    cache_path = cached_assets_path("lifelong") / f"{hashlib.sha256(url.encode()).hexdigest()[:16]}.json"
    try:
        if not cache_path.is_file():
            with urlopen(url, timeout=30) as response:
                write_atomically(cache_path, json.dumps(json.load(response)).encode())
    except (OSError, ValueError, HTTPException) as error:
        logger.warning(f"{url} could not be downloaded ({error}), so labels are split in sorted order, not by domain.")
        return {}
    return {label: domain for domain, labels in json.loads(cache_path.read_bytes()).items() for label in labels}


def download_split(name: str, split: str, max_row_count: int | None = None) -> Chunk:
    """Download a split of a hub dataset, with the columns of a local copy. A larger split is sampled reproducibly."""
    dataset = HUB_DATASETS[name]
    table = _download_table(dataset, split)
    if max_row_count is not None and len(table) > max_row_count:
        table = table.take(np.sort(np.random.default_rng(0).choice(len(table), max_row_count, replace=False)))
    metadata = json.loads((table.schema.metadata or {}).get(b"huggingface", "{}"))
    label_names = metadata.get("info", {}).get("features", {}).get(dataset.label_column, {}).get("names")
    labels = [label_names[label] if label_names else str(label) for label in table[dataset.label_column].to_pylist()]
    columns = {}
    for column, hub_columns in dataset.inputs.items():
        rows = zip(*(table[hub_column].to_pylist() for hub_column in hub_columns), strict=True)
        columns[column] = [row[0] if column == "image" else "\n".join(filter(None, row)) for row in rows]
    columns["label"] = labels
    if dataset.domains_url and (domains := _download_domains(dataset.domains_url)):
        columns["domain"] = [domains.get(label) for label in labels]
    row_indices = [index for index, label in enumerate(labels) if label != _OUT_OF_SCOPE_LABEL]
    return {column: [cells[index] for index in row_indices] for column, cells in columns.items()}
