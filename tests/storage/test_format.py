"""The keys of the current model format.

The names of saved fields and settings are the format. If a test here fails after one was added, removed or renamed,
increase `FORMAT_VERSION` and add a migration before updating the tables.
"""

import pytest

from lifelong import Learner
from lifelong.methods import list_methods, load_method
from tests.storage.pinned_keys import parse_keys
from tests.storage.pinned_keys.analytic import ANALYTIC_SETTING_KEYS, ANALYTIC_STATE_KEYS, ENCODER_KEYS
from tests.storage.pinned_keys.pretrained import PRETRAINED_KEYS
from tests.storage.pinned_keys.schema import SCHEMA_KEYS
from tests.storage.pinned_keys.trained import TRAINED_SETTING_KEYS, TRAINED_STATE_KEYS, TRAINED_VARIABLE_KEY_PARENTS
from tests.storage.saved_models import make_increment, train_small_model
from tests.support import make_sentences

VARIABLE_KEY_PARENTS = ("inputs", "column_formats", *TRAINED_VARIABLE_KEY_PARENTS)
REGISTRY_KEYS = parse_keys("""
    registry.task_names registry.increment_count
    registry.classes[].label registry.classes[].task_id registry.classes[].row_count
    registry.classes[].origins registry.classes[].aliases
    registry.classes[].children registry.column_hashes registry.child_means
    registry.history[].id registry.history[].name registry.history[].date registry.history[].row_count
    registry.history[].unindexed is_inference_only row_index.forgotten_classes
    row_index.is_weighted row_index.weight_exponent row_index.decay
    row_index.segments[].key row_index.segments[].class_index
""")

MODEL_KEYS = parse_keys("method backbone tune seed settings method_state") | SCHEMA_KEYS | ENCODER_KEYS | REGISTRY_KEYS
METHOD_STATE_KEYS = ANALYTIC_STATE_KEYS | TRAINED_STATE_KEYS
SETTING_KEYS = ANALYTIC_SETTING_KEYS | TRAINED_SETTING_KEYS


def collect_key_paths(tree, path=""):
    """Return the key paths of the leaves of `tree`. A container without dict keys below it counts as a leaf."""
    paths = set()
    if isinstance(tree, dict):
        for key, child in tree.items():
            name = "*" if path.endswith(VARIABLE_KEY_PARENTS) else key
            paths |= collect_key_paths(child, f"{path}.{name}" if path else name)
    elif isinstance(tree, list):
        paths = {child_path for child in tree for child_path in collect_key_paths(child, f"{path}[]")} - {f"{path}[]"}
    return paths or {path}


def test_key_tables_cover_every_built_in_method():
    assert {method for _, method in METHOD_STATE_KEYS} == set(SETTING_KEYS) == set(list_methods())


@pytest.mark.parametrize(("kind", "method"), METHOD_STATE_KEYS)
def test_method_state_has_pinned_keys(kind, method):
    model = train_small_model(kind, method, epoch_count=4).get_model()
    model.method.finalize()
    state = model.state_dict()
    assert collect_key_paths(state["method_state"]) == METHOD_STATE_KEYS[kind, method]
    assert set(state["settings"]) == set(load_method(method).get_setting_specs()) == parse_keys(SETTING_KEYS[method])


def test_model_state_has_pinned_keys():
    learner = Learner(features=32)
    assert set(learner.get_model().state_dict()) == parse_keys("method backbone tune seed settings")
    learner.learn(**make_increment("table", 0))
    assert collect_key_paths(learner.get_model().state_dict() | {"settings": None, "method_state": None}) == MODEL_KEYS


def test_pretrained_backbone_state_has_pinned_keys(text_backbone):
    learner = Learner(backbone=text_backbone, features=32)
    learner.learn(*make_sentences("food", row_count=2))
    pretrained_state = learner.get_model().state_dict()["encoder"]["pretrained"]
    assert collect_key_paths(pretrained_state) == PRETRAINED_KEYS
