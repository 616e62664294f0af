"""Multinomial naive Bayes on a text's hashed tokens and bigrams, whose scores are added to those of the ridge head.

It needs sums per class and no Gram matrix, so it reads thousands of features at little cost.
"""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor
from torch.nn.functional import normalize

from lifelong.encoders.layout import FeatureLayout
from lifelong.linear.random_features import AMPLITUDE

_SCORE_FACTOR = 0.02 / AMPLITUDE
_PSEUDO_ROW_COUNT = 20  # average rows that are added to each class
_MIN_TERM_COUNT = AMPLITUDE / 4  # added to the total of each term


def get_term_count(layout: FeatureLayout) -> int:
    """Return the number of hashed terms, which is 0 unless the input is text alone."""
    return 0 if layout.feature_columns else 2 * layout.lexical_size


def count_terms(layout: FeatureLayout, x: Tensor) -> Tensor:
    """Return the length-normalized counts (rows, terms) in encoded rows, as float integers up to `AMPLITUDE`."""
    bags = x[:, layout.embedding_size - get_term_count(layout) // 2 : layout.embedding_size] * AMPLITUDE
    return torch.cat([bags, -bags], 1).relu_().round_()


@dataclass(frozen=True)
class NaiveBayes:
    term_sums: Tensor  # (classes, terms)
    background: Tensor  # (terms,): the distribution over all classes
    pseudocount: float

    def _compute_weights(self, term_sums: Tensor) -> Tensor:
        """Return the scaled log ratio of the smoothed distribution of each row of `term_sums` to the background."""
        totals = term_sums.sum(1, keepdim=True) + self.pseudocount
        return (term_sums / self.background).add_(self.pseudocount).div_(totals).log_().mul_(_SCORE_FACTOR)

    @cached_property
    def weights(self) -> Tensor:
        return self._compute_weights(self.term_sums)

    def score_held_out(self, counts: Tensor, class_indices: Tensor, held_out_sums: Tensor) -> Tensor:
        """Score `counts` (rows, terms), with each row's `held_out_sums` subtracted from the sums of its class."""
        own_weights = self._compute_weights((self.term_sums[class_indices] - held_out_sums).clamp_(min=0))
        own_scores = (counts * own_weights).sum(1, keepdim=True)
        return (counts @ self.weights.T).scatter_(1, class_indices[:, None], own_scores)


def fit_naive_bayes(term_sums: Tensor, row_count: float) -> NaiveBayes:
    """Fit the sums (classes, terms) of `count_terms` over `row_count` rows."""
    term_sums = term_sums.float().clamp(min=0)  # a weighted subtraction can leave a negative rounding error
    totals = term_sums.sum(0)
    pseudocount = _PSEUDO_ROW_COUNT * max(float(totals.sum()) / row_count, 1.0)
    return NaiveBayes(term_sums, normalize(totals + _MIN_TERM_COUNT, p=1, dim=0), pseudocount)
