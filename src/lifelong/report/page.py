"""An HTML page made of sections, each with tables and figures."""

import base64
import io
import math
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from importlib.resources import files
from pathlib import Path
from typing import Any

import matplotlib
from jinja2 import Environment
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from lifelong.learner import PathLike
from lifelong.storage.atomic import write_atomically

COLORS = ["#2563a8", "#d9730d", "#2e8b57", "#c23b4b", "#7b5ab5", "#8a6642", "#d065a8", "#6b7280", "#a3a51e", "#18a5b8"]
_STYLE: Any = {
    "font.size": 9.5,
    "axes.prop_cycle": f"cycler(color={[color[1:] for color in COLORS]})",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": "#9aa1ab",
    "legend.frameon": False,
    "legend.fontsize": 8.5,
    "lines.markersize": 4,
    "svg.fonttype": "none",  # the browser's fonts cover more scripts than Matplotlib's
    "svg.hashsalt": "lifelong",
    "text.parse_math": False,  # dollar signs in a label are literal
}
_LEGEND_COLUMN_COUNT = 3


def truncate_text(value: object, max_length: int = 26) -> str:
    """Truncate `value` to fit a tick label, and replace the control characters that SVG forbids with spaces."""
    text = "".join(character if character.isprintable() else " " for character in str(value))
    return text if len(text) <= max_length else f"{text[: max_length - 1]}…"


def _render_figure(figure: Figure, file_format: str) -> bytes:
    stream, metadata = io.BytesIO(), {"Date": None} if file_format == "svg" else None
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings(action="ignore", category=UserWarning):
        figure.savefig(stream, format=file_format, dpi=200, metadata=metadata)
    return stream.getvalue()


@dataclass
class Card:
    """One figure or table, with its title and caption."""

    title: str
    caption: str
    name: str = ""  # of the figure
    figure: Figure | None = None
    table: Sequence[Sequence[object]] = ()  # the first row is the header
    is_wide: bool = False
    text_columns: Sequence[int] = ()  # of the table

    @property
    def image_uri(self) -> str:
        assert self.figure
        return f"data:image/svg+xml;base64,{base64.b64encode(_render_figure(self.figure, 'svg')).decode()}"


@dataclass
class Page:
    """A report, as returned by `report_on`.

    Attributes:
        title: The heading of the page.
        summary: The paragraph under the heading.
        key_metrics: The formatted values above the sections, by name.
        sections: The tables and figures of each section, by its title.
    """

    title: str
    summary: str
    key_metrics: dict[str, str] = field(default_factory=dict)
    sections: dict[str, list[Card]] = field(default_factory=dict)

    def start_section(self, title: str) -> None:
        """Start the section that later tables and figures are added to. An empty section is not rendered.

        Args:
            title: The heading of the section.
        """
        self._cards = self.sections.setdefault(title, [])

    def add_table(
        self,
        title: str,
        rows: Sequence[Sequence[object]],
        caption: str = "",
        is_wide: bool = False,
        text_columns: Sequence[int] = (),
    ) -> None:
        """Add a table to the current section, unless it has only a header.

        Args:
            title: The heading of the table.
            rows: The header, followed by the data rows.
            caption: The text under the table.
            is_wide: Whether the table spans the whole page.
            text_columns: The indices of the columns that are left-aligned, and may wrap.
        """
        if len(rows) > 1:
            self._cards.append(Card(title, caption, table=rows, is_wide=is_wide, text_columns=text_columns))

    @contextmanager
    def add_plot(
        self,
        name: str,
        title: str,
        caption: str = "",
        x_label: str = "",
        y_label: str = "",
        height: float = 3.1,
        is_wide: bool = False,
    ) -> Iterator[Axes]:
        """Add a figure to the current section at the end of the block.

        Args:
            name: Its key in `figures`, which is also its file name.
            title: The heading of the figure.
            caption: The text under the figure.
            x_label: The label of the x axis.
            y_label: The label of the y axis.
            height: The height in inches, without the legend.
            is_wide: Whether the figure spans the whole page.

        Yields:
            The axes to draw on. Labeled artists get a legend.
        """
        with matplotlib.rc_context(_STYLE):
            figure = Figure((10 if is_wide else 4.8, height), layout="constrained")
            axes = figure.add_subplot(xlabel=x_label, ylabel=y_label)
            yield axes
            if entry_count := len(axes.get_legend_handles_labels()[1]):
                figure.legend(loc="outside upper center", ncols=min(entry_count, _LEGEND_COLUMN_COUNT))
                figure.set_figheight(height + 0.2 * math.ceil(entry_count / _LEGEND_COLUMN_COUNT))
        self._cards.append(Card(title, caption, name, figure, is_wide=is_wide))

    @property
    def figures(self) -> dict[str, Figure]:
        """The Matplotlib figures, by name."""
        return {card.name: card.figure for cards in self.sections.values() for card in cards if card.figure}

    def render_html(self) -> str:
        """Render the page.

        Returns:
            An HTML document with embedded SVG figures, and no scripts or external resources.
        """
        template = files(__package__).joinpath("page.html").read_text(encoding="utf-8")
        return Environment(autoescape=True, trim_blocks=True).from_string(template).render(page=self)

    def save(self, path: PathLike) -> None:
        """Write the page as one HTML file.

        Args:
            path: The file, which is replaced atomically.

        Raises:
            ResourceError: The file cannot be written.
        """
        write_atomically(Path(path), self.render_html().encode(errors="replace"))

    def save_figures(self, directory: PathLike) -> None:
        """Write each figure as NAME.svg and NAME.png, where NAME is its key in `figures`.

        Args:
            directory: The output directory, which is created if necessary.

        Raises:
            ResourceError: A file cannot be written.
        """
        Path(directory).mkdir(parents=True, exist_ok=True)
        for name, figure in self.figures.items():
            for file_format in ("svg", "png"):
                write_atomically(Path(directory, f"{name}.{file_format}"), _render_figure(figure, file_format))
