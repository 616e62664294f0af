"""Read oversized and pathological inputs under limits on memory and CPU time, and print each outcome as JSON.

`test_limits.py` runs this in its own process, which the kernel ends if a limit is exceeded.
"""

import gzip
import json
import resource
import struct
import sys
import zipfile
import zlib
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import xlsxwriter

from lifelong.data import limits
from lifelong.data.format1 import Format1ColumnParser
from lifelong.data.images import decode_image
from lifelong.errors import DataError
from tests.data import properties
from tests.data.support import compute_digest

MEMORY_LIMIT = 300 << 20  # bytes, in addition to those in use after the imports
CPU_LIMIT = 40  # seconds for all cases, which take about 10; a quadratic pattern would take hours
LONG_CELL = "x" * (limits.MAX_CELL_LENGTH + 1)


def write_table(route, columns):
    """Return `columns` in the form of `route`: a file suffix, "python" or "records"."""
    path, rows = Path(f"a.{route}"), list(zip(*columns.values(), strict=True))
    records = [dict(zip(columns, row, strict=True)) for row in rows]
    match route:
        case "python" | "records":
            return columns if route == "python" else records
        case "csv":
            path.write_text("".join(",".join(row) + "\n" for row in [columns, *rows]), encoding="utf-8")
        case "json" | "jsonl":
            path.write_text(json.dumps(records) if route == "json" else "\n".join(map(json.dumps, records)))
        case "parquet":
            pq.write_table(pa.table(columns), path, write_statistics=False, use_dictionary=False)
        case "xlsx":
            with xlsxwriter.Workbook(path, {"constant_memory": True}) as workbook:
                sheet = workbook.add_worksheet()
                sheet.xls_strmax = sys.maxsize
                for index, row in enumerate([columns, *rows]):
                    sheet.write_row(index, 0, row)
    return path


def read_table(route, columns):
    compute_digest(write_table(route, columns))


def read_sparse_sheet(cell_name):
    with xlsxwriter.Workbook("sparse.xlsx") as workbook:
        sheet = workbook.add_worksheet()
        for index, row in enumerate([("x", "label")] + [(1, "a")] * 45):
            sheet.write_row(index, 0, row)
        sheet.write(cell_name, " ")
    compute_digest("sparse.xlsx")


def read_compressed_line(name):
    """Read a small file that expands to one very long cell."""
    if name.endswith(".gz"):
        Path(name).write_bytes(gzip.compress(b"x" * 10**7) * 40)
    else:
        with zipfile.ZipFile(name, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
            archive.writestr("xl/sharedStrings.xml", b"<t>" + b"x" * 2 * 10**7)
    compute_digest(name)


def read_png_header(side):
    header = b"IHDR" + struct.pack(">2I5B", side, side, 8, 2, 0, 0, 0)
    decode_image(b"\x89PNG\r\n\x1a\n\0\0\0\r" + header + struct.pack(">I", zlib.crc32(header)) + b"\0\0\0\0IDAT")


def read_long_cells(unit):
    """Read cells of the greatest length in every role, under the grammars of both formats."""
    cell = f"1{unit * (limits.MAX_CELL_LENGTH // len(unit) - 2)}x"
    compute_digest({"x": [cell, "1"], "y": ["1", "2"], "label": [cell, "a"]})
    compute_digest(write_table("csv", {"x": ["1"], "label": ["a"], f'"{cell}"': [f'"{cell}"']}))
    properties.create_parser([cell], Format1ColumnParser).parse_cells([cell])


def create_cases():
    wide = dict.fromkeys(map(str, range(limits.MAX_COLUMN_COUNT)), ("1",)) | {"label": ["a"]}
    labels = list(map(str, range(limits.MAX_LABEL_COUNT + 1)))
    for route in ("csv", "json", "jsonl", "parquet", "xlsx", "python", "records"):
        for name in ("text", "x", "label"):
            yield f"cell {route} {name}", partial(read_table, route, {"x": ["1"], "label": ["a"], name: [LONG_CELL]})
        yield f"columns {route}", partial(read_table, route, wide)
        yield f"labels {route}", partial(read_table, route, {"text": ["a"] * len(labels), "label": labels})
    yield "columns 100,001", partial(read_table, "csv", dict.fromkeys(map(str, range(100_001)), ("1",) * 20))
    yield "columns array", partial(compute_digest, np.zeros((1, 10**6)))
    for name in ("line.csv.gz", "line.jsonl.gz", "line.xlsx"):
        yield f"cell {name}", partial(read_compressed_line, name)
    for side in (12_500, 60_000):
        yield f"pixels {side}", partial(read_png_header, side)
    yield "pixels array", partial(decode_image, np.broadcast_to(np.uint8(0), (20_000, 20_000, 3)))
    for cell_name in ("Z1048576", "XFD1048576"):
        yield f"valid {cell_name}", partial(read_sparse_sheet, cell_name)
    yield "valid xls", partial(compute_digest, Path(__file__).with_name("reference.xls"))  # has a space in IV65536
    for unit in (" ", "1", ",000", "-", "'", "\u0315\u0316"):
        yield f"valid {unit!a}", partial(read_long_cells, unit)


def main():
    used_size = int(Path("/proc/self/statm").read_text().split()[5]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_DATA, (used_size + MEMORY_LIMIT,) * 2)
    resource.setrlimit(resource.RLIMIT_CPU, (CPU_LIMIT,) * 2)
    for name, run_case in create_cases():
        try:
            run_case()
            message = ""
        except DataError as error:
            message = str(error)
        print(json.dumps([name, message]), flush=True)


if __name__ == "__main__":
    main()
