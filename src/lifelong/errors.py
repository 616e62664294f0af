"""The exception hierarchy, and formatting functions that messages share.

Error and log messages name a parameter as a Python keyword in backticks, with or without a value: `tune="lora"`,
`trust_labels=True`, `inputs`. The CLI renders it as the matching option. Values from users are in double quotes.
"""

import re
from collections.abc import Iterable, Mapping
from importlib.util import find_spec

PARAMETER_PATTERN = re.compile(r'"[^"]*"|`(?P<name>\w+)(?:=(?P<value>[^`]*))?`')
"""Matches a parameter reference, or (with no `name` group) a quoted value whose content must be skipped."""


class LifelongError(ValueError):
    """Base class of the errors that a user can correct. The message names the cause and the remedy."""

    @property
    def parameter(self) -> str | None:
        """The first keyword or setting that the message refers to, if any.

        >>> ConfigError("`pool` must be at least 1, got 0.").parameter
        'pool'
        """
        return next((match["name"] for match in PARAMETER_PATTERN.finditer(str(self)) if match["name"]), None)


class ConfigError(LifelongError):
    """An argument or setting is invalid, or the model does not support the requested operation."""


class DataError(LifelongError):
    """Input data cannot be read, exceeds a limit, or does not match the model's schema."""


class ModelFormatError(LifelongError):
    """A saved model is missing, corrupt, in a newer format, or does not match its backbone."""


class ResourceError(LifelongError):
    """Memory, disk space, a device, a download, a worker or an optional dependency is unavailable."""


class TrainingDivergedError(LifelongError):
    """Training produced non-finite values or no usable weights."""


class CheckFailedError(LifelongError):
    """An update lowered the accuracy on the `check` data by more than `max_drop`, and was discarded."""


def format_names(names: Iterable[object], max_count: int = 12) -> str:
    """Quote and join up to `max_count` names for a message.

    >>> format_names(["body", "queue"])
    '"body" and "queue"'
    """
    quoted = [f'"{str(name)[:60]}"' for name in names]
    if len(quoted) > max_count:
        quoted[max_count:] = [f"{len(quoted) - max_count} more"]
    return " and ".join(filter(None, [", ".join(quoted[:-1]), *quoted[-1:]])) or "none"


def format_answer(answer: object) -> str:
    """Format a label or a predicted number, or None as an empty string."""
    if answer is None:
        return ""
    return str(float(f"{answer:.6g}") if isinstance(answer, float) else answer)


def format_count(count: int, noun: str) -> str:
    """Format `count` with the singular or plural of `noun`."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def require_extra(extra: str, *modules: str) -> None:
    """Raise `ResourceError` unless all `modules` of the optional dependency group `extra` are installed."""
    if missing := [module for module in modules if find_spec(module) is None]:
        raise ResourceError(
            f'Missing optional dependencies: {format_names(missing)}. In a clone, run: pip install ".[{extra}]"'
        )


def get_choice[T](description: str, name: str, choices: Mapping[str, T]) -> T:
    """Return `choices[name]`, or raise a `ConfigError` that lists the valid names for `description`."""
    if name not in choices:
        raise ConfigError(f'Unknown {description} "{name}". Valid choices are {format_names(choices, 40)}.')
    return choices[name]
