"""Metrics that compare generated answers with reference answers."""

import math
import re
from collections import Counter
from collections.abc import Sequence
from typing import NotRequired, TypedDict


class GenerationMetrics(TypedDict):
    """The evaluation of a generation model. `exact_match` and `f1` are present only if answers were generated."""

    rows: int
    perplexity: float
    exact_match: NotRequired[float]
    f1: NotRequired[float]
    knowledge: dict[str, float]  # the fraction of rows that each knowledge source answered
    unknown: NotRequired[float]  # the fraction of rows flagged as unknown


def tokenize_answer(text: str) -> list[str]:
    """Split `text` into lowercase words without punctuation or articles, as in SQuAD."""
    return [word for word in re.findall(r"[^\W_]+", text.casefold()) if word not in ("a", "an", "the")]


def compute_token_f1(prediction: str, reference: str) -> float:
    """Compute the word-level F1 score of an answer, ignoring letter case, punctuation and articles.

    >>> compute_token_f1("The red door", "red door, open.")
    0.8

    Args:
        prediction: The generated answer.
        reference: The correct answer.

    Returns:
        The harmonic mean of word precision and recall, or 1.0 if neither answer has any words.
    """
    predicted, expected = Counter(tokenize_answer(prediction)), Counter(tokenize_answer(reference))
    return 2 * (predicted & expected).total() / (predicted + expected).total() if predicted or expected else 1.0


class GenerationEvaluator:
    """Accumulates generation metrics over chunks of rows."""

    def __init__(self) -> None:
        self.row_count = self.token_count = self.generated_count = self.match_count = 0
        self.loss_sum = self.f1_sum = 0.0
        self.knowledge_counts: Counter[str] = Counter()

    def add_losses(self, losses: Sequence[float], token_counts: Sequence[int], knowledge: Sequence[str]) -> None:
        """Add each reference answer's mean token loss, its token count, and the knowledge source that was used."""
        self.row_count += len(losses)
        self.token_count += sum(token_counts)
        self.loss_sum += sum(loss * count for loss, count in zip(losses, token_counts, strict=True))
        self.knowledge_counts.update(knowledge)

    def add_answers(self, predictions: Sequence[str], references: Sequence[str]) -> None:
        """Add generated answers and their reference answers."""
        pairs = zip(map(tokenize_answer, predictions), map(tokenize_answer, references), strict=True)
        self.generated_count += len(predictions)
        self.match_count += sum(predicted == expected for predicted, expected in pairs)
        self.f1_sum += sum(map(compute_token_f1, predictions, references))

    def compute_metrics(self) -> GenerationMetrics:
        """Compute the metrics of all added rows. `row_count` must be positive."""
        perplexity = math.exp(self.loss_sum / self.token_count)
        knowledge = {name: count / self.row_count for name, count in self.knowledge_counts.most_common()}
        if not self.generated_count:
            return {"rows": self.row_count, "perplexity": perplexity, "knowledge": knowledge}
        return {
            "rows": self.row_count,
            "perplexity": perplexity,
            "exact_match": self.match_count / self.generated_count,
            "f1": self.f1_sum / self.generated_count,
            "knowledge": knowledge,
        }
