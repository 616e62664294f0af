"""The scores that the papers report, for runs that use the same protocol."""

from lifelong.bench.records import Result

# Keyed by benchmark and task count. The task-known scores are from the LRFR paper, in the order of `_LRFR_METHODS`.
_LRFR_METHODS = ["ewc", "mas", "gem", "agem", "mega", "owm", "gpm", "nscl", "adns", "lrfr"]
_TASK_KNOWN_SCORES: dict[tuple[str, int], list[float | None]] = {
    ("cifar100", 10): [70.77, 66.93, 49.48, 49.57, 54.17, 68.89, 73.66, 73.77, 77.21, 81.30],
    ("cifar100", 20): [71.66, 63.84, 68.89, 61.91, 64.98, 68.47, 75.20, 75.95, 77.33, 82.95],
    ("tinyimagenet", 25): [52.33, 47.96, None, 53.32, 57.12, 49.98, 58.96, 58.28, 59.77, 62.28],
}
_TASK_FREE_SCORES = {
    ("regression", 2): {"driftnet": 0.0101, "stable": 4.22},
    ("cifar10", 5): {"driftnet": 80.19, "joint": 84.34, "gen": 58.67, "stable": 19.18},
    ("cifar100", 10): {"driftnet": 41.83, "joint": 49.29, "gen": 25.22, "stable": 12.84},
    ("text4", 4): {"driftnet": 70.37, "joint": 80.42, "stable": 18.29},
}
_PAPER_POOL_SIZES = {"driftnet": 16, "gen": 16}  # the DriftNet paper's other methods predict per example


def get_published_score(result: Result) -> float | None:
    """Return the published accuracy in percent or regression loss, or None if no paper used this protocol."""
    key, method = (result["benchmark"], len(result["rows"])), result["method"]
    if result["pretrained"] != (result["benchmark"] == "text4"):
        return None
    if result["protocol"] == "task-known":
        scores = dict(zip(_LRFR_METHODS, _TASK_KNOWN_SCORES.get(key, []), strict=False))
        return 80.61 if (key, method) == (("text4", 4), "limits") else scores.get(method)
    return _TASK_FREE_SCORES.get(key, {}).get(method) if result["pool"] == _PAPER_POOL_SIZES.get(method, 1) else None
