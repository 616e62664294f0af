"""The model card: a Markdown description of a saved model, in the format of the Hugging Face hub."""

import re
from collections.abc import Mapping
from typing import Any

from lifelong.errors import format_count

CARD_NAME = "README.md"
# Part of the model format: it marks the cards that an earlier release generated, too.
GENERATED_MARKER = "<!-- lifelong rewrites this page on every save. Delete this line to keep your own edits. -->"
_MAX_LISTED = 50


def is_hub_name(name: str) -> bool:
    """Return whether `name` has the form "owner/repository"."""
    return bool(re.fullmatch(r"\w[\w.-]*/[\w.-]+", name))


def _escape_markup(value: object) -> str:
    return re.sub(r"[^\w ]|_", lambda match: f"&#{ord(match[0])};", str(value))


def render_card(summary: Mapping[str, Any]) -> str:
    """Render the card from the result of `Learner.info`, without names of data files or local directories."""
    backbone = summary["backbone"] or "none"
    backbone_text = f"`{backbone}`" if is_hub_name(backbone) else _escape_markup(re.split(r"[/\\]", backbone)[-1])
    counts = sorted(summary["counts"].items(), key=lambda item: -item[1])
    lines = ["---", "library_name: lifelong", "tags: [continual-learning]"]
    if is_hub_name(backbone):
        lines.append(f"base_model: {backbone}")
    lines += [
        "---",
        GENERATED_MARKER,
        "",
        f"# A model of {_escape_markup(summary['target'])}",
        "",
        "Load it with `lifelong.Learner.load(path)` to predict or to continue learning.",
        "",
        f"- Method: `{summary['method']}`, tuning `{summary['tune']}`. Backbone: {backbone_text}.",
        f"- Inputs: {', '.join(map(_escape_markup, list(summary['inputs'])[:_MAX_LISTED])) or 'none yet'}.",
        f"- Learned from {format_count(summary['rows'], 'row')} in {format_count(len(summary['history']), 'file')}.",
    ]
    if summary["keeps_rows"]:
        lines.append("- **It stores raw rows for replay.**")
    else:
        lines.append("- It stores no raw rows, but its statistics can reveal much about a label with few rows.")
    if counts:
        lines += ["", "| Label | Rows |", "|---|--:|"]
        lines += [f"| {_escape_markup(label)} | {row_count:,} |" for label, row_count in counts[:_MAX_LISTED]]
    if len(counts) > _MAX_LISTED:
        lines += ["", f"And {len(counts) - _MAX_LISTED:,} more."]
    return "\n".join(lines) + "\n"
