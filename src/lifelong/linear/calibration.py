"""Probabilities and in-distribution scores for a head that has no held-out records, such as a router's.

Both derive from two statistics of the sums: the mean leverage of a row, and the fraction of the labels' variance that
generalized cross-validation expects the head to explain. The constants were tuned on held-out training rows of about
twenty text, image and table datasets.

An *in-distribution score* estimates the fraction of in-distribution inputs that are less typical than a given one.
"""

import math

import torch
from torch import Tensor
from torch.nn.functional import normalize, one_hot, softplus

_MAX_PSEUDOCOUNT = 30.0
_BETA_CONCENTRATION = 2.4  # of the distribution that the top scores of in-distribution inputs follow


def estimate_held_out_scores(counts: Tensor, training_scores: Tensor, degrees_of_freedom: float) -> Tensor:
    """Estimate each class's mean leave-one-out score from `training_scores`, its mean score on its training rows."""
    residual_count = float(counts.sum()) - len(counts)
    within_class_leverage = (degrees_of_freedom - training_scores.sum()).clamp(min=0) / max(residual_count, 1)
    leverage = (training_scores + within_class_leverage * (counts - 1)) / counts
    return (1 - (1 - training_scores) / (1 - leverage).clamp(min=1e-3)).clamp(0.01, 1)


def fit_pseudocount(counts: Tensor, held_out_scores: Tensor) -> float:
    """Return the k for which a class of n rows scores about n / (n + k) on new rows of its own."""
    scores, counts = held_out_scores[counts > 1], counts[counts > 1]
    return float(((1 - scores).sum() / (scores / (counts - 1)).sum().clamp(min=1e-9)).clamp(max=_MAX_PSEUDOCOUNT))


def compute_class_gains(counts: Tensor, pseudocount: float) -> Tensor:
    """Return the factor (classes,) that compensates the shrinkage of each class's scores."""
    gains = 1 + pseudocount / counts
    return gains * counts.sum() / (gains @ counts)


def compute_score_exponent(explained_variance: float, leverage: float, class_count: int) -> float:
    """Return the exponent that sharpens least-squares scores, which are a smoothed posterior, into probabilities."""
    class_count_term = math.log(min(max(class_count, 2), 200) / 2) ** 2
    return 1 + 3 * explained_variance**4 + 1.8 * math.sqrt(leverage) + 0.07 * class_count_term


def compute_probabilities(scores: Tensor, exponent: float) -> Tensor:
    """Normalize the positive part of `scores` (rows, classes), raised to `exponent`."""
    positive_scores = softplus(scores, beta=100).clamp(min=1e-6)
    return (exponent * positive_scores.log()).softmax(1)


def compute_grouped_probabilities(scores: Tensor, exponent: float, class_groups: Tensor) -> Tensor:
    """Compute probabilities that serve to select a group, where `class_groups` (classes,) is each class's group.

    Similar classes split their group's score, which the exponent would penalize. A group's probability is therefore
    the geometric mean of its classes' total and of the probability of their summed score, which is noisier.
    """
    membership = one_hot(class_groups.unique(return_inverse=True)[1]).to(scores)
    probabilities = compute_probabilities(scores, exponent) + 1e-30
    group_factors = (compute_probabilities(scores @ membership, exponent) / (probabilities @ membership)).sqrt()
    return normalize(probabilities * (group_factors @ membership.T), p=1)


def compute_score_cdf(explained_variance: float) -> Tensor:
    """Tabulate the expected distribution function of in-distribution top scores, from chance level to 1."""
    from scipy.special import betainc

    alpha, beta = _BETA_CONCENTRATION * explained_variance, _BETA_CONCENTRATION * (1 - explained_variance)
    return torch.from_numpy(betainc(alpha, beta, torch.linspace(0, 1, 1025).numpy())).float()


def evaluate_score_cdf(top_scores: Tensor, cdf: Tensor, class_count: int) -> Tensor:
    """Return the in-distribution scores (rows,) that the top scores imply."""
    above_chance = ((top_scores - 1 / class_count) / (1 - 1 / class_count)).clamp(0, 1)
    return cdf[(above_chance * (len(cdf) - 1)).round().long()]


def compute_distance_score(distance_ratios: Tensor, uses_distance_only: bool) -> Tensor:
    """Return the in-distribution scores (rows,) that squared distances imply, relative to their typical value.

    The ratios are modeled as log-normal. If top scores are tested too, the tail is long and catches only far outliers.
    """
    return (1 - torch.erf(distance_ratios.log() / (0.37 if uses_distance_only else 1.5) / math.sqrt(2))) / 2
