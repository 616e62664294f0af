"""The structure of an encoder's output."""

from dataclasses import dataclass

OWN_EMBEDDING = -1
"""The entry of `Embedder.layers` for the embedding that the backbone's library defines."""


def get_token_bag_size(lexical_size: int) -> int:
    """Return the size of the bag of tokens in a lexical block. The bag of bigrams follows it."""
    return lexical_size // 3


@dataclass(frozen=True)
class FeatureLayout:
    """The parts of one encoded row. Raw pixels, tokens and arrays have no embedding and no table features."""

    shape: tuple[int, ...]
    embedding_size: int = 0  # the number of leading features that form a unit-length embedding, or several blocks
    feature_columns: tuple[int, ...] = ()  # the table column index of each remaining feature
    is_pixels: bool = False  # rows are uint8 images
    feature_version: int = 1  # selects the feature map of a ridge head
    layer_sizes: tuple[int, ...] = ()  # the embedding's leading unit-length blocks, one per backbone layer
    lexical_size: int = 0  # the embedding's last block, with hashed bags of tokens and of token bigrams
    added_column_count: int = 0  # the last table columns, which earlier rows lack; each ends in a presence flag
