"""A benchmark is a list of tasks, each with training and test rows."""

import hashlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from lifelong.bench.downloads import download_split, read_split
from lifelong.bench.records import ScoreName
from lifelong.data.cells import get_cell_text
from lifelong.data.rows import serialize_value
from lifelong.data.schema import ColumnSelection, ProblemType
from lifelong.data.source import Chunk, Source, count_rows
from lifelong.errors import ConfigError, DataError, format_names

DEFAULT_TASK_COUNTS = {
    "digits": 5,
    "regression": 2,
    "banking77": 7,
    "clinc150": 10,
    "text4": 4,
    "skills": 3,
    "cifar10": 5,
    "cifar100": 10,
    "tinyimagenet": 25,
}
# Training and test rows of each downloaded dataset, which fit the `cpu` budget. The whole of text4 has 2.3 million.
_DOWNLOAD_ROW_COUNTS = {"text4": (4000, 1000), "skills": (800, 150)}
_SCORE_NAMES: dict[ProblemType, ScoreName] = {
    ProblemType.CLASSIFICATION: "accuracy",
    ProblemType.REGRESSION: "loss",
    ProblemType.GENERATION: "perplexity",
}


@dataclass(frozen=True)
class Task:
    train: Chunk
    test: Chunk


@dataclass(frozen=True)
class Benchmark:
    name: str
    tasks: list[Task]
    target_column: str = "label"
    problem_type: ProblemType = ProblemType.CLASSIFICATION

    @property
    def score_name(self) -> ScoreName:
        """The metric in the score matrix."""
        return _SCORE_NAMES[self.problem_type]

    @property
    def is_generation(self) -> bool:
        return self.problem_type is ProblemType.GENERATION

    @property
    def has_images(self) -> bool:
        return any(name.lower() == "image" for name in self.tasks[0].train)

    @property
    def has_text(self) -> bool:
        return any(name.lower() == "text" for name in self.tasks[0].train)

    def compute_digest(self) -> str:
        """Hash the name of the target column and all rows."""
        digest = hashlib.sha256(self.target_column.encode())
        for column in (cells for task in self.tasks for split in (task.train, task.test) for cells in split.values()):
            digest.update(b"\0".join(map(serialize_value, column)))
        return digest.hexdigest()[:32]


def select_rows(columns: Chunk, row_indices: Sequence[int] | np.ndarray) -> Chunk:
    return {
        name: column[row_indices] if isinstance(column, np.ndarray) else [column[index] for index in row_indices]
        for name, column in columns.items()
    }


def _split_by_values(
    train: Chunk, test: Chunk, column: str, task_values: Sequence[Sequence[str]], drop_column: bool = False
) -> list[Task]:
    """Create one task for each list in `task_values`, from the rows whose `column` has a value in that list."""

    def filter_rows(split: Chunk, values: Sequence[str]) -> Chunk:
        row_indices = np.flatnonzero(np.isin([str(cell) for cell in split[column]], values))
        if not len(row_indices):
            raise DataError(f"The task with {format_names(values, 3)} has no test rows.")
        kept_columns = {name: cells for name, cells in split.items() if name != column or not drop_column}
        return select_rows(kept_columns, row_indices)

    return [Task(filter_rows(train, values), filter_rows(test, values)) for values in task_values]


def _split_by_label(train: Chunk, test: Chunk, column: str, sizes: Sequence[int]) -> list[Task]:
    """Split the sorted labels into tasks. `sizes` is either one task count, or the label count of each task."""
    labels = sorted(
        {str(label) for label in train[column] if label not in (None, "")},
        key=lambda text: text.zfill(9) if text.isdecimal() else text,
    )
    if min(sizes) < 1 or sum(sizes) > len(labels):
        raise ConfigError(
            f"`tasks` must be positive and need at most the {len(labels)} labels of the data, "
            f"got {','.join(map(str, sizes))}."
        )
    groups = np.array_split(labels, sizes[0]) if len(sizes) == 1 else np.split(np.array(labels), np.cumsum(sizes))[:-1]
    return _split_by_values(train, test, column, [group.tolist() for group in groups])


def _split_by_task_column(train: Chunk, test: Chunk, column: str) -> list[Task]:
    if column not in test:
        raise DataError(f'The training rows have a column "{column}", so the test rows must have it too.')
    task_values = [[value] for value in dict.fromkeys(map(str, train[column]))]
    return _split_by_values(train, test, column, task_values, drop_column=True)


def _generate_regression_task(generator: np.random.Generator, sign: int) -> Task:
    """Sample y = sign * (x1 + x2 + x3) + noise, where x2 is 0 if `sign` is positive and equals x1 otherwise."""

    def sample_rows(row_count: int) -> Chunk:
        x = generator.standard_normal((row_count, 3))
        x[:, 1] = x[:, 0] * (1 if sign < 0 else 0)
        return {"x": x, "y": sign * x.sum(1) + generator.normal(0, 0.1, row_count)}

    return Task(sample_rows(10_000), sample_rows(10_000))


def _load_digits() -> tuple[Chunk, Chunk]:
    from sklearn.datasets import load_digits
    from sklearn.model_selection import train_test_split

    x, y = load_digits(return_X_y=True)
    columns: Chunk = {f"pixel{index}": column for index, column in enumerate(x.T)} | {"label": y}
    train_indices, test_indices = train_test_split(np.arange(len(y)), random_state=0, stratify=y)
    return select_rows(columns, train_indices), select_rows(columns, test_indices)


def _create_headline_rows(articles: Chunk) -> Chunk:
    """Use the first line of each article as the answer, and the remaining lines as the prompt."""
    titles, _, bodies = zip(*(text.partition("\n") for text in articles["text"]), strict=True)
    row_indices = [index for index, body in enumerate(bodies) if body.strip()]
    return select_rows({"text": bodies, "answer": titles}, row_indices)


def _create_answer_rows(questions: Chunk) -> Chunk:
    row_indices = [index for index, answer in enumerate(questions["answer"]) if answer and answer.strip()]
    return select_rows({"text": questions["question"], "answer": questions["answer"]}, row_indices)


# No prompt includes an instruction, which would make routing trivial.
_SKILL_CONVERTERS: dict[str, Callable[[Chunk], Chunk]] = {
    "banking77": lambda rows: {"text": rows["text"], "answer": [label.replace("_", " ") for label in rows["label"]]},
    "agnews": _create_headline_rows,
    "yahoo-qa": _create_answer_rows,
}


def _prefix_labels(columns: Chunk, prefix: str) -> Chunk:
    labels = [label if label.startswith(prefix) else f"{prefix}/{label}" for label in columns["label"]]
    return columns | {"label": labels}


def load_benchmark(
    name: str,
    sizes: Sequence[int],
    data_directory: Path | None,
    seed: int,
    label: str | None = None,
    target: str | None = None,
    answer: str | None = None,
    is_full_size: bool = False,
) -> Benchmark:
    """Load a built-in benchmark, or a directory with `train` and `test` files.

    `sizes` is empty for the default split, one task count, or the label count of each task. Unless `is_full_size` is
    set, the downloads of text4 and skills are sampled.
    """

    def load_splits(dataset: str) -> tuple[Chunk, Chunk]:
        if data_directory:
            return read_split(data_directory / dataset, "train"), read_split(data_directory / dataset, "test")
        train_count, test_count = (None, None) if is_full_size else _DOWNLOAD_ROW_COUNTS.get(name, (None, None))
        return download_split(dataset, "train", train_count), download_split(dataset, "test", test_count)

    if name not in DEFAULT_TASK_COUNTS:
        return _load_directory(Path(name), sizes, ColumnSelection(label=label, target=target, answer=answer))
    is_default_split = list(sizes) in ([], [DEFAULT_TASK_COUNTS[name]])
    if name in ("regression", "text4", "skills") and not is_default_split:
        raise ConfigError(f"{name} always has {DEFAULT_TASK_COUNTS[name]} tasks. Omit `tasks`.")
    if name == "regression":
        generator = np.random.default_rng(seed)
        tasks = [_generate_regression_task(generator, sign) for sign in (1, -1)]
        return Benchmark(name, tasks, "y", ProblemType.REGRESSION)
    if name == "skills":
        tasks = [Task(*map(convert, load_splits(dataset))) for dataset, convert in _SKILL_CONVERTERS.items()]
        return Benchmark(name, tasks, "answer", ProblemType.GENERATION)
    if name == "text4":
        datasets = ("agnews", "amazon", "dbpedia", "yahoo")
        tasks = [Task(*(_prefix_labels(split, dataset) for split in load_splits(dataset))) for dataset in datasets]
        return Benchmark(name, tasks)
    train, test = _load_digits() if name == "digits" else load_splits("cifar10-jpeg" if name == "cifar10" else name)
    if "domain" in train and is_default_split:
        return Benchmark(name, _split_by_task_column(train, test, "domain"))
    for split in (train, test):
        split.pop("domain", None)  # as an input, it would reveal the label
    return Benchmark(name, _split_by_label(train, test, "label", sizes or [DEFAULT_TASK_COUNTS[name]]))


def _load_directory(directory: Path, sizes: Sequence[int], selection: ColumnSelection) -> Benchmark:
    if not directory.is_dir():
        raise ConfigError(
            f'"{directory}" is neither a directory nor one of the benchmarks {format_names(DEFAULT_TASK_COUNTS)}.'
        )
    train, test = read_split(directory, "train"), read_split(directory, "test")
    keyword = selection.problem_type.keyword
    train_source = Source.from_columns(f"{directory}/train", train)
    column = train_source.require_column(selection.target_column or keyword, keyword)
    test[column] = test.pop(Source.from_columns(f"{directory}/test", test).require_column(column, keyword))
    train, test = (
        select_rows(split, [index for index, cell in enumerate(split[column]) if get_cell_text(cell).strip()])
        for split in (train, test)
    )
    if "task" in train and not sizes:
        tasks = _split_by_task_column(train, test, "task")
    elif selection.problem_type is not ProblemType.CLASSIFICATION:
        raise ConfigError('Data without labels must be split into tasks by a column "task", with `tasks` omitted.')
    else:
        train.pop("task", None)
        tasks = _split_by_label(train, test, column, sizes or [min(5, max(1, len(set(train[column])) // 2))])
    return Benchmark(str(directory), tasks, column, selection.problem_type)


def subsample_benchmark(benchmark: Benchmark, train_row_count: int, test_row_count: int) -> Benchmark:
    """Reduce the benchmark to about these total row counts, keeping at least one row of every label."""

    def sample_rows(split: Chunk, total_count: int) -> Chunk:
        task_row_count = max(1, total_count // len(benchmark.tasks))
        row_indices = np.random.default_rng(0).permutation(count_rows(split))[:task_row_count]
        if benchmark.problem_type is ProblemType.CLASSIFICATION:
            _, first_indices = np.unique(list(map(str, split[benchmark.target_column])), return_index=True)
            row_indices = np.union1d(row_indices, first_indices)
        return select_rows(split, np.sort(row_indices))

    tasks = [
        Task(sample_rows(task.train, train_row_count), sample_rows(task.test, test_row_count))
        for task in benchmark.tasks
    ]
    return replace(benchmark, tasks=tasks)
