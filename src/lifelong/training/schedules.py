"""Learning rate schedules: functions from the completed fraction of training to a multiplier of the peak rate."""

from collections.abc import Callable

SCHEDULES: dict[str, Callable[[float], float]] = {
    "constant": lambda fraction: 1.0,
    "one-cycle": lambda fraction: max(0.02, min(fraction / 0.15, (1 - fraction) / 0.85)),
    "halving": lambda fraction: 0.5 ** ((fraction >= 3 / 8) + (fraction >= 3 / 4)),  # LRFR's epochs 30 and 60 of 80
    "cyclic": lambda cycles: 1 - 0.999 * abs(2 * (cycles % 1) - 1),  # takes completed cycles; triangular from 0.001
}
