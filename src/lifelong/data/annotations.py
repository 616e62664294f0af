"""The columns that `discover`, `select`, `audit` and `explain` append to the rows of a file. They are never inputs."""

from collections.abc import Sequence

MARKER_COLUMN = "suggested_label"
"""The first appended column. Columns before it are the user's, even if one is named "score"."""

COLLISION_PREFIX = "lifelong_"
"""Precedes the name of an appended column if the file already has a column of that name."""

_NAMES = {
    MARKER_COLUMN,
    "label",
    "row",
    "confidence",
    "unknown",
    "cluster",
    "score",
    "evidence",
    "runner_up",
    "counterevidence",
}


def find_annotation_columns(columns: Sequence[str]) -> list[str]:
    """Return the appended columns among `columns`.

    >>> find_annotation_columns(["age", "score", "suggested_label", "lifelong_score", "notes"])
    ['suggested_label', 'lifelong_score']
    """
    names = [column.removeprefix(COLLISION_PREFIX) for column in columns]
    start = max((index for index, name in enumerate(names) if name == MARKER_COLUMN), default=len(names))
    appended = [column for column, name in zip(columns[start:], names[start:], strict=True) if name in _NAMES]
    return appended if len(appended) > 1 else []  # no command appends the marker alone
