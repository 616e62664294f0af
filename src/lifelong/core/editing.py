"""Operations that restore an earlier version. Each adds a version, so that a rollback can reverse it."""

from lifelong.core.history import History
from lifelong.core.model import Model
from lifelong.errors import ConfigError
from lifelong.storage.manifest import Change


def restore_model(history: History, number: int, current: Model) -> Model:
    """Return the version `number` as a new model, with the runtime and the module of `current`."""
    return Model.from_state_dict(history.require_version(number).read_state(), current.runtime, current.module)


def roll_back(history: History, current: Model, number: int) -> tuple[History, Model]:
    model, version = restore_model(history, number, current), history.require_version(number)
    change = Change(action="rollback", restored_version=version.number)
    return history.add_version(change, version.info["rows"], history.current.number, version), model


def undo_update(history: History, current: Model) -> tuple[History, Model]:
    """Restore the version before the last learn, split, merge or rollback. Later renames are applied to it."""
    number = history.current.info["undo_version"]
    if number is None:
        raise ConfigError("There is nothing to undo.")
    if not (version := history.find_version(number)):
        raise ConfigError(
            f"There is nothing to undo: version {number} is no longer kept. `keep_versions` is {history.keep_count}."
        )
    model, operation, has_merged = restore_model(history, number, current), history.find_version(number + 1), False
    if not operation or operation.info["change"]["action"] != "rollback":
        successors, classes = model.registry.find_successors(current.registry), model.registry.classes
        labels = {
            index: entry["label"]
            for index, entry in successors.items()
            if entry["label"] is not None and repr(entry["label"]) != repr(classes[index]["label"])
        }
        for index, entry in successors.items():
            classes[index]["aliases"] = list(entry["aliases"])
        has_merged = model.rename_classes(labels)
    change, info = Change(action="undo", restored_version=number), version.info
    return history.add_version(change, info["rows"], info["undo_version"], None if has_merged else version), model
