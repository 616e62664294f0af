"""Throughput of the HTTP server, which runs as a subprocess on loopback."""

import asyncio
import json
import os
import random
import re
import secrets
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import cycle
from pathlib import Path
from tempfile import TemporaryDirectory

from harness import Metrics, measure_seconds, record_measurements, run_cli

from lifelong import Learner
from lifelong.bench.downloads import read_split


@dataclass
class Server:
    port: int
    token: str
    pid: int

    async def post(self, route: str, bodies: Iterator[object]) -> int:
        """Post each body as JSON over one connection, and return the response count.

        It uses a raw stream because an HTTP library would compete with the server for CPU time.
        """
        reader, writer = await asyncio.open_connection("127.0.0.1", self.port)
        prefix = (
            f"POST {route} HTTP/1.1\r\nHost: localhost\r\nAuthorization: Bearer {self.token}\r\n"
            "Content-Type: application/json\r\n"
        )
        response_count = 0
        for body in map(json.dumps, bodies):
            writer.write(f"{prefix}Content-Length: {len(body)}\r\n\r\n{body}".encode())
            headers = (await reader.readuntil(b"\r\n\r\n")).decode()
            response_body = await reader.readexactly(int(re.findall(r"content-length: (\d+)", headers)[0]))
            assert headers.startswith("HTTP/1.1 200"), response_body
            response_count += 1
        writer.close()
        return response_count


@contextmanager
def start_server(model: Path | str) -> Iterator[Server]:
    """Serve `model` on a free port, with learning enabled, until the end of the block."""
    token, command = secrets.token_hex(), [sys.executable, "-m", "lifelong", "serve", model, "--port", "0", "--learn"]
    with subprocess.Popen(command, env=os.environ | {"LIFELONG_TOKEN": token}, stderr=subprocess.PIPE) as process:
        try:
            port = next(match[1] for line in process.stderr or () if (match := re.search(rb"\.0\.1:(\d+)", line)))
            yield Server(int(port), token, process.pid)
        finally:
            process.terminate()


def measure_throughput(data_directory: Path) -> Metrics:
    """Measure requests per second, with one Banking77 text each, and `predict` on the same texts.

    The clients run on the server's machine.
    """
    sample = random.Random(0).sample(list(read_split(data_directory / "banking77", "train")["text"]), 3000)
    texts = cycle(sample)

    async def measure_request_rate(server: Server, client_count: int, duration_seconds: float) -> float:
        def generate_bodies() -> Iterator[object]:
            while time.perf_counter() < start_time + duration_seconds:
                yield {"texts": [next(texts)]}

        start_time = time.perf_counter()
        counts = await asyncio.gather(*(server.post("/predict", generate_bodies()) for _ in range(client_count)))
        return sum(counts) / (time.perf_counter() - start_time)

    with TemporaryDirectory() as model:
        run_cli("learn", model, data_directory / "banking77" / "test.parquet")
        with start_server(model) as server:
            asyncio.run(measure_request_rate(server, 8, 2))  # warm-up
            serial_rate, concurrent_rate = (asyncio.run(measure_request_rate(server, count, 10)) for count in (1, 32))
        learner = Learner.load(model)
        learner.predict(sample[:100])
        bulk_rate = len(sample) / measure_seconds(lambda: learner.predict(sample), 2)
    rates = {"one": serial_rate, "thirty_two": concurrent_rate, "bulk": bulk_rate}
    return rates | {"ratio": concurrent_rate / serial_rate, "bulk_fraction": concurrent_rate / bulk_rate}


if __name__ == "__main__":
    record_measurements({"throughput": measure_throughput})
