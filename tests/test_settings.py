"""Conversion and validation of settings."""

import math
from dataclasses import dataclass

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from lifelong import ConfigError, Learner
from lifelong.methods import list_methods, load_method
from lifelong.settings import Component, collect_setting_specs, setting


@dataclass(kw_only=True, eq=False)
class ExampleComponent(Component):
    count: int = setting(3, "An integer", minimum=1, maximum=100)
    fraction: float = setting(0.5, "A bounded number", maximum=1)
    scale: float = setting(1.0, "An unbounded number", minimum=-math.inf)
    limit: int | None = setting(None, "An optional integer", minimum=1)
    mode: str = setting("none", "A choice", choices=("none", "fast"))
    enabled: bool = setting(False, "A boolean")


def validate_setting(name, value):
    return collect_setting_specs(ExampleComponent)[name].validate(name, value)


def assert_converted(name, value, expected):
    result = validate_setting(name, value)
    assert (result, type(result)) == (expected, type(expected))


def assert_rejected(name, value, message):
    with pytest.raises(ConfigError, match=message) as raised:
        validate_setting(name, value)
    assert raised.value.parameter == name


@given(st.integers(1, 100), st.sampled_from([int, str, np.int64, np.uint8]))
def test_validate_integer_in_bounds_returns_int(value, convert):
    assert_converted("count", convert(value), value)


@given(st.integers(max_value=0) | st.integers(min_value=101), st.sampled_from([int, str]))
def test_validate_integer_out_of_bounds_reports_constraint_and_value(value, convert):
    assert_rejected("count", convert(value), f'must be an integer between 1 and 100, got "{value}"')


@given(st.floats(0, 1, width=16), st.sampled_from([float, str, np.float16, np.float32, np.float64]))
def test_validate_number_in_bounds_returns_float(value, convert):
    assert_converted("fraction", convert(value), value)


@given(st.floats().filter(lambda value: not 0 <= value <= 1), st.sampled_from([float, str, np.float64]))
def test_validate_number_out_of_bounds_reports_constraint(value, convert):
    assert_rejected("fraction", convert(value), "must be a number between 0 and 1")


@given(
    st.sampled_from(list(collect_setting_specs(ExampleComponent))),
    st.none() | st.booleans() | st.integers() | st.floats() | st.text() | st.lists(st.integers()),
)
def test_validate_any_value_is_idempotent_or_raises_config_error(name, value):
    try:
        result = validate_setting(name, value)
    except ConfigError as error:
        assert error.parameter == name
    else:
        assert_converted(name, result, result)
        assert_converted(name, str(result), result)


@pytest.mark.parametrize(
    ("name", "value", "expected"),
    [
        ("count", 1, 1),
        ("count", 100, 100),
        ("fraction", 0, 0.0),
        ("fraction", np.int64(1), 1.0),
        ("fraction", "1e-3", 0.001),
        ("limit", "5", 5),
        ("limit", None, None),
        ("limit", "None", None),
        ("limit", "null", None),
        ("mode", "none", "none"),
        ("mode", np.str_("fast"), "fast"),
        ("enabled", "true", True),
        ("enabled", "False", False),
        ("enabled", np.True_, True),
    ],
)
def test_validate_valid_value_returns_declared_type(name, value, expected):
    assert_converted(name, value, expected)


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("count", 0, "between 1 and 100"),
        ("count", 101, "between 1 and 100"),
        ("count", 2.5, "an integer"),
        ("count", "2.5", "an integer"),
        ("count", "many", 'got "many"'),
        ("count", None, 'got "None"'),
        ("count", "none", 'got "none"'),
        ("count", np.array([1, 2]), "an integer"),
        ("limit", 0, "an integer of at least 1"),
        ("mode", "slow", 'one of "none" and "fast", got "slow"'),
        ("mode", None, "a string"),
        ("enabled", "maybe", "true or false"),
        ("enabled", 2, "true or false"),
    ],
)
def test_validate_invalid_value_raises_config_error(name, value, message):
    assert_rejected(name, value, message)


@pytest.mark.parametrize("name", ["count", "limit", "fraction", "scale"])
@pytest.mark.parametrize("value", [math.nan, math.inf, -math.inf, "nan", "inf", np.float32("nan")])
def test_validate_non_finite_number_raises_config_error(name, value):
    assert_rejected(name, value, "must be an? (integer|number)")


@pytest.mark.parametrize("name", ["count", "limit", "fraction"])
@pytest.mark.parametrize("value", [True, np.True_, "true"])
def test_validate_boolean_for_number_raises_config_error(name, value):
    assert_rejected(name, value, "must be an? (integer|number)")


@pytest.mark.parametrize("method", list_methods())
def test_method_defaults_pass_validation(method):
    method_type = load_method(method)
    defaults = method_type.create({}).get_settings()
    assert defaults == {name: spec.default for name, spec in method_type.get_setting_specs().items()}
    assert method_type.validate_settings(defaults) == defaults


@pytest.mark.parametrize(
    ("method", "name"),
    [
        ("analytic", "epochs"),
        ("finetune", "memory_rows"),
        ("adns", "rank"),
        ("gen", "lora_alpha"),
        ("ewc", "window"),
        ("si", "importance_rows"),
        ("gpm", "smallest"),
        ("owm", "leak"),
        ("ownnorms", "keep"),
        ("frozen", "projected_rate"),
    ],
)
def test_method_with_unused_setting_raises_config_error(method, name):
    with pytest.raises(ConfigError, match=f'Unknown setting "{name}"'):
        Learner(method, **{name: 1})
    with pytest.raises(ConfigError, match=f'Unknown setting "{name}"'):
        Learner(method).configure(**{name: 1})


def test_configure_with_one_invalid_setting_changes_nothing():
    learner = Learner("er", memory_rows="8")
    with pytest.raises(ConfigError, match="`batch_size`"):
        learner.configure(memory_rows=16, batch_size=0)
    assert learner.info()["settings"]["memory_rows"] == 8


def test_configure_fixed_setting_after_learning_raises_config_error():
    learner = Learner(features=32)
    learner.configure(features=64)
    learner.learn([[0], [1]], ["a", "b"])
    learner.configure(features=64)
    with pytest.raises(ConfigError, match="`features` is fixed at 64"):
        learner.configure(features=32)
