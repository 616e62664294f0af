"""State as a tree of dicts, lists, JSON values and tensors.

State is copy-on-write: an owner replaces a saved tensor and never modifies it in place. A snapshot therefore copies no
tensor data, which `undo` and the rollback after a failure rely on.
"""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import Field, dataclass, field, fields
from enum import Enum, auto
from functools import cache
from typing import Any, get_type_hints

from pydantic import ConfigDict, TypeAdapter, ValidationError
from torch import Tensor, nn

from lifelong.errors import ModelFormatError

type Tree = Any

_SEQUENCE_TYPES = (list, tuple)


class Lifetime(Enum):
    """Where the value of a field of a `Stateful` is stored."""

    SAVED = auto()
    CHECKPOINTED = auto()
    TRANSIENT = auto()


def _declare_field(factory: Callable[[], Any], lifetime: Lifetime, training_only: bool = False) -> Any:
    metadata = {"lifetime": lifetime, "training_only": training_only}
    return field(default_factory=factory, init=False, repr=False, compare=False, metadata=metadata)


def saved(factory: Callable[[], Any] = lambda: None, *, training_only: bool = False) -> Any:
    """Declare a dataclass field as learned state, which is saved with the model.

    Args:
        factory: Creates the initial value. A value is a `torch.nn.Module`, a `Stateful`, or a tree of dicts, lists,
            JSON values and tensors. Replace its tensors instead of modifying them in place.
        training_only: Whether prediction never reads it. An inference-only export empties the tensor, list or dict.

    Returns:
        The dataclass field.
    """
    return _declare_field(factory, Lifetime.SAVED, training_only)


def checkpointed(factory: Callable[[], Any] = lambda: None) -> Any:
    """Declare training state that is stored in checkpoints only, and reset after each increment."""
    return _declare_field(factory, Lifetime.CHECKPOINTED)


def transient(factory: Callable[[], Any] = lambda: None) -> Any:
    """Declare derived training state that is never stored, and reset after each increment."""
    return _declare_field(factory, Lifetime.TRANSIENT)


def map_tree(tree: Tree, function: Callable[[Any], Any]) -> Tree:
    """Copy the containers of `tree`, applying `function` to each leaf."""
    if isinstance(tree, dict):
        return {key: map_tree(value, function) for key, value in tree.items()}
    if isinstance(tree, _SEQUENCE_TYPES):
        return [map_tree(value, function) for value in tree]
    return function(tree)


def frozen(tree: Tree) -> Tree:
    """Copy tensors that training still modifies, so that they can be assigned to a `saved` field.

    Args:
        tree: A tensor, or dicts and lists of tensors and JSON values.

    Returns:
        The same structure with detached CPU copies of its tensors.
    """
    return map_tree(tree, lambda leaf: leaf.detach().to("cpu", copy=True) if isinstance(leaf, Tensor) else leaf)


_get_annotations: Callable[[type], dict[str, Any]] = cache(get_type_hints)


@cache
def _build_validator(annotation: Any) -> TypeAdapter[Any]:
    # pydantic accepts no config for a bare TypedDict, so the value is validated as an item of a list.
    return TypeAdapter(list[annotation], config=ConfigDict(arbitrary_types_allowed=True))


def validate_state(value: Tree, annotation: Any, path: str, strict: bool = True) -> Any:
    """Return `value` as the type `annotation`, or raise `ModelFormatError` with the key path of the first mismatch."""
    try:
        return _build_validator(annotation).validate_python([value], strict=strict)[0]
    except ValidationError as error:
        first = error.errors()[0]
        raise create_state_error(".".join(map(str, [path, *first["loc"][1:]])), first["msg"]) from None


def create_state_error(path: str, cause: str) -> ModelFormatError:
    """Create the error for malformed state at the dotted key `path`."""
    return ModelFormatError(f'The saved state is malformed at "{path}": {cause}. Restore the model from a backup.')


@dataclass(kw_only=True, eq=False)
class Stateful:
    """Base class of dataclasses with `saved`, `checkpointed` or `transient` fields."""

    def _iterate_fields(self, *lifetimes: Lifetime) -> Iterator[Field[Any]]:
        return (declared for declared in fields(self) if declared.metadata.get("lifetime") in lifetimes)

    def _iterate_stored_fields(self, is_checkpoint: bool) -> Iterator[Field[Any]]:
        return self._iterate_fields(Lifetime.SAVED, Lifetime.CHECKPOINTED if is_checkpoint else Lifetime.SAVED)

    def state_dict(self, is_checkpoint: bool = False) -> dict[str, Tree]:
        """Return a snapshot of the saved fields, and for a checkpoint of the checkpointed fields too."""

        def snapshot_leaf(leaf: object) -> Tree:
            if isinstance(leaf, nn.Module):
                return frozen(leaf.state_dict())
            return leaf.state_dict(is_checkpoint) if isinstance(leaf, Stateful) else leaf

        names = (declared.name for declared in self._iterate_stored_fields(is_checkpoint))
        return {name: map_tree(getattr(self, name), snapshot_leaf) for name in names}

    def load_state_dict(self, state: Tree, is_checkpoint: bool = False, path: str = "state") -> None:
        """Restore the result of `state_dict`. `path` is the key path of `state`, for error messages."""
        for declared in self._iterate_stored_fields(is_checkpoint):
            current, key_path = getattr(self, declared.name), f"{path}.{declared.name}"
            if not isinstance(state, Mapping) or declared.name not in state:
                raise create_state_error(key_path, "the key is missing")
            value = state[declared.name]
            if isinstance(current, Stateful):
                current.load_state_dict(value, is_checkpoint, key_path)
            elif isinstance(current, nn.Module):
                try:
                    current.load_state_dict(value)
                except (RuntimeError, KeyError, TypeError, AttributeError) as error:
                    raise create_state_error(key_path, f"the weights do not match the network ({error})") from None
            else:
                # The annotations of a plug-in method need not be exact.
                if type(self).__module__.startswith("lifelong."):
                    validate_state(value, _get_annotations(type(self))[declared.name], key_path)
                setattr(self, declared.name, map_tree(value, lambda leaf: leaf))

    def clear_training_only_fields(self) -> None:
        """Empty the `training_only` fields, recursively. Each keeps its type."""
        for declared in self._iterate_fields(Lifetime.SAVED):
            value = getattr(self, declared.name)
            if isinstance(value, Stateful):
                value.clear_training_only_fields()
            elif declared.metadata["training_only"] and value is not None:
                setattr(self, declared.name, value[:0].clone() if isinstance(value, Tensor) else type(value)())

    def reset_training_state(self) -> None:
        """Reset the checkpointed and transient fields, recursively, which releases their device memory."""
        for declared in self._iterate_fields(Lifetime.CHECKPOINTED, Lifetime.TRANSIENT):
            setattr(self, declared.name, declared.default_factory())  # type: ignore[operator]
        for declared in self._iterate_fields(Lifetime.SAVED):
            if isinstance(child := getattr(self, declared.name), Stateful):
                child.reset_training_state()
