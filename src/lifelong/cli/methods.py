"""The `methods` command."""

from inspect import cleandoc
from typing import Annotated

from typer import Argument

from lifelong.cli.console import print_message, print_table
from lifelong.methods import list_methods, load_method


def print_methods(
    name: Annotated[str | None, Argument(metavar="[NAME]", help="The method to describe.")] = None,
) -> None:
    """List the methods, or describe one method and its settings."""
    if name is None:
        _print_method_table()
    else:
        _print_method_details(name)


def _print_method_table() -> None:
    from lifelong.methods.base import TaskUsage

    rows = []
    for name in list_methods():
        tags, requirements = load_method(name).tags, []
        if tags.task_usage is TaskUsage.REQUIRED:
            requirements.append("task names")
        if not tags.supports_streaming:
            requirements.append("task boundaries")
        stored_state = "rows" if tags.stores_rows else tags.stored_state
        rows.append([name, ", ".join(requirements) or "nothing", stored_state, tags.paper])
    print_table(["method", "requires", "stores", "paper"], rows)
    print_message("`lifelong methods NAME` describes a method and lists its settings.")


def _print_method_details(name: str) -> None:
    from lifelong.networks.architectures import ARCHITECTURES

    method_type = load_method(name)
    for paragraph in cleandoc(method_type.__doc__ or "").split("\n\n"):
        print_message(" ".join(paragraph.split()))
        print_message()
    method, rows = method_type.create({}), []
    networks = [*ARCHITECTURES, "lora"] if method_type.tags.supports_lora else ARCHITECTURES
    network_defaults = {network: method.get_network_defaults(network) for network in networks}
    for key, spec in method_type.get_setting_specs().items():
        description = f"{spec.description} ({', '.join(spec.choices)})" if spec.choices else spec.description
        defaults = ["auto" if spec.default is None else str(spec.default)]
        defaults += [f"{network}: {values[key]}" for network, values in network_defaults.items() if key in values]
        rows.append([key, "; ".join(defaults), description])
    print_table(["setting", "default", "description"], rows)
