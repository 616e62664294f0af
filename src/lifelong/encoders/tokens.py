"""Texts as token IDs, in windows. This module does not import PyTorch, and everything here is part of the format."""

import math
import re
import unicodedata
from collections.abc import Sequence
from functools import cache
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from lifelong import progress
from lifelong.errors import format_count

if TYPE_CHECKING:
    from tokenizers import Tokenizer

PADDING_ID = -1

# Typical inputs, whose statistics calibrate int8 layers and standardize the inputs of a trained head.
SAMPLE_SENTENCES = [
    "Rain is expected in the north on Tuesday, and 14 roads may close.",
    "Could you tell me why my order has not come?",
    "I loved the first chapter, but the rest was dull!",
    "The company said its profit rose by a third last year.",
    "Boil the rice, add salt, and leave it for ten minutes.",
    "She scored twice, and the home team won the final.",
    "A cell divides only after it has copied its genes.",
    "please help, my laptop will not start and i need it for school",
]

_MAX_WINDOW_COUNT = 4  # of a text beyond the backbone's limit: its first windows, and its last
_MAX_CHARACTERS_PER_TOKEN = 16
_BOUNDARY_PATTERN = re.compile(r"(?<=[.!?])\s+|(?<=[。！？])|\s*\n\s*")
_MAX_SEGMENT_COUNT = 48
_MAX_TEXT_LENGTH = 8000  # characters that are split into sentences, half from each end

# Emoji. Every code point here has had a name since Unicode 15.0, and names never change.
_SYMBOL_RANGES = [
    *[(0x231A, 0x231B), (0x23E9, 0x23FA), (0x2600, 0x27BF), (0x2B50, 0x2B55), (0x1F300, 0x1F3FA), (0x1F400, 0x1F64F)],
    *[(0x1F680, 0x1F6D7), (0x1F7E0, 0x1F7EB), (0x1F90C, 0x1F9FF), (0x1FA70, 0x1FA7C), (0x1FA80, 0x1FA88)],
    *[(0x1FA90, 0x1FABD), (0x1FABF, 0x1FAC5), (0x1FACE, 0x1FADB), (0x1FAE0, 0x1FAE8), (0x1FAF0, 0x1FAF8)],
]
_SKIN_TONES = range(0x1F3FB, 0x1F400)


@cache
def get_symbol_names() -> dict[int, str]:
    """Return the replacement of each emoji by code point. Tokenizers map most emoji to one unknown token."""
    code_points = (code for first, last in _SYMBOL_RANGES for code in range(first, last + 1))
    return {code: f" {unicodedata.name(chr(code)).lower()} " for code in code_points} | dict.fromkeys(_SKIN_TONES, "")


def spell_symbols(text: str) -> str:
    return text if text.isascii() else text.translate(get_symbol_names())


def pad_token_ids(sequences: Sequence[Sequence[int] | np.ndarray], length: int | None = None) -> np.ndarray:
    """Truncate or right-pad each sequence to `length`, by default the longest. Returns int32 (rows, length)."""
    length = length or max(map(len, sequences))
    padded = np.full((len(sequences), length), PADDING_ID, np.int32)
    for row, token_ids in zip(padded, sequences, strict=True):
        row[: len(token_ids)] = token_ids[:length]
    return padded


def split_by_length(lengths: np.ndarray, token_budget: int) -> list[np.ndarray]:
    """Return the row indices of batches of about `token_budget` tokens, longest rows first, to minimize padding."""
    row_indices, batches, start = np.argsort(-lengths, kind="stable"), [], 0
    while start < len(row_indices):
        batches.append(row_indices[start : start + max(1, token_budget // int(lengths[row_indices[start]]))])
        start += len(batches[-1])
    return batches


def _split_special_pieces(tokenizer: "Tokenizer") -> None:
    """Stop a Unigram model, whose vocabulary includes the special tokens, from matching "</s>" in a text."""
    from tokenizers import Regex, models, pre_tokenizers

    tokens = [token.content for token in tokenizer.get_added_tokens_decoder().values() if token.special]
    if tokens and isinstance(tokenizer.model, models.Unigram):
        pattern = "|".join(f"{re.escape(token[0])}(?={re.escape(token[1:])})" for token in tokens)
        steps = tokenizer.pre_tokenizer, pre_tokenizers.Split(Regex(pattern), "merged_with_previous")
        tokenizer.pre_tokenizer = pre_tokenizers.Sequence(list(filter(None, steps)))


def configure_tokenizer(tokenizer: "Tokenizer", max_length: int, feature_version: int) -> "Tokenizer":
    """Make `tokenizer` truncate at `max_length` without padding, and return it."""
    tokenizer.no_padding()
    tokenizer.enable_truncation(max_length)
    tokenizer.encode_special_tokens = True  # "[SEP]" in the user's text is ordinary text
    if feature_version > 1:
        _split_special_pieces(tokenizer)
    return tokenizer


def describe_windows(tokenizer: "Tokenizer", uses_token_windows: bool, uses_sentence_runs: bool) -> dict[str, object]:
    """Return the parameters with which another program can split texts as this module does."""
    return {
        "clip_length": _get_clip_length(tokenizer),
        "max_window_count": _MAX_WINDOW_COUNT if uses_token_windows else 1,
        "sentence_boundary": _BOUNDARY_PATTERN.pattern if uses_sentence_runs else None,
    }


def _get_clip_length(tokenizer: "Tokenizer") -> int:
    """Return the number of characters that are read from each end of a text, which bounds its time."""
    assert tokenizer.truncation
    return _MAX_CHARACTERS_PER_TOKEN * tokenizer.truncation["max_length"] * _MAX_WINDOW_COUNT


class TokenWindows(NamedTuple):
    sequences: list[list[int]]  # the first window of each text, followed by all further windows
    owners: list[int]  # the index of the text that each further window belongs to


def split_token_windows(tokenizer: "Tokenizer", texts: list[str], prompt: str, use_first_only: bool) -> TokenWindows:
    """Tokenize `texts`, with emoji as their names, in windows of the tokenizer's truncation length."""
    length = _get_clip_length(tokenizer)
    clipped = (text if len(text) <= 2 * length else f"{text[:length]} {text[-length:]}" for text in texts)
    encodings = tokenizer.encode_batch_fast([prompt + spell_symbols(text) for text in clipped])
    windows, skipped_count = TokenWindows([encoding.ids or [0] for encoding in encodings], []), 0
    for index, encoding in enumerate([] if use_first_only else encodings):
        further = encoding.overflowing
        skipped_count += len(further) >= _MAX_WINDOW_COUNT
        for window in further[:-1][: _MAX_WINDOW_COUNT - 2] + further[-1:]:
            windows.sequences.append(window.ids)
            windows.owners.append(index)
    if skipped_count:
        progress.logger.warning(
            f"Skipped the middle of {format_count(skipped_count, 'text')} of more than "
            f"{length // _MAX_CHARACTERS_PER_TOKEN:,} tokens."
        )
    return windows


def split_sentence_runs(text: str) -> list[str]:
    """Return the distinct runs of one or two sentences in `text`, and of three if it is short, but not all of it."""
    if len(text) > _MAX_TEXT_LENGTH:
        text = f"{text[: _MAX_TEXT_LENGTH // 2]}\n{text[-_MAX_TEXT_LENGTH // 2 :]}"
    sentences = list(filter(None, _BOUNDARY_PATTERN.split(text)))
    if len(sentences) < 2:
        return []
    step = math.ceil(len(sentences) / _MAX_SEGMENT_COUNT)
    segments = [" ".join(sentences[start : start + step]) for start in range(0, len(sentences), step)]
    sizes = range(1, min(3 if len(segments) > 8 else 4, len(segments)))
    runs = (segments[start : start + size] for size in sizes for start in range(len(segments) - size + 1))
    return list(dict.fromkeys(map(" ".join, runs)))
