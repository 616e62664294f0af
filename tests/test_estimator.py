import pickle

import numpy as np
import pandas as pd
from scipy.sparse import csr_array
from sklearn.metrics import f1_score
from sklearn.model_selection import cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import check_estimator

from lifelong.estimator import LifelongClassifier
from tests.support import TOPICS, make_sentences

SMALL_SETTINGS = {"features": 128}


def test_classifier_passes_sklearn_estimator_checks():
    results = check_estimator(LifelongClassifier(settings=SMALL_SETTINGS), on_fail=None, on_skip=None)
    assert {result["check_name"]: result["exception"] for result in results if result["status"] == "failed"} == {}
    assert sum(result["status"] == "passed" for result in results) > 45


def test_classifier_in_pipeline_cross_validates_accurately(digits):
    pipeline = make_pipeline(StandardScaler(), LifelongClassifier(settings={"features": 512}))
    assert cross_val_score(pipeline, digits.x, digits.y, cv=2).min() > 0.9


def test_partial_fit_new_labels_are_retained_after_pickling(text_backbone):
    classifier = LifelongClassifier(backbone=text_backbone, settings=SMALL_SETTINGS)
    for topic in TOPICS:
        classifier.partial_fit(*make_sentences(topic))
    assert classifier.classes_.tolist() == sorted(TOPICS)
    assert pickle.loads(pickle.dumps(classifier)).score(*make_sentences(*TOPICS, seed=1)) > 0.9


def test_fit_data_frame_with_missing_values_predicts_training_labels():
    frame, labels = pd.DataFrame({"size": [1.0, None, 2.0] * 9, "color": ["red", "blue", None] * 9}), [1, 2, 3] * 9
    assert LifelongClassifier(settings=SMALL_SETTINGS).fit(frame, labels).score(frame, labels) == 1


def test_partial_fit_indicator_matrix_with_appended_column_predicts_indicators():
    x = np.random.default_rng(0).normal(size=(600, 3))
    y, classifier = (x > 0.5).astype(int), LifelongClassifier(settings=SMALL_SETTINGS)
    is_early = y[:400, 2] == 0
    classifier.partial_fit(x[:400][is_early], y[:400][is_early, :2])
    classifier.partial_fit(x[:400][~is_early], csr_array(y[:400][~is_early]))
    assert classifier.classes_.tolist() == [0, 1, 2]
    assert f1_score(y[400:], classifier.predict(x[400:]), average="micro") > 0.9
