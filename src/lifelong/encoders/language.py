"""Whether a text backbone can read a dataset, judged by its tokenizer."""

import re
from typing import TYPE_CHECKING

import numpy as np

from lifelong import progress
from lifelong.encoders.hub import PretrainedBackbone
from lifelong.encoders.text import TextEmbedder
from lifelong.runtime.device import Runtime

if TYPE_CHECKING:
    from tokenizers import Tokenizer

_SAMPLE_SIZE, _PREFIX_LENGTH = 256, 400  # texts, and the characters of each
_WORD_PATTERN = re.compile(r"[^\W\d_]+")
_MIN_READABLE_FRACTION = 0.45  # of a text's letters; English prose has about 0.85 in whole vocabulary words
_MAX_UNREADABLE_FRACTION = 0.2  # of the texts
_RELIABLE_LETTER_COUNT = 40  # a shorter text has less weight


def compute_unreadable_fraction(tokenizer: "Tokenizer", texts: list[str], is_english_only: bool) -> float:
    """Estimate the fraction of `texts` that consist mostly of words that the tokenizer's model does not know."""
    unknown_ids = set(map(tokenizer.token_to_id, ("[UNK]", "<unk>")))

    def is_readable(word: str) -> bool:
        if is_english_only:
            return word.isascii() and tokenizer.token_to_id(word.lower()) is not None
        return unknown_ids.isdisjoint(tokenizer.encode(word, add_special_tokens=False).ids)

    unreadable_weight = total_weight = 0
    for index in np.unique(np.linspace(0, len(texts) - 1, _SAMPLE_SIZE).astype(int)):
        words = _WORD_PATTERN.findall(texts[index][:_PREFIX_LENGTH])
        letter_count = sum(map(len, words))
        weight = min(letter_count, _RELIABLE_LETTER_COUNT)
        total_weight += weight
        if sum(map(len, filter(is_readable, words))) < _MIN_READABLE_FRACTION * letter_count:
            unreadable_weight += weight
    return unreadable_weight / max(total_weight, 1)


def select_text_backbone(texts: list[str], runtime: Runtime) -> str:
    """Return the name of the English default backbone if it can read `texts`, and otherwise the multilingual one."""
    english = TextEmbedder(PretrainedBackbone(**TextEmbedder.pin_backbone(TextEmbedder.default_backbone)), runtime)
    fraction = compute_unreadable_fraction(english.tokenizer, texts, is_english_only=True)
    if fraction <= _MAX_UNREADABLE_FRACTION:
        return TextEmbedder.default_backbone
    progress.logger.warning(
        f"About {fraction:.0%} of the texts are not English, so the backbone is "
        f'"{TextEmbedder.multilingual_backbone}". To use another, pass `backbone`.'
    )
    return TextEmbedder.multilingual_backbone


def warn_if_unreadable(embedder: TextEmbedder, texts: list[str]) -> None:
    if embedder.pipeline.is_opaque:
        return
    name = embedder.backbone.name
    fraction = compute_unreadable_fraction(embedder.tokenizer, texts, name == embedder.default_backbone)
    if fraction > _MAX_UNREADABLE_FRACTION:
        progress.logger.warning(
            f'The backbone "{name}" reads about {fraction:.0%} of these texts badly, so their labels will be '
            "unreliable. Create a model whose `backbone` knows their language, such as "
            f'"{embedder.multilingual_backbone}".'
        )
