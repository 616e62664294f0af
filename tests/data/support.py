"""A reference table, and functions that parse data without a model."""

from datetime import date

from lifelong.data.dataset import Dataset
from lifelong.data.inference import infer_schema
from lifelong.data.opening import open_labeled
from lifelong.data.rows import concatenate_rows
from lifelong.data.statistics import scan_dataset

REFERENCE_COLUMNS = {
    "size": [1234.5, -0.25, None],
    "day": [date(2024, 1, 31), date(2024, 2, 1), date(2023, 12, 25)],
    "color": ["red", None, "dark blue"],
    "label": ["café", "007", "NA"],
}


def create_schema(data, **options):
    return infer_schema(*open_labeled(data, None, options))


def open_dataset(data, schema_data=None, *, is_labeled=True, **options):
    """Open `data` under the schema of `schema_data`, or else under its own."""
    schema = create_schema(schema_data) if schema_data is not None else None
    source, selection = open_labeled(data, None, options, schema)
    return Dataset(source, schema or infer_schema(source, selection), selection, is_labeled=is_labeled)


def parse_rows(data, schema_data=None, **options):
    return concatenate_rows(list(open_dataset(data, schema_data, **options)))


def compute_digest(data, schema_data=None, **options):
    return scan_dataset(open_dataset(data, schema_data, **options), is_regression=False).digest


def parse_numbers(data, schema_data=None, **options):
    """Return the numeric cells of `data` by row."""
    return parse_rows(data, schema_data, is_labeled=False, **options).numbers.tolist()


def create_table(cells):
    """Return a labeled table whose column "x" has `cells`, beside a constant column."""
    return {"x": cells, "y": [0] * len(cells), "label": ["a"] * len(cells)}


def write_text(directory, text, name="a.csv", encoding="utf-8"):
    """Write `text` without newline translation, and return the path."""
    (directory / name).write_bytes(text.encode(encoding))
    return directory / name
