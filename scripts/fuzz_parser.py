"""Fuzz the cell and file parsers with Atheris, checking the properties in tests/data/properties.py.

    pip install atheris
    python -m scripts.fuzz_parser cells|files CORPUS_DIRECTORY -max_total_time=3600

The other arguments are libFuzzer's. A run resumes from the corpus, and a failing input is written beside it.
"""

import logging
import sys
import tempfile
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["lifelong"]):
    from tests.data import properties

HEADERS = [b"", b"x,label\n", b"x;y;label\n", b"text\tlabel\n", b'{"label": "a", "x": ']
OUTPUT_DIRECTORY = tempfile.TemporaryDirectory()


def decode_cells(content: bytes) -> list[str]:
    """Decode lines as cells. An invalid byte stands for a fragment of a number or date, which mutation rarely finds."""
    fragments = {0xDC80 + index: properties.FRAGMENTS[index % len(properties.FRAGMENTS)] for index in range(128)}
    return content.decode(errors="surrogateescape").translate(fragments).split("\n")


def check_cells(data: bytes) -> None:
    properties.check_column(decode_cells(data))
    properties.check_labels(decode_cells(data))


def check_file(data: bytes) -> None:
    mode, content = data[0] % (len(HEADERS) + 2) if data else 0, data[1:]
    if mode < len(HEADERS):
        properties.check_file(HEADERS[mode] + content)
    else:
        cells = [cell.replace("\0", "\n") for cell in decode_cells(content)]
        properties.check_output_round_trip(cells, Path(OUTPUT_DIRECTORY.name) / ("a.csv" if mode % 2 else "a.tsv"))


if __name__ == "__main__":
    logging.disable(logging.WARNING)
    check_input, corpus_directory = {"cells": check_cells, "files": check_file}[sys.argv[1]], Path(sys.argv[2])
    corpus_directory.mkdir(parents=True, exist_ok=True)
    defaults = ["-max_len=200", "-timeout=30", f"-artifact_prefix={corpus_directory}-"]
    atheris.Setup([sys.argv[0], *defaults, *sys.argv[2:]], check_input)
    atheris.Fuzz()
