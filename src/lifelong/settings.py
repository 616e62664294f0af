"""Settings: dataclass fields of a method and its components, in one flat namespace of keys."""

import math
import operator
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field, fields, replace
from functools import cache, reduce
from typing import Annotated, Any, get_args, get_type_hints

from pydantic import Field, TypeAdapter, ValidationError

from lifelong.errors import ConfigError, format_names
from lifelong.storage.state import Lifetime, Stateful

type SettingValue = bool | int | float | str | None
type Settings = dict[str, SettingValue]


@dataclass(frozen=True, kw_only=True)
class SettingSpec:
    """The declaration of one setting."""

    default: SettingValue
    description: str = ""
    minimum: float = -math.inf
    maximum: float = math.inf
    choices: Collection[str] = ()
    is_fixed: bool = False
    required_tag: str | None = None
    annotation: Any = None

    def validate(self, name: str, value: object) -> SettingValue:
        """Convert `value` to the declared type, parsing a string as on a command line."""
        types = get_args(self.annotation) or (self.annotation,)
        value = value.item() if hasattr(value, "item") and getattr(value, "ndim", 0) == 0 else value
        is_text = isinstance(value, str) and str not in types
        if type(None) in types and (value is None or (is_text and str(value).lower() in ("none", "null"))):
            return None
        try:
            result = _build_validator(types, self.minimum, self.maximum).validate_python(value, strict=not is_text)
        except ValidationError:
            raise ConfigError(f'`{name}` must be {self._describe_constraint(types[0])}, got "{value}".') from None
        if self.choices and result not in self.choices:
            raise ConfigError(f'`{name}` must be one of {format_names(self.choices)}, got "{value}".')
        return result

    def _describe_constraint(self, value_type: type) -> str:
        description = {int: "an integer", float: "a number", bool: "true or false"}.get(value_type, "a string")
        if value_type not in (int, float) or math.isinf(self.minimum):
            return description
        if math.isinf(self.maximum):
            return f"{description} of at least {self.minimum:g}"
        return f"{description} between {self.minimum:g} and {self.maximum:g}"


@cache
def _build_validator(types: tuple[Any, ...], minimum: float, maximum: float) -> TypeAdapter[Any]:
    def add_bounds(value_type: Any) -> Any:
        if value_type not in (int, float):
            return value_type
        lower, upper = (value_type(bound) if math.isfinite(bound) else None for bound in (minimum, maximum))
        return Annotated[value_type, Field(ge=lower, le=upper, allow_inf_nan=False)]

    return TypeAdapter(reduce(operator.or_, map(add_bounds, types)))


def setting(
    default: SettingValue,
    description: str,
    *,
    minimum: float = 0,
    maximum: float = math.inf,
    choices: Collection[str] = (),
    fixed: bool = False,
    requires: str | None = None,
) -> Any:
    """Declare a dataclass field as a setting, which `Learner` keywords and `--set` can change.

    Args:
        default: The default value.
        description: One line for `lifelong methods NAME`.
        minimum: The inclusive lower bound of a number.
        maximum: The inclusive upper bound of a number.
        choices: The valid values of a string.
        fixed: Whether the setting determines the stored state, and so cannot change after the first increment.
        requires: A boolean field of `MethodTags`. A method without that tag does not have the setting.

    Returns:
        The dataclass field.
    """
    spec = SettingSpec(
        default=default,
        description=description,
        minimum=minimum,
        maximum=maximum,
        choices=choices,
        is_fixed=fixed,
        required_tag=requires,
    )
    return field(default=default, metadata={"spec": spec})


@dataclass(kw_only=True, eq=False)
class Component(Stateful):
    """A reusable part of a method, with settings and state of its own."""

    def forget(self, class_index: int) -> None:
        """Erase the state that belongs only to this class."""

    def finalize(self) -> None:
        """Complete any deferred computation, so that a saved model is ready to predict."""

    def get_summary(self) -> dict[str, Any]:
        """Return the entries that this part adds to `Learner.info`."""
        return {}


def component(component_type: type[Component]) -> Any:
    """Declare a dataclass field as a component. Its settings become the method's, and its state is saved with it."""
    has_state = any("lifetime" in declared.metadata for declared in fields(component_type))
    metadata = {"component_type": component_type, "lifetime": Lifetime.SAVED if has_state else None}
    return field(default_factory=component_type, init=False, repr=False, metadata=metadata)


@cache
def collect_setting_specs(owner_type: Any) -> Mapping[str, SettingSpec]:
    """Return the declarations of all settings of a dataclass and its components."""
    specs: dict[str, SettingSpec] = {}
    annotations = get_type_hints(owner_type)
    for declared in fields(owner_type):
        if "component_type" in declared.metadata:
            specs |= collect_setting_specs(declared.metadata["component_type"])
        elif declared.init:
            spec = declared.metadata.get("spec") or SettingSpec(default=declared.default)  # type: ignore[arg-type]
            specs[declared.name] = replace(spec, annotation=annotations[declared.name])
    return specs


def iterate_components(owner: Stateful) -> Iterator[Component]:
    """Iterate over the components of `owner`, in order of declaration."""
    return (getattr(owner, declared.name) for declared in fields(owner) if "component_type" in declared.metadata)


def find_setting_owners(owner: Stateful) -> dict[str, Stateful]:
    """Map each setting key to the object that holds its value: `owner` or one of its components."""
    parts = [*iterate_components(owner), owner]
    return {declared.name: part for part in parts for declared in fields(part) if declared.init}
