"""The sections of a model's report on candidate labels and suspected label errors."""

from pathlib import Path

import numpy as np

from lifelong import progress
from lifelong.curation.annotated_rows import AnnotatedRows
from lifelong.curation.descriptions import describe_row, read_rows
from lifelong.curation.discovery import Discovery
from lifelong.data.annotations import MARKER_COLUMN
from lifelong.data.labels import normalize_label
from lifelong.errors import format_count
from lifelong.report.page import COLORS, Page, truncate_text

_MAX_POINT_COUNT = 1500
_MAX_CLUSTER_COUNT = 40  # on the map
_MAX_ROW_COUNT = 100  # of a table
_MIN_POINT_COUNT = 5
_CLUSTER_COLORS = [color for color in COLORS if color != "#6b7280"]  # gray marks the other rows


def _sample_points(cluster_numbers: np.ndarray, is_valid: np.ndarray) -> np.ndarray:
    """Return the row indices to draw. Each cluster is represented, and together they take up to half of the points."""
    shuffled = np.random.default_rng(0).permutation(np.flatnonzero(is_valid))
    numbers = np.unique(cluster_numbers[cluster_numbers > 0])[:_MAX_CLUSTER_COUNT]
    members = [shuffled[cluster_numbers[shuffled] == n][: _MAX_POINT_COUNT // 2 // len(numbers)] for n in numbers]
    others = shuffled[cluster_numbers[shuffled] == 0][: _MAX_POINT_COUNT - sum(map(len, members))]
    return np.concatenate([others, *members])


def _project_points(features: np.ndarray) -> np.ndarray:
    """Return two coordinates for each row, by t-SNE."""
    from sklearn.manifold import TSNE

    perplexity = min(30, (len(features) - 1) / 3)
    return TSNE(perplexity=perplexity, init="random", max_iter=500, random_state=0).fit_transform(features)


def _add_cluster_map(page: Page, discovery: Discovery) -> None:
    summary = discovery.scan.summary
    numbers = np.array([number or 0 for number in discovery.annotations["cluster"]])
    row_indices = _sample_points(numbers, ~summary["is_blank"])
    if len(row_indices) < _MIN_POINT_COUNT:
        return
    with progress.open_bar("Mapping"):
        points = _project_points(discovery.scan.features.read_rows(row_indices).numpy())
    numbers, is_unknown = numbers[row_indices], summary["is_unknown"][row_indices]
    caption = (
        f"{len(points):,} of {format_count(len(discovery), 'row')}, placed by t-SNE: near points are similar rows, and "
        "long distances have no meaning. The numbers are those of the clusters."
    )
    with page.add_plot("clusters", "Map of the rows", caption, height=5.6, is_wide=True) as axes:
        axes.set_axis_off()
        (x, y), is_known, is_stray = points.T, (numbers == 0) & ~is_unknown, (numbers == 0) & is_unknown
        axes.scatter(x[is_known], y[is_known], s=9, c="#c9ced6", linewidths=0, label="fits a label")
        axes.scatter(x[is_stray], y[is_stray], s=12, c="#566070", marker="x", linewidths=0.7, label="unknown")
        for number in np.unique(numbers[numbers > 0]).tolist():
            members, color = points[numbers == number], _CLUSTER_COLORS[(number - 1) % len(_CLUSTER_COLORS)]
            axes.scatter(
                members[:, 0], members[:, 1], s=16, c=color, linewidths=0, label="in a cluster" if number == 1 else None
            )
            center = members[np.linalg.norm(members - np.median(members, 0), axis=1).argmin()]
            box = {"boxstyle": "round,pad=0.15", "facecolor": "white", "edgecolor": color, "alpha": 0.85}
            axes.annotate(str(number), center, (7, 7), textcoords="offset points", color=color, bbox=box, size=8)


def _shorten_input(description: str, rows: AnnotatedRows, max_length: int) -> str:
    """Truncate the description of a row. Of an image's path, only the directory and the file name are kept."""
    is_path = bool(rows.dataset.schema.get_columns("image"))
    return truncate_text("/".join(Path(description).parts[-2:]) if is_path else description, max_length)


def add_discovery_section(page: Page, discovery: Discovery) -> None:
    """Add the result of `Learner.discover` to a model's page."""
    page.start_section(f"{format_count(len(discovery.clusters), 'candidate label')} among the unknown rows")
    _add_cluster_map(page, discovery)
    rows = (
        [
            str(cluster["cluster"]),
            f"{cluster['rows']:,}",
            f"{cluster['unknown']:.0%}",
            truncate_text(", ".join(cluster["keywords"]), 60),
            f"{typical['row']:,}. {_shorten_input(typical['input'], discovery, 80)}",
            truncate_text(cluster["nearest_label"], 32),
        ]
        for cluster in discovery.clusters[:_MAX_ROW_COUNT]
        for typical in cluster["typical_rows"][:1]
    )
    header = ["cluster", "rows", "unknown", "keywords", "typical row", "nearest label"]
    caption = "The command lifelong discover writes the cluster of each row."
    page.add_table("Clusters, most unknown rows first", [header, *rows], caption, is_wide=True, text_columns=(3, 4, 5))


def add_audit_section(page: Page, audit: AnnotatedRows) -> None:
    """Add the first rows of `Learner.audit` whose suggested label is not the given one."""
    page.start_section("Suspected label errors")
    row_indices = np.sort(audit.row_indices)
    rows, table = read_rows(audit.dataset, row_indices), []
    assert rows.targets is not None
    suggestions, scores = audit.annotations[MARKER_COLUMN], audit.annotations["score"]
    for row_index, suggestion, score in zip(audit.row_indices.tolist(), suggestions, scores, strict=True):
        position = int(row_indices.searchsorted(row_index))
        if normalize_label(suggestion) != normalize_label(label := rows.targets[position]):
            description = _shorten_input(describe_row(rows, audit.dataset.schema.table_columns, position), audit, 100)
            labels = truncate_text(label, 32), truncate_text(suggestion, 32)
            table.append([f"{row_index + 1:,}. {description}", *labels, f"{score:.3f}"])
    header = ["row", "label", "suggested label", "score"]
    caption = "The score is one minus the label's held-out probability. The command lifelong audit ranks all rows."
    page.add_table("Likeliest mistakes first", [header, *table], caption, is_wide=True, text_columns=(0, 1, 2))
