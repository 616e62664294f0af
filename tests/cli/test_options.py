import ast
from pathlib import Path

import pytest

import lifelong
from lifelong import ConfigError
from lifelong.cli import app
from lifelong.cli.options import collect_options, parse_settings, render_parameters
from lifelong.data.schema import ProblemType
from lifelong.errors import PARAMETER_PATTERN
from lifelong.methods import list_methods, load_method

PACKAGE_DIRECTORY = Path(lifelong.__file__).parent
MARKDOWN_PATHS = ("cli/", "errors.py", "storage/card.py")  # their backticks are not parameter references
PYTHON_ONLY_REFERENCES = {("learner.py", "overwrite"), ("runtime/device.py", "device")}


def get_setting_names():
    return {name for method in list_methods() for name in load_method(method).get_setting_specs()}


def iterate_references(node):
    """Yield the parameter names in the string literals under `node`, except in docstrings."""
    match node:
        case ast.Expr(value=ast.Constant()):
            return
        case ast.Call(func=ast.Attribute(attr="require_column"), args=[_, ast.Constant(value=name)]):
            yield name
        case ast.JoinedStr(values=parts):
            text = "".join(part.value if isinstance(part, ast.Constant) else "{}" for part in parts)
            yield from iterate_references(ast.Constant(text))
        case ast.Constant(value=str(text)):
            yield from (match["name"] for match in PARAMETER_PATTERN.finditer(text) if match["name"])
    for child in ast.iter_child_nodes(node):
        yield from iterate_references(child)


@pytest.mark.parametrize(
    ("message", "expected"),
    [
        ("Pass `inputs` or `categories`.", "Pass --input or --category."),
        ("`task_column`", "--task-column"),
        ("`trust_labels=True`", "--trust-labels"),
        ("`write=False`", "--no-write"),
        ('`tune="lora"`', "--tune lora"),
        ('`backbone="my model"`', "--backbone 'my model'"),
        ("`max_tokens`", "--set max_tokens"),
        ("`checkpointing=True`", "--set checkpointing=true"),
        ('`router="variance"`', "--set router=variance"),
        ('The label "`inputs`" is not in `inputs`.', 'The label "`inputs`" is not in --input.'),
    ],
)
def test_render_parameters_reference_becomes_option_or_setting(message, expected):
    assert render_parameters(message, app) == expected


def test_render_parameters_every_source_reference_is_option_or_setting():
    references = {("data/schema.py", problem_type.keyword) for problem_type in ProblemType}
    for path in PACKAGE_DIRECTORY.rglob("*.py"):
        relative_path = path.relative_to(PACKAGE_DIRECTORY).as_posix()
        if not relative_path.startswith(MARKDOWN_PATHS):
            references |= {(relative_path, name) for name in iterate_references(ast.parse(path.read_bytes()))}
    valid_names = get_setting_names() | set(collect_options(app))
    assert {("core/label_checks.py", "trust_labels"), ("core/inference.py", "keep")} <= references
    assert {(path, name) for path, name in references if name not in valid_names} == PYTHON_ONLY_REFERENCES


def test_render_parameters_name_of_both_option_and_setting_follows_command_line(cli, table_model):
    assert get_setting_names() & set(collect_options(app)) == {"fast", "keep", "precision"}
    stderr = cli("learn", "new", "monday.csv", "--method", "lrfr", "--set", "keep=2", exit_code=2).stderr
    assert "--set keep must be" in stderr
    assert "with --keep." in cli("predict", table_model, "monday.csv", "--keep", "id", exit_code=2).stderr


def test_render_parameters_log_messages_and_errors_name_options(cli, table_model):
    assert "pass --again." in cli("learn", table_model, "monday.csv").stderr
    stderr = cli("learn", table_model, "monday.csv", "--label", "a", "--target", "b", exit_code=2).stderr
    assert "--label" in stderr and "--target" in stderr and "--set" not in stderr


def test_parse_settings_normalizes_keys_and_values():
    assert parse_settings([" max-tokens = 8 ", "router=a=b"]) == {"max_tokens": "8", "router": "a=b"}


def test_parse_settings_missing_separator_raises_config_error():
    with pytest.raises(ConfigError, match="--sweep must have the form KEY=VALUE"):
        parse_settings(["rate"], "--sweep")


@pytest.mark.parametrize(
    "key", ["self", "method", "backbone", "tune", " seed", "features-from", "device", "cache_directory"]
)
def test_parse_settings_learner_keyword_raises_config_error(key):
    with pytest.raises(ConfigError, match="accepts only settings"):
        parse_settings([f"{key}=1"])
