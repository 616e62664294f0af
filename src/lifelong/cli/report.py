"""The `report` command."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from lifelong.cli import options
from lifelong.cli.console import print_message
from lifelong.data.options import DataOptions
from lifelong.errors import ConfigError, format_count


@options.expand_data_options
def write_report(
    path: Annotated[Path, Argument(metavar="PATH", help="A model, or the --output directory of a bench run.")],
    output: Annotated[Path, Option(metavar="FILE", help="The HTML file to write.")] = Path("report.html"),
    data: Annotated[
        Path | None,
        Option(metavar="FILE", help="Rows to map and cluster. Labeled rows are also evaluated and audited."),
    ] = None,
    figures: Annotated[Path | None, Option(metavar="DIR", help="Also save each figure here, as SVG and PNG.")] = None,
    *,
    data_options: DataOptions,
) -> None:
    """Write a self-contained HTML report on a model or a bench run."""
    if output.suffix.lower() not in (".html", ".htm"):
        raise ConfigError(f'--output must end in .html, got "{output}".')
    from lifelong.report import report_on

    page = report_on(path, data, **data_options)
    page.save(output)
    if figures:
        page.save_figures(figures)
        print_message(f"Wrote {output}, and {format_count(len(page.figures), 'figure')} in {figures}.")
    else:
        print_message(f"Wrote {output}.")
