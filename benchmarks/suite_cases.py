"""The cases of the accuracy suite. docs/analytic.md lists their sources."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
from sklearn.datasets import load_breast_cancer, load_digits, load_wine, make_classification
from sklearn.model_selection import train_test_split

LONG_GREETING = "Dear team, I hope that this message finds you well and that the week has been kind to you. " * 14
GREETINGS = ["Hi there,\n", "Hello, hope you are well. ", "Dear support team,\n\n", "Good morning! "]
SIGNATURES = [
    "\n\nBest regards,\nMaria Lopez\nSenior Buyer, Northfield Ltd",
    "\nThanks in advance, Tom. Sent from my iPhone",
    "\n\nKind regards,\nDr. A. Chen | Tel. 555 0134",
]
EMOJI = {"joy": "😀😁😂🥳🎉😊🤩👍", "anger": "😡😠🤬👿💢👎😤🖕", "food": "🍕🍔🌮🍣🥗🍜🥐🧀", "travel": "🚗🚆🛫🚢🗺🧳🏝🏨"}


class Directories(NamedTuple):
    data: Path  # as for `lifelong bench --data-dir`
    public: Path  # clones of the public repositories, each under its own name


@dataclass
class Case:
    """Frames with the column "label"."""

    train: pd.DataFrame
    test: pd.DataFrame
    increment_count: int = 1  # each increment has its own labels
    off_topic: pd.DataFrame | None = None
    uses_auc: bool = False
    class_weight: str | None = None  # for the baselines


def read_split(directories: Directories, name: str, split: str, row_count: int | None = None) -> pd.DataFrame:
    rows = pd.read_parquet(directories.data / name / f"{split}.parquet")
    rows = rows[[column for column in ("text", "image", "label") if column in rows]]
    return rows if row_count is None else rows.sample(row_count, random_state=0)


def split_rows(rows: pd.DataFrame, test_fraction: float = 0.4, uses_auc: bool = False) -> Case:
    train, test = train_test_split(rows, test_size=test_fraction, random_state=0, stratify=rows.label)
    return Case(train, test, uses_auc=uses_auc)


def to_frame(x: np.ndarray, y: np.ndarray) -> pd.DataFrame:
    return pd.DataFrame(x).add_prefix("x").assign(label=y)


def load_sample(name: str, train_count: int, test_count: int, directories: Directories) -> Case:
    return Case(read_split(directories, name, "train", train_count), read_split(directories, name, "test", test_count))


def load_intents(name: str, increment_count: int, directories: Directories) -> Case:
    train, test = (read_split(directories, name, split) for split in ("train", "test"))
    return Case(train, test, increment_count, read_split(directories, "clinc150", "oos"))


def load_first_labels(name: str, label_count: int, row_count: int, test_count: int, directories: Directories) -> Case:
    """Keep at most `row_count` training rows and `test_count` test rows for each of the first labels."""
    train, test = (read_split(directories, name, split).sample(frac=1, random_state=0) for split in ("train", "test"))
    labels = sorted(set(train.label))[:label_count]
    train, test = (rows[rows.label.isin(labels)].groupby("label") for rows in (train, test))
    off_topic = read_split(directories, "clinc150", "oos")[:500] if "text" in train.obj else None
    return Case(train.head(row_count), test.head(test_count), off_topic=off_topic)


load_tickets = partial(load_first_labels, "banking77", 15, 30, 40)


def load_near_duplicates(directories: Directories) -> Case:
    case = load_tickets(directories)
    copies = case.train[: len(case.train) // 2]
    case.train = pd.concat([case.train, copies.assign(text=copies.text + " Thanks.")])
    return case


def load_long_greeting(directories: Directories) -> Case:
    case = load_tickets(directories)
    return Case(case.train, case.test[:150].assign(text=LONG_GREETING + case.test.text[:150]))


def load_signatures(directories: Directories) -> Case:
    case, rng = load_first_labels("banking77", 77, 30, 5, directories), np.random.default_rng(0)
    texts = [rng.choice(GREETINGS) + text + rng.choice(SIGNATURES) for text in case.test.text]
    return Case(case.train, case.test.assign(text=texts))


def load_uneven_news(directories: Directories) -> Case:
    train, test = (read_split(directories, "agnews", split) for split in ("train", "test"))
    groups = zip(train.groupby("label"), [900, 3, 900, 30], strict=True)
    return Case(pd.concat([rows[:size] for (_, rows), size in groups]), test[::2], class_weight="balanced")


def load_emoji(directories: Directories) -> Case:
    """Generate messages of three emoji, each of which is from another label's set a quarter of the time."""
    rng, everything = np.random.default_rng(0), list("".join(EMOJI.values()))
    labels = rng.choice(list(EMOJI), 700)
    texts = [
        "".join(rng.choice(list(EMOJI[label]) if rng.random() < 0.75 else everything) for _ in range(3))
        for label in labels
    ]
    return split_rows(pd.DataFrame({"text": texts, "label": labels}).drop_duplicates("text"))


def load_chinese(directories: Directories) -> Case:
    path = directories.public / "ChineseNlpCorpus/datasets/online_shopping_10_cats/online_shopping_10_cats.zip"
    rows = pd.read_csv(path).dropna().drop_duplicates("review")
    rows = rows[rows.review.str.len() < 80].groupby("cat").sample(100, random_state=1)
    return split_rows(pd.DataFrame({"text": rows.review, "label": rows.cat}))


def load_chinese_sentiment(directories: Directories) -> Case:
    rows = pd.read_csv(directories.public / "ChineseNlpCorpus/datasets/waimai_10k/waimai_10k.csv")
    return split_rows(rows.rename(columns={"review": "text"}).drop_duplicates("text").sample(1500, random_state=0))


def load_indonesian(directories: Directories) -> Case:
    directory = directories.public / "nusax/datasets/sentiment/indonesian"
    return Case(*(pd.read_csv(directory / f"{split}.csv")[["text", "label"]] for split in ("train", "test")))


def load_lines(text_path: str, label_path: str, row_count: int, directories: Directories) -> Case:
    texts, labels = ((directories.public / path).read_text().split("\n")[:-1] for path in (text_path, label_path))
    rows = pd.DataFrame({"text": texts, "label": labels}).drop_duplicates("text")
    return split_rows(rows[rows.text.str.len() < 300].sample(row_count, random_state=0))


def load_bundled_table(load: Callable[..., tuple[np.ndarray, np.ndarray]], directories: Directories) -> Case:
    return split_rows(to_frame(*load(return_X_y=True)))


def load_public_table(name: str, directories: Directories, uses_auc: bool = False) -> Case:
    rows = pd.read_csv(directories.public / "Datasets" / f"{name}.csv", header=None).add_prefix("x")
    rows = rows.rename(columns={rows.columns[-1]: "label"})
    return split_rows(rows.sample(min(len(rows), 12000), random_state=1), uses_auc=uses_auc)


def load_rare_label(directories: Directories) -> Case:
    rng = np.random.default_rng(0)
    x = rng.standard_normal((9000, 12))
    rows = to_frame(x, (1.3 * x[:, :3].sum(1) + rng.logistic(size=9000) > 5.8).astype(int))
    return Case(rows[:3000], rows[3000:], uses_auc=True)


def load_useless_columns(directories: Directories) -> Case:
    x, y = make_classification(6000, 60, n_informative=8, n_redundant=0, n_classes=3, flip_y=0.05, random_state=7)
    return split_rows(to_frame(x, y))


type Loader = Callable[[Directories], Case]

TUNING_CASES: dict[str, Loader] = {
    "banking77": partial(load_intents, "banking77", 7),
    "clinc150": partial(load_intents, "clinc150", 10),
    "near_duplicates": load_near_duplicates,
    "three_rows_a_label": partial(load_first_labels, "banking77", 15, 3, 40),
    "long_greeting": load_long_greeting,
    "signatures": load_signatures,
    "uneven_agnews": load_uneven_news,
    "review_stars": partial(load_sample, "amazon", 1000, 1000),
    "chinese": load_chinese,
    "indonesian": load_indonesian,
    "thai": partial(
        load_lines,
        "wisesight-sentiment/kaggle-competition/test.txt",
        "wisesight-sentiment/kaggle-competition/test_label.txt",
        2000,
    ),
    "emoji": load_emoji,
    "wine": partial(load_bundled_table, load_wine),
    "breast_cancer": partial(load_bundled_table, load_breast_cancer),
    "digits": partial(load_bundled_table, load_digits),
    "adult": partial(load_public_table, "adult-all"),
    "phoneme": partial(load_public_table, "phoneme"),
    "rare_label": load_rare_label,
    "useless_columns": load_useless_columns,
}
# No default was chosen with these datasets. Keep it so.
HELD_OUT_CASES: dict[str, Loader] = {
    "dbpedia": partial(load_sample, "dbpedia", 700, 700),
    "tweet_emotion": partial(
        load_lines, "tweeteval/datasets/emotion/train_text.txt", "tweeteval/datasets/emotion/train_labels.txt", 2000
    ),
    "chinese_sentiment": load_chinese_sentiment,
    "cifar10": partial(load_first_labels, "cifar10-jpeg", 10, 30, 50),
    "tinyimagenet": partial(load_first_labels, "tinyimagenet", 20, 15, 20),
    "german_credit": partial(load_public_table, "german"),
    "ionosphere": partial(load_public_table, "ionosphere"),
    "sonar": partial(load_public_table, "sonar"),
    "wine_quality": partial(load_public_table, "winequality-white"),
    "mammography": partial(load_public_table, "mammography", uses_auc=True),
}
