"""The text features of version 2: several layers of the backbone, and hashed bags of tokens and bigrams.

The sums of a model are made of these features, so everything here is part of the model format.
"""

from dataclasses import replace
from typing import TypedDict

import torch
from torch import Tensor
from torch.nn.functional import normalize, pad

from lifelong.encoders.bert import STATIC_LAYERS
from lifelong.encoders.layout import OWN_EMBEDDING, get_token_bag_size
from lifelong.encoders.text import TextEmbedder
from lifelong.encoders.tokens import PADDING_ID, pad_token_ids, split_token_windows
from lifelong.errors import ConfigError

_LARGE_VOCABULARY_SIZE = 100_000
_HASH_MULTIPLIER, _HASH_MODULUS = 48_271, 2**31 - 1


class TextFeatures(TypedDict):
    layers: list[int]  # as in `Embedder.layers`
    layer_sizes: list[int]
    lexical_size: int


def select_text_features(embedder: TextEmbedder, is_static: bool) -> TextFeatures | None:
    """Return the features for a new model, or None if the backbone exposes only its embedding."""
    if is_static:
        embedder, layers = replace(embedder, layers=STATIC_LAYERS), list(STATIC_LAYERS)
        if not embedder.bert_options:
            raise ConfigError(f'`fast=True` requires a standard BERT as `backbone`, got "{embedder.backbone.name}".')
    elif embedder.pipeline.is_opaque:
        return None
    else:
        count = embedder.layer_count
        layers = [OWN_EMBEDDING, *(sorted({0, count // 3, 2 * count // 3}) if count > 1 else [])]
    is_large = embedder.tokenizer.get_vocab_size() > _LARGE_VOCABULARY_SIZE
    sizes = embedder.get_layer_sizes(layers)
    return TextFeatures(layers=layers, layer_sizes=sizes, lexical_size=3072 if is_large else 1536)


def _sum_windows(values: Tensor, window_owners: Tensor) -> Tensor:
    """Sum `values` (windows, size) by text. The windows are ordered as in `TokenWindows`."""
    text_count = values.shape[0] - window_owners.shape[0]
    return values[:text_count].scatter_add(0, window_owners[:, None].expand(-1, values.shape[1]), values[text_count:])


def _hash_integers(values: Tensor) -> Tensor:
    hashes = (values + 2) * _HASH_MULTIPLIER % _HASH_MODULUS
    return hashes * hashes % _HASH_MODULUS * _HASH_MULTIPLIER % _HASH_MODULUS


def _fill_bag(hashes: Tensor, is_token: Tensor, window_owners: Tensor, size: int) -> Tensor:
    """Return a unit-length bag (texts, size) of the `hashes` at tokens. Each selects an index and a sign."""
    counts = is_token.new_zeros(hashes.shape[0], 2 * size).scatter_add_(1, hashes % (2 * size), is_token)
    is_present = (_sum_windows(counts, window_owners) if window_owners.shape[0] else counts).sign_()
    return normalize(is_present[:, :size] - is_present[:, size:])


def hash_tokens(token_ids: Tensor, window_owners: Tensor, size: int) -> Tensor:
    """Return the bags (texts, size) of the tokens and of the bigrams in the padded `token_ids`."""
    hashes, is_token = _hash_integers(token_ids.long()), (token_ids != PADDING_ID).float()
    bigram_hashes = _hash_integers((31 * pad(hashes, (1, 0))[:, :-1] + hashes) % _HASH_MODULUS)
    token_bag_size = get_token_bag_size(size)
    token_bag = _fill_bag(hashes, is_token, window_owners, token_bag_size)
    return torch.cat([token_bag, _fill_bag(bigram_hashes, is_token, window_owners, size - token_bag_size)], 1)


def combine_windows(embeddings: Tensor, token_ids: Tensor, window_owners: Tensor, features: TextFeatures) -> Tensor:
    """Return the features of each text from the `embeddings` and padded `token_ids` of its windows. It is traceable.

    The embeddings are averaged, weighted by the square root of their windows' lengths.
    """
    if window_owners.shape[0]:
        weighted = embeddings * (token_ids != PADDING_ID).float().sum(1, keepdim=True).sqrt()
        blocks = _sum_windows(weighted, window_owners).split(features["layer_sizes"], 1)
        embeddings = torch.cat(list(map(normalize, blocks)), 1)
    return torch.cat([embeddings, hash_tokens(token_ids, window_owners, features["lexical_size"])], 1)


def encode_texts(embedder: TextEmbedder, features: TextFeatures, texts: list[str]) -> Tensor:
    """Return the unit-length blocks (rows, sum(layer_sizes) + lexical_size) of `texts`."""
    sequences, owners = split_token_windows(
        embedder.tokenizer, texts, embedder.pipeline.prompt, use_first_only=bool(embedder.max_tokens)
    )
    token_ids = torch.from_numpy(pad_token_ids(sequences))
    return combine_windows(embedder.embed_token_ids(token_ids), token_ids, torch.tensor(owners).long(), features)
