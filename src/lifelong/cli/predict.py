"""The `predict` command."""

from collections.abc import Iterable, Iterator
from itertools import chain
from pathlib import Path
from typing import Annotated

from typer import Option

from lifelong.cli import options
from lifelong.cli.console import print_chunks
from lifelong.data.options import InputOptions
from lifelong.data.schema import ProblemType
from lifelong.defaults import DEFAULT_UNKNOWN_RATE

_ANSWER_COLUMNS = {
    ProblemType.CLASSIFICATION: ("label", "confidence"),
    ProblemType.MULTI_LABEL: ("labels", "confidences"),
    ProblemType.REGRESSION: ("prediction",),
    ProblemType.GENERATION: ("answer", "knowledge"),
}


def _get_arrow_types(column_names: Iterable[str]) -> dict[str, str]:
    """Return the Arrow type of each answer column that is not a string."""
    number_names = (name for name in column_names if name.partition("_")[0] in ("confidence", "prediction"))
    return dict.fromkeys(number_names, "double") | {"unknown": "bool"}


@options.expand_data_options
def predict_rows(
    model_path: options.ModelPath,
    data: options.OptionalDataPath = None,
    text: options.Texts = None,
    output: Annotated[
        Path | None, Option(metavar="FILE", help="Write a .csv, .tsv, .jsonl, .parquet or .xlsx file.")
    ] = None,
    top: Annotated[int, Option(min=1, metavar="K", help="Output the K most probable labels.")] = 1,
    keep: Annotated[
        list[str] | None, Option(metavar="COLUMN", help="Copy an input column to the output; repeatable.")
    ] = None,
    min_confidence: Annotated[
        float | None, Option(min=0, max=1, help="Leave a label empty below this confidence. See evaluate --precision.")
    ] = None,
    unknown_rate: options.UnknownRate = DEFAULT_UNKNOWN_RATE,
    pool: options.Pool = 1,
    settings: options.Settings = None,
    *,
    data_options: InputOptions,
) -> None:
    """Predict each row's label and confidence, and flag out-of-distribution rows as unknown."""
    from lifelong.core.results import Predictions
    from lifelong.data.opening import open_unlabeled
    from lifelong.data.output import convert_chunk, require_distinct_output, write_file
    from lifelong.data.source import Chunk
    from lifelong.export.predictor import TextPredictor

    data_or_texts = options.get_data_or_texts(data, text)
    predictions: Iterator[Predictions]
    empty_table: Chunk = {}
    has_learner_options = settings or keep or data_options or pool > 1
    if text and not has_learner_options and (predictor := TextPredictor.find(model_path)):
        predictions = iter([predictor.predict_texts(text, unknown_rate=unknown_rate, min_confidence=min_confidence)])
    else:
        learner = options.load_learner(model_path, settings)
        schema = learner.get_model().require_encoder().schema
        source, _ = open_unlabeled(data_or_texts, data_options, schema)
        # An input without rows still produces a header.
        empty_table = {name: [] for name in (*_ANSWER_COLUMNS[schema.problem_type], "unknown")}
        if output:
            require_distinct_output(output, source)
        default_columns = ["file"] if source.modality == "image" else []
        kept_columns = list(dict.fromkeys(default_columns + (keep or [])))
        predictions = learner.predictions(
            source,
            unknown_rate=unknown_rate,
            min_confidence=min_confidence,
            pool=pool,
            keep=kept_columns,
            **data_options,
        )
    chunks: Iterable[Chunk] = [empty_table]
    column_types = {}
    if first := next(predictions, None):
        chunks = (convert_chunk(chunk.columns(top, join_lists=True)) for chunk in chain([first], predictions))
        column_types = _get_arrow_types(first.select([]).columns(top))
    if output:
        write_file(chunks, output, column_types)
    else:
        print_chunks(chunks)
