"""The `history` command. Listing reads only the manifest, and so does not import PyTorch."""

from typing import Annotated

from typer import Option

from lifelong.cli import options
from lifelong.cli.console import print_json, print_table
from lifelong.storage.directory import ModelDirectory
from lifelong.storage.manifest import DEFAULT_KEEP_VERSIONS, describe_change, get_versions

KeepVersions = Annotated[
    int | None,
    Option(min=1, metavar="N", help=f"Keep N versions from now on. A new model keeps {DEFAULT_KEEP_VERSIONS}."),
]


def print_history(
    model_path: options.ModelPath,
    as_json: options.Json = False,
    keep_versions: KeepVersions = None,
) -> None:
    """List the kept versions of MODEL, and what changed in each. The last is the current one."""
    if keep_versions is not None:
        with options.edit_learner(model_path) as learner:
            learner.configure(keep_versions=keep_versions)
    versions = get_versions(ModelDirectory(model_path).read_manifest())
    if as_json:
        print_json(versions)
        return
    rows = (
        [info["version"], info["time"][:16].replace("T", " "), f"{info['rows']:,}", describe_change(info["change"])]
        for info in versions
    )
    print_table(["version", "time", "rows", "change"], rows)
