"""A scikit-learn classifier that wraps a `Learner`."""

from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.utils import Tags
from sklearn.utils.multiclass import check_classification_targets, is_multilabel, unique_labels
from sklearn.utils.validation import check_is_fitted, validate_data
from torch import nn

from lifelong.learner import Data, Learner, PathLike


class LifelongClassifier(ClassifierMixin, BaseEstimator):
    """A classifier whose `partial_fit` accepts new labels without forgetting the old ones.

    `X` is a numeric array, a list of texts, or a data frame with columns of any type. For several labels in a row,
    `y` is an indicator matrix (rows, labels), and so are the predictions. Later calls may append columns to it.

    >>> model = LifelongClassifier(settings={"features": 256}).fit([[0.0], [0.1]], ["low", "low"])
    >>> model.partial_fit([[5.0], [5.2]], ["high", "high"]).predict([[0.05], [5.1]]).tolist()
    ['low', 'high']

    Args:
        method: The method's name; "analytic" by default.
        backbone: A hub name, a local directory, a built-in architecture or a `torch.nn.Module`.
        tune: What is trained: "head", "lora" or "all".
        seed: The seed of all randomness.
        settings: Settings of the method, by name.

    Attributes:
        learner_: The fitted `Learner`.
        classes_: The sorted labels, or the column indices of an indicator matrix.
    """

    learner_: Learner
    classes_: np.ndarray

    def __init__(
        self,
        method: str | None = None,
        *,
        backbone: nn.Module | PathLike | None = None,
        tune: str | None = None,
        seed: int = 0,
        settings: dict[str, Any] | None = None,
    ) -> None:
        self.method, self.backbone, self.tune, self.seed, self.settings = method, backbone, tune, seed, settings

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        tags.classifier_tags.multi_label = True
        return tags

    def _validate_inputs(self, X: Any, reset: bool) -> Data:
        """Convert `X` to a numeric array, unless it is a data frame with named columns or a sequence of texts."""
        if hasattr(X, "columns") and all(isinstance(name, str) for name in X.columns):
            return validate_data(self, X, reset=reset, skip_check_array=True)
        if getattr(X, "ndim", 1) == 1 and hasattr(X, "__iter__") and all(isinstance(value, str) for value in X):
            return {"text": list(X)}
        return validate_data(self, X, reset=reset, ensure_all_finite="allow-nan")

    def fit(self, X: Data, y: ArrayLike) -> Self:
        """Discard any fitted state, and call `partial_fit`."""
        self.__dict__.pop("learner_", None)
        return self.partial_fit(X, y)

    def partial_fit(self, X: Data, y: ArrayLike, classes: ArrayLike | None = None) -> Self:
        """Learn rows with new labels, known labels, or both.

        Args:
            X: The inputs.
            y: The label of each row, or an indicator matrix.
            classes: Optional labels to add to `classes_`. They have zero probability until they are learned.

        Returns:
            This estimator.

        Raises:
            ValueError: `X` or `y` is invalid. The errors of `Learner.learn` are subclasses of it.
        """
        is_first_call = not hasattr(self, "learner_")
        is_multi_label = y is not None and is_multilabel(y)
        y = validate_data(self, y=y, reset=False, multi_output=is_multi_label)
        check_classification_targets(y)
        X = self._validate_inputs(X, reset=is_first_call)
        label_sets = (
            np.arange(np.shape(y)[1]) if is_multi_label else y,
            None if is_first_call else self.classes_,
            classes,
        )
        all_classes = unique_labels(*(labels for labels in label_sets if labels is not None))
        if is_first_call:
            settings = self.settings or {}
            learner = Learner(self.method, backbone=self.backbone, tune=self.tune, seed=self.seed, **settings)
        else:
            learner = self.learner_
        inputs = list(getattr(X, "columns", ())) if is_first_call else []  # so that no identifier column is dropped
        learner.learn(X, y, inputs=inputs, multi_label=is_multi_label, again=True, trust_labels=True)
        self.learner_, self.classes_ = learner, all_classes
        return self

    def predict_proba(self, X: Data) -> np.ndarray:
        """Return probabilities (rows, classes), with columns in the order of `classes_`."""
        check_is_fitted(self, "learner_")
        learner_probabilities = self.learner_.predict_proba(self._validate_inputs(X, reset=False))
        probabilities = np.zeros((len(learner_probabilities), len(self.classes_)))
        np.add.at(probabilities.T, np.searchsorted(self.classes_, self.learner_.classes_), learner_probabilities.T)
        return probabilities

    def predict(self, X: Data) -> np.ndarray:
        """Return the most probable label of each row, or an indicator matrix if the estimator was fitted on one."""
        probabilities = self.predict_proba(X)
        if (threshold := self.learner_.get_model().get_label_threshold()) is not None:
            return (probabilities >= threshold).astype(int)
        return self.classes_[probabilities.argmax(1)]
