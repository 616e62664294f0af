"""Finding the part of a text that resembles the training texts, so that a greeting or signature does not drown it."""

import torch
from torch import Tensor

from lifelong.data.rows import Rows
from lifelong.encoders.encoder import Encoder
from lifelong.encoders.tokens import split_sentence_runs
from lifelong.methods.protocols import SupportsWindows

_MIN_DISTANCE = 0.1  # a text that is closer to its class than this is read as a whole
_DISTANCE_WEIGHT = 0.5
_MIN_GAIN = 0.1
_ROWS_PER_BATCH = 64


def select_best_runs(method: SupportsWindows, x: Tensor, embeddings: Tensor, owners: Tensor) -> Tensor:
    """Return the encoded rows `x`, with each atypical text replaced by a run that fits a class clearly better.

    `embeddings` (runs, embedding_size) encode runs of sentences, and `owners` (runs,) are their rows. It is traceable.
    """
    row_count = x.shape[0]
    runs = torch.cat([embeddings, x[:, embeddings.shape[1] :][owners]], 1)  # a run keeps its row's table features
    candidates = torch.cat([x, runs])
    top_scores, distances = method.score_windows(candidates)
    approaches = distances[owners] - distances[row_count:]
    gains = top_scores[row_count:] - top_scores[owners] + _DISTANCE_WEIGHT * approaches
    is_better = (distances[owners] > _MIN_DISTANCE) & (approaches > 0) & (gains > _MIN_GAIN)
    gains = gains.where(is_better, 0.0)
    best_gains = torch.zeros(row_count).scatter_reduce(0, owners, gains, "amax")
    best_indices = (row_count + torch.arange(owners.shape[0])).where(is_better & (gains == best_gains[owners]), 0)
    return candidates[torch.arange(row_count).scatter_reduce(0, owners, best_indices, "amax")]


def select_windows(encoder: Encoder, method: SupportsWindows, rows: Rows, x: Tensor) -> Tensor:
    """Apply `select_best_runs` to the encoded rows `x`. Only the runs of atypical texts are encoded."""
    runs = {index: parts for index, text in enumerate(rows.texts or []) if (parts := split_sentence_runs(text))}
    if not runs:
        return x
    row_indices, selected = torch.tensor(list(runs)), x.clone()
    atypical_indices = row_indices[method.score_windows(x[row_indices]).distances > _MIN_DISTANCE].tolist()
    for start in range(0, len(atypical_indices), _ROWS_PER_BATCH):
        indices = atypical_indices[start : start + _ROWS_PER_BATCH]
        owners = torch.repeat_interleave(torch.tensor([len(runs[index]) for index in indices]))
        embeddings = encoder.embed_inputs([run for index in indices for run in runs[index]], is_exact=False)
        selected[indices] = select_best_runs(method, x[indices], embeddings, owners)
    return selected
