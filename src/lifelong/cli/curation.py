"""The `discover`, `select`, `audit`, `explain` and `embed` commands."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

from lifelong.cli import options
from lifelong.cli.console import print_chunks, print_json, print_message, print_note
from lifelong.data.options import DataOptions, InputOptions
from lifelong.defaults import DEFAULT_UNKNOWN_RATE
from lifelong.errors import ConfigError, format_count

if TYPE_CHECKING:
    from lifelong.curation.annotated_rows import AnnotatedRows
    from lifelong.curation.discovery import Discovery
    from lifelong.data.source import Source
    from lifelong.learner import Learner

_Output = Annotated[
    Path | None, Option(metavar="FILE", help="Write the rows to a .csv, .tsv, .jsonl, .parquet or .xlsx file.")
]
_MAX_TERMINAL_ROW_COUNT = 20  # of an audit


def _open_arguments(
    model_path: Path, data: "Path | Source", output: Path | None, data_options: InputOptions
) -> "tuple[Learner, Source]":
    """Load MODEL and open DATA. An invalid --output is reported now, and not after the work."""
    from lifelong.data.opening import open_labeled
    from lifelong.data.output import require_distinct_output

    learner = options.load_learner(model_path, None)
    source, _ = open_labeled(data, None, DataOptions(**data_options), learner.get_model().require_encoder().schema)
    if output:
        require_distinct_output(output, source)
    return learner, source


def _validate_output(output: Path | None) -> None:
    from lifelong.data.output import validate_output_path

    if output:
        validate_output_path(output)


def _write_rows(rows: "AnnotatedRows", output: Path | None) -> None:
    if output:
        rows.save(output)
        print_note(f"Wrote {format_count(len(rows), 'row')} to {output}.")
    else:
        print_chunks(rows.iter_text_chunks())


def _format_clusters(discovery: "Discovery") -> list[str]:
    lines = []
    for cluster in discovery.clusters:
        lines.append(
            f"Cluster {cluster['cluster']}: {format_count(cluster['rows'], 'row')}, {cluster['unknown']:.0%} unknown, "
            f"nearest label {cluster['nearest_label']}"
        )
        if cluster["keywords"]:
            lines.append(f"  keywords: {', '.join(cluster['keywords'])}")
        lines += [f"  row {row['row']:,}: {row['input']}".removesuffix(": ") for row in cluster["typical_rows"]]
        lines.append("")
    clustered_count = sum(cluster["rows"] for cluster in discovery.clusters)
    return [
        *lines,
        f"Found {format_count(len(discovery.clusters), 'cluster')}, with {clustered_count:,} of "
        f"{format_count(len(discovery), 'row')}. The model flags {sum(discovery.annotations['unknown']):,} as unknown.",
    ]


@options.expand_data_options
def discover_labels(
    model_path: options.ModelPath,
    data: options.DataPath,
    output: _Output = None,
    min_size: Annotated[int, Option(min=2, metavar="N", help="The smallest number of rows in a cluster.")] = 6,
    unknown_rate: options.UnknownRate = DEFAULT_UNKNOWN_RATE,
    as_json: Annotated[bool, Option("--json", help="Print the summary of the clusters as JSON.")] = False,
    *,
    data_options: InputOptions,
) -> None:
    """Group the rows that fit no label into candidate labels, and add the column "cluster"."""
    _validate_output(output)
    learner, source = _open_arguments(model_path, data, output, data_options)
    discovery = learner.discover(source, min_size=min_size, unknown_rate=unknown_rate, **data_options)
    pipes_rows = not (output or as_json or sys.stdout.isatty())
    if as_json:
        print_json(discovery.clusters)
    else:
        for line in _format_clusters(discovery):
            (print_note if pipes_rows else print_message)(line)
    if output or pipes_rows:
        _write_rows(discovery, output)
    elif discovery.clusters and not as_json:
        print_note("To label these rows, write them to a file with --output.")


@options.expand_data_options
def select_rows(
    model_path: options.ModelPath,
    data: options.DataPath,
    count: Annotated[int, Option(min=1, metavar="N", help="The number of rows to select.")] = 100,
    output: _Output = None,
    *,
    data_options: InputOptions,
) -> None:
    """Select the unlabeled rows that are most worth labeling: uncertain, varied and not duplicates."""
    _validate_output(output)
    learner, source = _open_arguments(model_path, data, output, data_options)
    _write_rows(learner.select(source, count, **data_options), output)


@options.expand_data_options
def audit_labels(
    model_path: options.ModelPath,
    data: options.DataPath,
    count: Annotated[
        int | None, Option(min=1, metavar="N", help="Output only the first N rows. Default: all, or 20 on a terminal.")
    ] = None,
    output: _Output = None,
    *,
    data_options: DataOptions,
) -> None:
    """Rank labeled rows, likeliest mistake first, whether or not the model has learned them."""
    _validate_output(output)
    learner, source = _open_arguments(model_path, data, output, data_options)
    is_preview = not (count or output) and sys.stdout.isatty()
    _write_rows(learner.audit(source, count=_MAX_TERMINAL_ROW_COUNT if is_preview else count, **data_options), output)
    if is_preview:
        print_note(f"A terminal shows at most {_MAX_TERMINAL_ROW_COUNT} rows. For more, pass --count or --output.")


@options.expand_data_options
def explain_rows(
    model_path: options.ModelPath,
    data: options.OptionalDataPath = None,
    text: options.Texts = None,
    top: Annotated[int, Option(min=1, metavar="K", help="Output the K words, columns or regions that count most.")] = 3,
    output: _Output = None,
    *,
    data_options: InputOptions,
) -> None:
    """Show the words, columns or image regions that decide each answer, and the runner-up."""
    data_or_texts = options.get_data_or_texts(data, text)
    _validate_output(output)
    learner, source = _open_arguments(model_path, data_or_texts, output, data_options)
    _write_rows(learner.explain(source, top=top, **data_options), output)


@options.expand_data_options
def embed_rows(
    model_path: options.ModelPath,
    data: options.DataPath,
    output: Annotated[
        Path, Option(metavar="FILE", help="A .parquet or .jsonl file for the rows, or a .npy file for the array alone.")
    ],
    *,
    data_options: InputOptions,
) -> None:
    """Write the backbone's features of each row."""
    from lifelong.curation.embedding import validate_embedding_path

    validate_embedding_path(output)
    if not output.parent.is_dir():
        raise ConfigError(f'The directory of `output` must exist, got "{output}".')
    learner, source = _open_arguments(model_path, data, output, data_options)
    _write_rows(learner.embed(source, **data_options), output)
