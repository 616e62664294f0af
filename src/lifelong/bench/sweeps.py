"""A sweep repeats a run for every combination of the given values."""

from collections.abc import Mapping, Sequence
from itertools import product

from lifelong.bench.records import SweepPoint
from lifelong.errors import ConfigError, get_choice

_NOISE_SOURCES: dict[str, dict[str, float]] = {
    "batches": {},
    "dropout": {"dropout": 0.5},
    "input": {"input_noise": 0.01},
    "gradient": {"gradient_noise": 0.01},
    "relative": {"relative_noise": 0.1},
}
"""The noise sources of the DriftNet paper, with its settings for images."""


def expand_sweep(sweep: Mapping[str, Sequence[object]]) -> list[SweepPoint]:
    """Return every combination of the distinct values in `sweep`.

    >>> expand_sweep({"rate": [1, 2], "pool": [16]})
    [{'rate': '1', 'pool': '16'}, {'rate': '2', 'pool': '16'}]
    """
    distinct_values = [dict.fromkeys(str(value).strip() for value in values) for values in sweep.values()]
    return [dict(zip(sweep, combination, strict=True)) for combination in product(*distinct_values)]


def get_point_settings(point: SweepPoint) -> dict[str, object]:
    """Return the settings at `point`. The key "noise" enables one source only, and "pool" is not a setting."""
    settings: dict[str, object] = {}
    if "noise" in point:
        settings |= {name: 0 for source in _NOISE_SOURCES.values() for name in source}
        settings |= get_choice("noise", point["noise"], _NOISE_SOURCES)
    return settings | {key: value for key, value in point.items() if key not in ("noise", "pool")}


def get_pool_size(point: SweepPoint, default: int) -> int:
    if not (text := point.get("pool", str(default))).isdecimal() or not int(text):
        raise ConfigError(f'`pool` must be a positive number of rows, got "{text}".')
    return int(text)
