"""Shared code of the benchmark scripts: process launching, timing, and recording in results.json."""

import argparse
import json
import os
import re
import subprocess
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from lifelong.bench.runner import describe_environment
from lifelong.data.source import Chunk
from lifelong.runtime.device import Runtime

RESULTS_PATH = Path(__file__).with_name("results.json")
PEER_PYTHON = Path(__file__).parents[1] / ".peers" / "everyday" / "bin" / "python"

# A child process inherits its parent's peak memory, so programs are launched from a minimal interpreter.
_LAUNCHER_CODE = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
"""

type Metrics = dict[str, Any]
type Measurement = Callable[[Path], object]
"""Takes the data directory, and returns the JSON value to record."""


def run_cli(*arguments: object) -> str:
    """Run a lifelong command in a subprocess, and return its standard output."""
    command = [sys.executable, "-m", "lifelong", *map(str, arguments)]
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


def _measure_process(*command: object) -> tuple[Metrics, list[str]]:
    """Return a process's wall time and peak memory, and the lines of its standard output."""
    start_time = time.perf_counter()
    output = subprocess.check_output([sys.executable, "-c", _LAUNCHER_CODE, *map(str, command)], text=True)
    *lines, peak_kilobytes = output.splitlines()
    return {"seconds": time.perf_counter() - start_time, "megabytes": int(peak_kilobytes) / 1024}, lines


def measure_cli(*arguments: object) -> Metrics:
    """Return the wall time and peak memory of a lifelong command."""
    return _measure_process(sys.executable, "-m", "lifelong", *arguments)[0]


def measure_workload(name: str, *arguments: object, python: Path | str = sys.executable) -> Metrics:
    """Run the function `name` of workloads.py in a subprocess. Return its metrics, wall time and peak memory."""
    process_metrics, lines = _measure_process(python, Path(__file__).with_name("workloads.py"), name, *arguments)
    return process_metrics | json.loads(lines[-1])


def measure_peer_workload(name: str, *arguments: object) -> Metrics:
    """Call `measure_workload` with the interpreter that `make peers` installs."""
    return measure_workload(name, *arguments, python=PEER_PYTHON)


def measure_seconds(function: Callable[[], object], repeat_count: int = 1) -> float:
    """Return the minimum wall time of `repeat_count` calls."""
    durations = []
    for _ in range(repeat_count):
        start_time = time.perf_counter()
        function()
        durations.append(time.perf_counter() - start_time)
    return min(durations)


def read_peak_megabytes(pid: int) -> float:
    """Return the peak resident memory of a running process on Linux."""
    return int(re.findall(r"VmHWM:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[0]) / 1024


def concatenate_splits(splits: Sequence[Chunk], *column_names: str) -> Chunk:
    return {name: [cell for split in splits for cell in split[name]] for name in column_names}


def record_measurements(measurements: Mapping[str, Measurement]) -> None:
    """Run the measurements that the command line names, and write each result to results.json."""
    parser = argparse.ArgumentParser()
    parser.add_argument("data", type=Path, help="the dataset directory, as for `lifelong bench --data-dir`")
    parser.add_argument("names", nargs="*", help=f"the measurements to run; by default all: {', '.join(measurements)}")
    arguments = parser.parse_args()
    os.environ.pop("LIFELONG_CACHE", None)
    for name in arguments.names or measurements:
        metrics = measurements[name](arguments.data)
        print(name, json.dumps(metrics), flush=True)
        command = f"python benchmarks/{Path(sys.argv[0]).name} DATA {name}"
        records = json.loads(RESULTS_PATH.read_text()) if RESULTS_PATH.exists() else {}
        records[name] = {"command": command, "metrics": metrics, **describe_environment(Runtime.resolve())}
        lines = (f" {json.dumps(key)}: {json.dumps(records[key])}" for key in sorted(records))
        RESULTS_PATH.write_text("{\n" + ",\n".join(lines) + "\n}\n")
