"""Checks for new labels that are probably a mistake in the data. `trust_labels` turns them off."""

from collections.abc import Mapping

from lifelong import progress
from lifelong.core.datasets import ValidatedDataset
from lifelong.data.label_sets import DEFAULT_LABEL_SEPARATOR, find_joined_labels
from lifelong.data.labels import MINOR_DIFFERENCES, simplify_label
from lifelong.data.rows import Label
from lifelong.errors import DataError


def _check_joined_labels(data: ValidatedDataset, new_texts: list[str], known: Mapping[str, Label]) -> None:
    is_multi_label = data.dataset.schema.is_multi_label
    remedy = "create a new model with `multi_label=True`" if known else "pass `multi_label=True`"
    if joined := find_joined_labels(new_texts, known):
        text, separator = joined
        if is_multi_label:
            remedy = f'pass `label_separator="{separator}"`'
        elif separator != DEFAULT_LABEL_SEPARATOR:
            remedy += f' and `label_separator="{separator}"`'
        raise DataError(
            f'The label "{text[:60]}" looks like several labels. To learn them separately, {remedy}. '
            "If it is one label, pass `trust_labels=True`."
        )
    if not is_multi_label and (text := next((text for text in new_texts if DEFAULT_LABEL_SEPARATOR in text), "")):
        progress.logger.warning(f'"{text[:60]}" is learned as one label. If it is several, {remedy}.')


def _check_unique_labels(new_texts: list[str], row_count: int) -> None:
    are_decimals = all("." in text and text.lstrip("-").replace(".", "", 1).isdecimal() for text in new_texts)
    if len(new_texts) > 0.9 * row_count and row_count >= (20 if are_decimals else 200):
        raise DataError(
            f"The {row_count:,} rows have {len(new_texts):,} distinct new labels. Check that `label` "
            "selects the correct column. To predict a number, use `target`; to accept them, `trust_labels=True`."
        )


def _check_similar_labels(new_texts: list[str], known: Mapping[str, Label]) -> None:
    canonical = {simplify_label(text): text for text in known}
    for text in new_texts:
        similar = canonical.setdefault(simplify_label(text), text)
        if similar in known:
            raise DataError(
                f'The label "{text}" differs from the known label "{similar}" only in {MINOR_DIFFERENCES}. '
                "Correct the data or rename the label. If they are distinct, pass `trust_labels=True`."
            )
        if similar != text:
            progress.logger.warning(f'"{similar}" and "{text}" are learned as two labels. Use rename to merge them.')


def validate_labels(data: ValidatedDataset, known: Mapping[str, Label]) -> None:
    """Raise `DataError` or warn if `data` has suspicious labels that are not `known`."""
    if not data.statistics.labels and data.dataset.has_empty_label_cells:
        raise DataError(
            f'The column "{data.dataset.target_column}" of {data.dataset.source.name} is empty. To learn that no label '
            "applies to any of these rows, pass `trust_labels=True`."
        )
    new_texts = [text for text in data.statistics.labels if text not in known]
    if not new_texts:
        return
    if data.dataset.schema.problem_type.has_labels:
        _check_joined_labels(data, new_texts, known)
    _check_unique_labels(new_texts, data.statistics.row_count)
    _check_similar_labels(new_texts, known)
