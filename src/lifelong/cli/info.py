"""The `info` command. It reads only the manifest, and so does not import PyTorch."""

from typing import TYPE_CHECKING, cast

from lifelong.cli import options
from lifelong.cli.console import print_json, print_message, print_table
from lifelong.errors import format_count, format_names
from lifelong.storage.directory import ModelDirectory

if TYPE_CHECKING:
    from lifelong.core.results import ModelInfo

_MAX_ROW_COUNT = 20
_MAX_INPUT_COUNT = 8


def print_info(model_path: options.ModelPath, as_json: options.Json = False) -> None:
    """Show the method, inputs, labels and training history of MODEL."""
    manifest = ModelDirectory(model_path).read_manifest()
    if as_json:
        print_json(manifest["summary"] | {"format": manifest["format"]})
        return
    info = cast("ModelInfo", manifest["summary"])
    label_term = "skill" if info["generation"] else "label"
    print_table(["", ""], _build_overview(info, label_term).items())
    label_rows = [[label, f"{count:,}"] for label, count in sorted(info["counts"].items(), key=lambda item: -item[1])]
    history_rows = [[entry["name"], entry["date"], f"{entry['rows']:,}"] for entry in reversed(info["history"])]
    for header, rows in (([label_term, "rows"], label_rows), (["file", "date", "rows"], history_rows)):
        if rows:
            print_message()
            print_table(header, rows[:_MAX_ROW_COUNT])
        if len(rows) > _MAX_ROW_COUNT:
            print_message(f"and {len(rows) - _MAX_ROW_COUNT:,} more; --json lists all.")


def _build_overview(info: "ModelInfo", label_term: str) -> dict[str, str]:
    """Return the text of each overview line that applies to this model, by title."""
    overview = {"Method": info["method"]}
    if backbone := info["backbone"]:
        overview["Backbone"] = f"{backbone}, with LoRA adapters" if info["tune"] == "lora" else backbone
    if inputs := [f"{name} ({kind})" for name, kind in info["inputs"].items()]:
        suffix = f" and {len(inputs) - _MAX_INPUT_COUNT} more" if len(inputs) > _MAX_INPUT_COUNT else ""
        overview["Inputs"] = ", ".join(inputs[:_MAX_INPUT_COUNT]) + suffix
    output_description = "regression" if info["regression"] else format_count(len(info["labels"]), label_term)
    if info.get("multi_label"):
        output_description += f', any number in a row, joined by "{info["label_separator"]}"'
    overview["Target"] = f"{info['target']} ({output_description})"
    overview["Trained on"] = f"{format_count(info['rows'], 'row')} from {format_count(len(info['history']), 'file')}"
    if info["tasks"]:
        overview["Tasks"] = format_names(info["tasks"])
    group_sizes, layers, room = info.get("groups"), info.get("layers"), info.get("room")  # a plug-in may set any type
    if group_sizes and isinstance(group_sizes, list) and all(isinstance(size, int) for size in group_sizes):
        overview["Groups"] = f"{len(group_sizes)}, with {sum(group_sizes)} minima"
    if isinstance(layers, list) and any(layers) and isinstance(room, float):
        overview["Null space"] = f"{room:.0%} of the layers' input dimensions"
    overview["Raw rows"] = "stored for replay" if info["keeps_rows"] else "none stored"
    undo_note = "" if info["can_undo"] else " (nothing to undo)"
    overview["Version"] = f"{info['version']}{', inference only' if info['inference_only'] else undo_note}"
    return overview
