"""Each stated limit holds on each route, under limits on memory and CPU time."""

import json
import os
import subprocess
import sys

import pytest
from pydantic import ValidationError

from lifelong import DataError
from lifelong.data import limits
from lifelong.data.source import Source
from lifelong.serve.schemas import LearnRequest
from tests.data.support import compute_digest, create_schema

EXPECTED_LIMITS = {
    "cell": f"{limits.MAX_CELL_LENGTH:,}",
    "columns": f"{limits.MAX_COLUMN_COUNT:,}",
    "labels": f"{limits.MAX_LABEL_COUNT:,} labels",
    "pixels": f"{limits.MAX_PIXEL_COUNT:,} pixels",
}


@pytest.mark.skipif(sys.platform != "linux", reason="the memory limit is enforced only on Linux")
def test_reader_on_every_route_enforces_limits_in_bounded_memory_and_time(tmp_path, pytestconfig):
    python_path = os.pathsep.join([str(pytestconfig.rootpath), *map(os.path.abspath, sys.path)])
    process = subprocess.run(
        [sys.executable, "-m", "tests.data.limited_reader"],
        cwd=tmp_path,
        env=os.environ | {"PYTHONPATH": python_path, "ARROW_DEFAULT_MEMORY_POOL": "system"},
        capture_output=True,
        text=True,
    )
    assert process.returncode == 0, process.stdout[-300:] + process.stderr[-3000:]
    messages = dict(map(json.loads, process.stdout.splitlines()))
    assert {name.split()[0] for name in messages} == {"valid", *EXPECTED_LIMITS}
    for name, message in messages.items():
        kind = name.split()[0]
        assert not message if kind == "valid" else "limit" in message and EXPECTED_LIMITS[kind] in message, name


@pytest.mark.parametrize(
    "body",
    [
        {"texts": ["x" * (limits.MAX_CELL_LENGTH + 1)]},
        {"rows": [{"x": "1" * (limits.MAX_CELL_LENGTH + 1), "label": "a"}]},
        {"rows": [dict.fromkeys(map(str, range(limits.MAX_COLUMN_COUNT + 1)), 1)]},
    ],
    ids=["text", "cell", "columns"],
)
def test_http_request_over_limit_raises_error(body):
    schema = create_schema({"x": [1], "label": ["a"]})
    with pytest.raises((DataError, ValidationError), match=r"limit is|at most"):
        list(LearnRequest(**body).create_source(schema).iter_chunks())


def test_scan_of_wide_table_reads_each_chunk_a_constant_number_of_times():
    columns = {f"x{index}": ["2.065"] * 25 for index in range(300)} | {"label": ["a"] * 25}
    passes = []
    compute_digest(Source(name="wide", columns=list(columns), iter_chunks=lambda: passes.append(1) or iter([columns])))
    assert len(passes) <= 5
