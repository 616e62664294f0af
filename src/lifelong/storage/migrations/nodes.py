"""Operations on the nodes of a state tree."""

from typing import Any

type Node = dict[str, Any]


def rename_keys(node: Node, **new_names: str | None) -> Node:
    """Return a copy of `node` with keys renamed, or dropped if the new name is None."""
    return {new_name: value for key, value in node.items() if (new_name := new_names.get(key, key)) is not None}


def nest_keys(node: Node, parent_key: str, *keys: str) -> Node:
    """Return a copy of `node` with `keys` moved under `parent_key`."""
    return {key: value for key, value in node.items() if key not in keys} | {
        parent_key: {key: node[key] for key in keys}
    }
