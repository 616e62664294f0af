"""The method registry. Other packages add methods under the entry point group `lifelong.methods`."""

from importlib.metadata import EntryPoint, entry_points
from typing import TYPE_CHECKING

from lifelong.errors import get_choice

if TYPE_CHECKING:
    from lifelong.methods.base import Method

_ENTRY_POINT_GROUP = "lifelong.methods"
_BUILT_IN_METHODS = {
    "analytic": "analytic:Analytic",
    "driftnet": "driftnet.method:DriftNet",
    "lrfr": "lrfr:LRFR",
    "finetune": "baselines.finetune:FineTune",
    "joint": "baselines.joint:Joint",
    "stable": "baselines.stable:Stable",
    "limits": "baselines.limits:Limits",
    "gen": "baselines.gen:Gen",
    "er": "replay.er:ExperienceReplay",
    "derpp": "replay.derpp:DERPlusPlus",
    "gem": "replay.gem:GEM",
    "agem": "replay.agem:AGEM",
    "mega": "replay.mega:MEGA",
    "ewc": "regularization.ewc:EWC",
    "mas": "regularization.mas:MAS",
    "si": "regularization.si:SI",
    "nscl": "projection.nscl:NSCL",
    "adns": "projection.adns:AdNS",
    "gpm": "projection.gpm:GPM",
    "owm": "projection.owm:OWM",
    "ownnorms": "lrfr:OwnNorms",
    "frozen": "lrfr:Frozen",
}


_BUILT_IN_ENTRY_POINTS = {
    name: EntryPoint(name, f"{__name__}.{target}", _ENTRY_POINT_GROUP) for name, target in _BUILT_IN_METHODS.items()
}


def list_methods() -> dict[str, EntryPoint]:
    """Return the entry point of every built-in and installed method. It reads the metadata of every package."""
    installed = {entry_point.name: entry_point for entry_point in entry_points(group=_ENTRY_POINT_GROUP)}
    return _BUILT_IN_ENTRY_POINTS | installed | _BUILT_IN_ENTRY_POINTS  # built-in methods come first, and take priority


def load_method(name: str) -> "type[Method]":
    """Import the class of the method `name`."""
    return (_BUILT_IN_ENTRY_POINTS.get(name) or get_choice("method", name, list_methods())).load()
