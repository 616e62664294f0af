"""The null-space methods, against the same methods without projection."""

import numpy as np
import pytest

from lifelong import Learner


@pytest.mark.parametrize("method", ["lrfr", "nscl", "adns", "gpm", "owm", "ownnorms"])
def test_projection_reduces_change_of_old_outputs(digits, method):
    def measure_output_change(**settings):
        if method in ("lrfr", "ownnorms"):
            settings["features"] = 32
        learner, x = Learner(method, backbone="mlp", width=128, epochs=15, **settings), digits.get_train(0, 1, 2)[0]
        outputs = []
        for task, labels in enumerate([(0, 1, 2), (3, 4, 5, 6)]):
            learner.learn(*digits.get_train(*labels), task=task)
            outputs.append(np.log(learner.predict_proba(x, task=0)[:, :3] + 1e-9))
        return np.abs(outputs[0] - outputs[1]).mean()

    unprojected_settings = {"alpha": 1e12} if method == "owm" else {"leak": 1}
    assert measure_output_change() < 0.6 * measure_output_change(**unprojected_settings)
