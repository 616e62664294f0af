"""A self-contained HTML report, with Matplotlib figures, on a model or a benchmark run."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any, Unpack

from lifelong import progress
from lifelong.bench.records import RESULTS_FILE
from lifelong.data.cells import get_cell_text
from lifelong.data.opening import open_labeled
from lifelong.data.options import DataOptions, InputOptions, Values
from lifelong.data.schema import ColumnSelection, ProblemType, Schema
from lifelong.data.source import Source
from lifelong.defaults import DEFAULT_UNKNOWN_RATE
from lifelong.encoders.cache import reuse_embeddings
from lifelong.errors import ConfigError, LifelongError
from lifelong.learner import Data, Learner, PathLike
from lifelong.report.curation import add_audit_section, add_discovery_section
from lifelong.report.model import add_comparison_section, add_evaluation_section, build_model_page
from lifelong.report.page import Page
from lifelong.report.run import build_run_page

__all__ = ["Page", "report_on"]

_MAX_AUDITED_COUNT = 100


@contextmanager
def _skip_on_error(section: str, error_type: type[LifelongError]) -> Iterator[None]:
    try:
        yield
    except error_type as error:
        progress.logger.warning(f"The report has no {section}. {error}")


def _has_labels(source: Source, schema: Schema, selection: ColumnSelection) -> bool:
    """Return whether `source` has a label column that is not empty, as it is in the output of `discover`."""
    names = [selection.target_column] if selection.target_column else [schema.target, schema.problem_type.keyword]
    if (column := next(filter(None, map(source.find_column, names)), None)) is None:
        return bool(selection.target_column)  # `evaluate` reports that it is missing
    return any(get_cell_text(cell).strip() for chunk in source.iter_chunks() for cell in chunk[column])


@reuse_embeddings()
def report_on(
    subject: Learner | PathLike,
    data: Data = None,
    labels: Values = None,
    *,
    unknown_rate: float = DEFAULT_UNKNOWN_RATE,
    pool: int = 1,
    write: bool = True,
    **options: Unpack[DataOptions],
) -> Page:
    """Build the report that `lifelong report` writes.

    Args:
        subject: A learner, a model directory, or the output directory of `lifelong bench`.
        data: Rows in which to find candidate labels. If they have labels, they are also evaluated, audited, and
            compared between the last two versions. The remaining arguments apply to them, as in `Learner.evaluate`.
        labels: The label of each row, if `data` has no label column.
        unknown_rate: The approximate fraction of in-distribution rows that are flagged as unknown.
        pool: Declares that each `pool` consecutive rows belong to one task.
        write: Whether a generation model generates every answer, which exact match and F1 need.
        **options: The columns and the file format; see `DataOptions`.

    Returns:
        The page, which can be saved as HTML or as separate figures.

    Raises:
        ModelFormatError: `subject` holds neither a readable model nor benchmark results.
        ConfigError: The model has learned nothing, or `data` was passed for a benchmark run.
        DataError: `data` is invalid, or the benchmark results are incomplete.
    """
    if isinstance(subject, Learner):
        title, learner = "Model", subject
    elif (Path(subject) / RESULTS_FILE).is_file():
        if data is not None:
            raise ConfigError(f"{subject} is a benchmark run, which includes its test scores. Omit `data`.")
        return build_run_page(Path(subject))
    else:
        title, learner = Path(subject).resolve().name, Learner.load(Path(subject))
    page = build_model_page(title, learner)
    if data is None:
        return page
    schema = learner.get_model().require_encoder().schema
    source, selection = open_labeled(data, None, options, schema)  # standard input is read once
    has_labels = labels is not None or not schema.problem_type.has_labels or _has_labels(source, schema, selection)
    if has_labels:
        metrics = learner.evaluate(source, labels, unknown_rate=unknown_rate, pool=pool, write=write, **options)
        add_evaluation_section(page, metrics)
    if has_labels and schema.problem_type is ProblemType.CLASSIFICATION:
        with _skip_on_error("label errors", ConfigError):
            add_audit_section(page, learner.audit(source, labels, count=_MAX_AUDITED_COUNT, **options))
    if schema.problem_type.has_labels:
        input_options: Any = {key: value for key, value in options.items() if key in InputOptions.__annotations__}
        with _skip_on_error("clusters", ConfigError) if has_labels else nullcontext():
            add_discovery_section(page, learner.discover(source, unknown_rate=unknown_rate, **input_options))
    if has_labels and not schema.is_generation and any(version["rows"] for version in learner.get_history()[:-1]):
        # The earlier version may be damaged, or lack a task or a column.
        with _skip_on_error("comparison with the previous version", LifelongError):
            add_comparison_section(page, learner.diff(source, labels, **options))
    return page
