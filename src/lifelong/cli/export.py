"""The `export` command."""

from pathlib import Path
from typing import Annotated

from typer import Option

from lifelong.cli import options
from lifelong.cli.console import print_message


def write_export(
    model_path: options.ModelPath,
    output: Annotated[
        Path, Option(metavar="PATH", help="An .onnx file, or a directory for a model, an adapter or a backbone.")
    ],
    knowledge: Annotated[
        str | None, Option(metavar="NAME", help="A label or skill that selects the LoRA adapter to export.")
    ] = None,
    inference_only: Annotated[
        bool, Option("--inference-only", help="Write a model that only predicts: no sums, fingerprints or history.")
    ] = False,
    with_backbone: Annotated[
        bool, Option("--with-backbone", help="Include the backbone in that model, so that it works offline.")
    ] = False,
    as_backbone: Annotated[
        bool, Option("--as-backbone", help="Merge the LoRA adapter into a copy of its backbone, for use as --backbone.")
    ] = False,
    adapter_scale: Annotated[float, Option(help="The fraction of the adapter's update that --as-backbone merges.")] = 1,
) -> None:
    """Export MODEL as an inference-only model or as ONNX, or one of its LoRA adapters."""
    from lifelong.export import export_model
    from lifelong.learner import Learner

    export_model(
        Learner.load(model_path),
        output,
        knowledge=knowledge,
        inference_only=inference_only,
        with_backbone=with_backbone,
        as_backbone=as_backbone,
        adapter_scale=adapter_scale,
    )
    print_message(f"Wrote {output}.")
