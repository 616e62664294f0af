"""Format 1 to 2: the pinned backbone."""

from lifelong.storage.migrations.nodes import Node


def migrate_v1_pretrained(pretrained: Node) -> Node:
    return pretrained | {"feature_version": 1, "shortcut_length": 0, "shortcut_pooling": None}
