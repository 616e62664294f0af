"""Format 1 to 2: the encoder."""

from lifelong.storage.migrations.nodes import Node, rename_keys
from lifelong.storage.migrations.pretrained import migrate_v1_pretrained


def migrate_v1_encoder(encoder: Node) -> Node:
    table = rename_keys(encoder["table"], curves="knots", lines="linear_columns", rows="row_count", fixed="is_frozen")
    pretrained = encoder["pretrained"] and migrate_v1_pretrained(encoder["pretrained"])
    features = {"feature_version": 1, "text_features": None, "has_vector_columns": False}
    encoder = rename_keys(encoder, side="image_size", width="embedding_size")
    return encoder | features | {"table": table | {"added_column_count": 0}, "pretrained": pretrained}
