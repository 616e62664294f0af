"""Loading malformed state raises `ModelFormatError` with the key path."""

import re
from functools import cache

import pytest

from lifelong import Learner, ModelFormatError
from lifelong.storage.archive import deserialize_tree, serialize_tree
from tests.storage.saved_models import train_small_model
from tests.storage.support import write_state

KEY_PATHS = [  # a method, a key path in its model's state, and a value of the wrong type for that key
    ("analytic", "schema.inputs", 7),
    ("analytic", "schema.problem_type", 7),
    ("analytic", "registry", 7),
    ("analytic", "registry.increment_count", "2"),
    ("analytic", "registry.task_names", None),
    ("analytic", "registry.classes.1.row_count", 1.5),
    ("analytic", "registry.history.0.row_count", "1"),
    ("analytic", "encoder", []),
    ("analytic", "encoder.shape", 12),
    ("analytic", "encoder.pretrained", "name"),
    ("analytic", "encoder.table.knots", {}),
    ("analytic", "encoder.table.is_frozen", 0),
    ("analytic", "method_state", None),
    ("analytic", "method_state.head.moments.sums", [1, 2]),
    ("analytic", "method_state.head.solution.exponent", "2.0"),
    ("er", "method_state.network", 7),
    ("er", "method_state.class_task_ids", [0, 0]),
    ("er", "method_state.class_task_ids", None),
    ("er", "method_state.buffer.seen_count", "48"),
    ("driftnet", "method_state.knowledge_base.groups.0.0.weights", []),
    ("driftnet", "method_state.routing.router.group_class_pairs", 7),
    ("nscl", "method_state.projector.bases", []),
    ("nscl", "method_state.penalty.anchor", {}),
]


@cache
def serialize_small_model(method):
    model = train_small_model("table", method, epoch_count=2).get_model()
    model.method.finalize()
    return model.get_info(), serialize_tree(model.state_dict())


def save_modified_model(method, key_path, modify_node, output_directory):
    """Save a model with valid checksums, after calling `modify_node` with the parent and last key of `key_path`."""
    summary, data = serialize_small_model(method)
    state = node = deserialize_tree(data)
    *parent_keys, key = (int(part) if part.isdecimal() else part for part in key_path.split("."))
    for parent_key in parent_keys:
        node = node[parent_key]
    modify_node(node, key)
    write_state(output_directory, state, summary)
    return output_directory


@pytest.mark.parametrize(("method", "key_path"), sorted({case[:2] for case in KEY_PATHS}))
def test_load_with_missing_key_raises_error_with_key_path(method, key_path, tmp_path):
    model_path = save_modified_model(method, key_path, dict.pop, tmp_path / "model")
    with pytest.raises(ModelFormatError, match=rf'malformed at "{re.escape(key_path)}[".]'):
        Learner.load(model_path)


@pytest.mark.parametrize(("method", "key_path", "value"), KEY_PATHS, ids=str)
def test_load_with_wrong_type_raises_error_with_key_path(method, key_path, value, tmp_path):
    model_path = save_modified_model(method, key_path, lambda node, key: node.update({key: value}), tmp_path / "model")
    with pytest.raises(ModelFormatError, match=rf'malformed at "{re.escape(key_path)}[".]'):
        Learner.load(model_path)


@pytest.mark.parametrize(
    ("key_path", "modify_tensor"),
    [
        ("row_index.segments.0.class_index", lambda tensor: tensor + 100),
        ("method_state.head.moments.sums", lambda tensor: tensor[:, 1:]),
        ("method_state.head.moments.gram_blocks.0", lambda tensor: tensor.double() * float("nan")),
    ],
)
def test_load_with_inconsistent_tensor_raises_error_with_its_parent(key_path, modify_tensor, tmp_path):
    def modify_node(node, key):
        node[key] = modify_tensor(node[key])

    with pytest.raises(ModelFormatError, match=f'malformed at "{".".join(key_path.split(".")[:3])}"'):
        Learner.load(save_modified_model("analytic", key_path, modify_node, tmp_path / "model"))


@pytest.mark.parametrize("key", ["method", "seed", "settings"])
def test_load_with_missing_model_argument_raises_error_with_key_path(key, tmp_path):
    with pytest.raises(ModelFormatError, match=f'malformed at "state.{key}"'):
        Learner.load(save_modified_model("analytic", key, dict.pop, tmp_path / "model"))


def test_load_with_missing_weight_raises_error_naming_it(tmp_path):
    def remove_weight(node, key):
        del node[key]["body.1.weight"]

    with pytest.raises(ModelFormatError, match=r'(?s)malformed at "method_state\.network".*body\.1\.weight'):
        Learner.load(save_modified_model("er", "method_state.network", remove_weight, tmp_path / "model"))
