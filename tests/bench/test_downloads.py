"""Built-in benchmarks from a mock of the hub."""

import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from lifelong.bench.benchmarks import load_benchmark
from lifelong.bench.downloads import HUB_DATASETS, download_split
from lifelong.encoders.download_progress import DownloadProgressBar


@pytest.fixture
def publish_dataset(tmp_path, monkeypatch):
    """A function that makes `columns` the training and test splits of a hub repository."""

    def snapshot_download(repository, tqdm_class, **_):
        assert tqdm_class is DownloadProgressBar
        return tmp_path / repository

    def write_splits(name, columns, label_names=None):
        dataset = HUB_DATASETS[name]
        metadata = {"info": {"features": {dataset.label_column: {"names": label_names}}}}
        for split in ("train", "test"):
            directory = tmp_path / dataset.repository / dataset.configuration / split
            directory.mkdir(parents=True)
            pq.write_table(
                pa.table(columns, metadata={"huggingface": json.dumps(metadata)}), directory / "0000.parquet"
            )

    monkeypatch.setattr("huggingface_hub.snapshot_download", snapshot_download)
    return write_splits


@pytest.fixture
def domains_path(publish_dataset, tmp_path, monkeypatch):
    """Publish CLINC150 with four intents, and return the path from which its domains are downloaded."""
    path, label_names = tmp_path / "domains.json", ["oos", "alarm", "balance", "timer", "transfer"]
    publish_dataset("clinc150", {"text": [f"{name}?" for name in label_names], "intent": range(5)}, label_names)
    monkeypatch.setitem(HUB_DATASETS, "clinc150", HUB_DATASETS["clinc150"]._replace(domains_url=path.as_uri()))
    monkeypatch.setattr("huggingface_hub.cached_assets_path", lambda library_name: tmp_path)
    return path


def test_load_benchmark_downloaded_clinc150_splits_by_domain_and_drops_out_of_scope_rows(domains_path):
    domains_path.write_text(json.dumps({"utility": ["alarm", "timer"], "banking": ["balance", "transfer"]}))
    assert [task.train for task in load_benchmark("clinc150", [], None, 0).tasks] == [
        {"text": ["alarm?", "timer?"], "label": ["alarm", "timer"]},
        {"text": ["balance?", "transfer?"], "label": ["balance", "transfer"]},
    ]
    assert load_benchmark("clinc150", [4], None, 0).tasks[0].test == {"text": ["alarm?"], "label": ["alarm"]}


def test_download_split_with_unavailable_domains_warns(domains_path, log_messages):
    assert download_split("clinc150", "test").keys() == {"text", "label"}
    assert "not by domain" in log_messages.text


def publish_text_datasets(publish_dataset, row_count):
    numbers, labels = list(map(str, range(row_count))), [index * 2 // row_count for index in range(row_count)]
    publish_dataset("banking77", {"text": numbers, "label": labels}, ["lost_card", "top_up"])
    publish_dataset("agnews", {"title": ["Title"] * row_count, "description": numbers, "label": labels})
    publish_dataset("amazon", {"text": numbers, "label": labels})
    publish_dataset("dbpedia", {"title": numbers, "content": numbers, "label": labels})
    publish_dataset("yahoo", {"question_title": numbers, "best_answer": ["", *numbers[1:]], "topic": labels})


def test_load_benchmark_downloaded_skills_has_prompts_and_answers(publish_dataset):
    publish_text_datasets(publish_dataset, 2)
    assert [task.train for task in load_benchmark("skills", [], None, 0).tasks] == [
        {"text": ["0", "1"], "answer": ["lost card", "top up"]},
        {"text": ["0", "1"], "answer": ["Title", "Title"]},
        {"text": ["1"], "answer": ["1"]},
    ]


def test_load_benchmark_downloaded_text4_is_sampled_from_all_labels_unless_full_size(publish_dataset):
    publish_text_datasets(publish_dataset, 9000)
    benchmark = load_benchmark("text4", [], None, 0)
    for task in benchmark.tasks:
        assert (len(task.train["text"]), len(task.test["text"]), len(set(task.test["label"]))) == (4000, 1000, 2)
    assert benchmark.compute_digest() == load_benchmark("text4", [], None, 1).compute_digest()
    assert len(load_benchmark("text4", [], None, 0, is_full_size=True).tasks[0].train["text"]) == 9000
