"""The `serve` command."""

import os
from pathlib import Path
from typing import Annotated

from typer import Option

from lifelong.cli import options
from lifelong.serve import serve_model
from lifelong.storage.directory import ModelDirectory
from lifelong.storage.manifest import DEFAULT_MAX_DROP


def run_server(
    model_path: options.ModelPath,
    host: Annotated[
        str, Option(help="The address to listen on. A non-loopback address requires a token in LIFELONG_TOKEN.")
    ] = "127.0.0.1",
    port: Annotated[int, Option(min=0, max=65535, help="The port to listen on; 0 selects a free port.")] = 8000,
    allow_learning: Annotated[
        bool, Option("--learn", help="Enable the routes that change MODEL. Requires a token in LIFELONG_TOKEN.")
    ] = False,
    check: Annotated[
        Path | None, Option(metavar="FILE", help="Reject a /learn request that lowers the accuracy on these rows.")
    ] = None,
    max_drop: Annotated[
        float, Option(min=0, max=1, help="The largest decrease in accuracy that --check accepts.")
    ] = DEFAULT_MAX_DROP,
    max_body: Annotated[float, Option(min=0, metavar="MB", help="The maximum size of a request body.")] = 16,
) -> None:
    """Serve predictions over HTTP, and reload MODEL whenever a new version is saved."""
    ModelDirectory(model_path).read_manifest()  # reports an invalid path before the slow import of PyTorch
    serve_model(
        model_path,
        host=host,
        port=port,
        token=os.environ.get("LIFELONG_TOKEN") or None,
        allow_learning=allow_learning,
        max_body_bytes=int(max_body * 2**20),
        check_path=check,
        max_drop=max_drop,
    )
