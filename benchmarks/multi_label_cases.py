"""The datasets of the multi-label benchmark. docs/multi-label.md lists their sources."""

from collections.abc import Callable, Sequence
from functools import partial
from io import BytesIO
from itertools import cycle
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
from PIL import Image
from sklearn.datasets import load_digits, make_multilabel_classification
from sklearn.utils import shuffle


class Case(NamedTuple):
    """Frames whose column "labels" holds lists."""

    train: pd.DataFrame
    test: pd.DataFrame


def group_rows(rows: pd.DataFrame, sizes: Sequence[int]) -> list[pd.DataFrame]:
    """Shuffle `rows`, and cut them into disjoint groups whose sizes cycle through `sizes`."""
    rows, groups, start = rows.sample(frac=1, random_state=0), [], 0
    for size in cycle(sizes):
        if start + size > len(rows):
            break
        groups.append(rows[start : (start := start + size)])
    return groups


def join_texts(rows: pd.DataFrame, sizes: Sequence[int]) -> pd.DataFrame:
    groups = group_rows(rows, sizes)
    return pd.DataFrame({"text": " ".join(group.text), "labels": sorted(set(group.label))} for group in groups)


def load_ticket_pairs(data: Path, public: Path) -> Case:
    return Case(*(join_texts(pd.read_parquet(data / "banking77" / f"{s}.parquet"), [2]) for s in ("train", "test")))


def load_intent_mixtures(data: Path, public: Path) -> Case:
    """Join one to three requests of the first 60 intents."""
    train, test = (pd.read_parquet(data / "clinc150" / f"{split}.parquet") for split in ("train", "test"))
    labels = sorted(set(train.label))[:60]
    return Case(*(join_texts(rows[rows.label.isin(labels)], [1, 2, 1, 3]) for rows in (train, test)))


def load_emotions(data: Path, public: Path) -> Case:
    directory = public / "GoEmotions-pytorch" / "data" / "original"

    def read_split(split: str, row_count: int) -> pd.DataFrame:
        rows = pd.read_csv(directory / f"{split}.tsv", sep="\t", names=["text", "labels", "id"])[:row_count]
        return pd.DataFrame({"text": rows.text, "labels": rows.labels.str.split(",")})

    return Case(read_split("train", 4000), read_split("test", 1500))


def load_image_pairs(data: Path, public: Path) -> Case:
    """Paste two CIFAR-10 images on the diagonal of a square."""

    def create_row(group: pd.DataFrame) -> dict[str, object]:
        canvas, stream = Image.new("RGB", (64, 64), "gray"), BytesIO()
        for index, cell in enumerate(group.image):
            canvas.paste(Image.open(BytesIO(cell["bytes"])), (32 * index, 32 * index))
        canvas.save(stream, "png")
        return {"image": stream.getvalue(), "labels": sorted(set(group.label))}

    def read_split(split: str, row_count: int) -> pd.DataFrame:
        rows = pd.read_parquet(data / "cifar10-jpeg" / f"{split}.parquet").sample(2 * row_count, random_state=0)
        return pd.DataFrame(map(create_row, group_rows(rows, [2])))

    return Case(read_split("train", 300), read_split("test", 200))


def split_table(x: np.ndarray, indicators: np.ndarray, train_count: int) -> Case:
    rows = pd.DataFrame(x).add_prefix("x").assign(labels=[np.flatnonzero(row).tolist() for row in indicators])
    return Case(rows[:train_count], rows[train_count:])


def load_yeast(data: Path, public: Path) -> Case:
    rows = pd.read_csv(public / "river" / "river" / "datasets" / "yeast.csv.gz")
    return split_table(rows.filter(like="Att").to_numpy(), rows.filter(like="Class").to_numpy(), 1500)


def generate_counts(data: Path, public: Path) -> Case:
    """Generate word counts. Some rows have no label."""
    return split_table(*make_multilabel_classification(4000, 30, n_classes=8, length=100, random_state=0), 2500)


def generate_thresholds(noise: float, data: Path, public: Path) -> Case:
    """Give a row one label for each of its noisy columns that is high."""
    rng = np.random.default_rng(0)
    x = rng.normal(size=(3000, 5))
    return split_table(x, x + noise * rng.normal(size=x.shape) > 0.6, 2000)


def load_digit_properties(data: Path, public: Path) -> Case:
    x, digits = shuffle(*load_digits(return_X_y=True), random_state=0)
    groups = [(1, 3, 5, 7, 9), (2, 3, 5, 7), (0, 6, 8, 9), (7, 8, 9), (0, 1, 4, 9)]
    return split_table(x, np.column_stack([np.isin(digits, group) for group in groups]), 1200)


def limit_rows(load: Callable[[Path, Path], Case], row_count: int, data: Path, public: Path) -> Case:
    train, test = load(data, public)
    return Case(train[:row_count], test)


CASES: dict[str, Callable[[Path, Path], Case]] = {
    "ticket_pairs": load_ticket_pairs,
    "few_ticket_pairs": partial(limit_rows, load_ticket_pairs, 400),
    "intent_mixtures": load_intent_mixtures,
    "emotions": load_emotions,
    "yeast": load_yeast,
    "counts": generate_counts,
    "thresholds": partial(generate_thresholds, 0.3),
    "noisy_thresholds": partial(generate_thresholds, 1.0),
    "digit_properties": load_digit_properties,
    "image_pairs": load_image_pairs,
}
