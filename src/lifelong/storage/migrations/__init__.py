"""Pure functions that convert a saved model from each format to the next.

The migration from a released format is frozen: it names that format's keys and methods literally, and imports nothing
that can change. Migrating a summary must not import PyTorch, so that `lifelong info` stays fast.
"""

from collections.abc import Callable
from typing import NamedTuple

from lifelong.errors import ModelFormatError
from lifelong.storage.migrations.analytic import migrate_v1_analytic_method, migrate_v1_analytic_settings
from lifelong.storage.migrations.encoder import migrate_v1_encoder
from lifelong.storage.migrations.nodes import Node, rename_keys
from lifelong.storage.migrations.registry import migrate_v1_registry, migrate_v1_summary
from lifelong.storage.migrations.schema import migrate_v1_schema
from lifelong.storage.migrations.trained import migrate_v1_settings, migrate_v1_trained_method

FORMAT_VERSION = 2


def _migrate_v1_method(method: str, state: Node) -> Node:
    return migrate_v1_analytic_method(state) if method == "analytic" else migrate_v1_trained_method(method, state)


def _migrate_v1_settings(node: Node) -> Node:
    return migrate_v1_analytic_settings(node) if node["method"] == "analytic" else migrate_v1_settings(node)


def _migrate_v1_state(state: Node) -> Node:
    state = _migrate_v1_settings(state) | {"seed": int(state["seed"])}
    if "schema" not in state:  # nothing has been learned
        return state
    return rename_keys(state, ledger=None, learned=None) | {
        "schema": migrate_v1_schema(state["schema"]),
        "encoder": migrate_v1_encoder(state["encoder"]),
        **migrate_v1_registry(state),
        "method_state": _migrate_v1_method(state["method"], state["learned"]),
    }


def _migrate_v1_summary(summary: Node) -> Node:
    return migrate_v1_summary(_migrate_v1_settings(summary))


class _Migration(NamedTuple):
    state: Callable[[Node], Node]
    summary: Callable[[Node], Node]


_MIGRATIONS = {1: _Migration(_migrate_v1_state, _migrate_v1_summary)}  # by the format that they read


def _apply_migrations(node: Node, format_version: int, part: str) -> Node:
    try:
        for version in range(format_version, FORMAT_VERSION):
            node = getattr(_MIGRATIONS[version], part)(node)
    except (LookupError, TypeError, AttributeError, ValueError, ArithmeticError, RuntimeError) as error:
        cause = f'the key "{error.args[0]}" is missing' if isinstance(error, KeyError) else str(error)
        raise ModelFormatError(
            f"The saved {part} is not valid in format {format_version}: {cause}. Restore the model from a backup."
        ) from None
    return node


def migrate_state(state: Node, format_version: int) -> Node:
    """Convert the state tree of one model version from `format_version` to the current format."""
    return _apply_migrations(state, format_version, "state")


def migrate_summary(summary: Node, format_version: int) -> Node:
    """Convert the summary in a manifest from `format_version` to the current format."""
    return _apply_migrations(summary, format_version, "summary")
