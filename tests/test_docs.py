"""The examples in the docs run as printed, the generated pages are current, and all links resolve."""

import re
import runpy
from pathlib import Path

import pytest
import typer
from markdown_it import MarkdownIt

from lifelong import Learner, contract, demo
from lifelong.cli import app
from lifelong.methods import load_method
from lifelong.methods.trained import Trained
from tests.support import make_blobs, write_csv

REPOSITORY = Path(__file__).parents[1]
DOCS = REPOSITORY / "docs"
PAGES = [*sorted(DOCS.glob("*.md")), *(REPOSITORY / f"{name}.md" for name in ("README", "CHANGELOG", "CONTRIBUTING"))]


def read_examples(page):
    return re.findall(r"```python\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)


def parse_page(page):
    return MarkdownIt().enable("table").parse(page.read_text(encoding="utf-8"))


def read_anchors(page):
    """Return the anchors that GitHub derives from the headings of `page`."""
    tokens = parse_page(page)
    headings = (tokens[index + 1].content for index, token in enumerate(tokens) if token.type == "heading_open")
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def read_relative_links(page):
    """Return the relative targets of the links and images in `page`, in Markdown or HTML."""
    targets = []
    for token in (token for block in parse_page(page) for token in block.children or [block]):
        if token.type.startswith("html"):
            targets += re.findall(r'(?:href|src)="([^"]*)"', token.content)
        targets += [token.attrs[name] for name in ("href", "src") if name in token.attrs]
    return [target for target in targets if not re.match(r"\w+:", target)]


@pytest.mark.parametrize("page", [REPOSITORY / "README.md", DOCS / "guide.md"], ids=lambda page: page.name)
def test_first_example_run_as_printed_predicts_documented_label(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    namespace = {}
    exec(read_examples(page)[0], namespace)
    assert namespace["learner"].predict(["I cannot find my card"]) == ["card"]


def test_callback_example_run_as_printed_records_losses():
    namespace = {}
    exec(next(example for example in read_examples(DOCS / "guide.md") if "callbacks=" in example), namespace)
    assert len(namespace["losses"]) == 20


def test_plugin_example_installed_as_entry_point_passes_cli_and_contract(cli, tmp_path, monkeypatch):
    (tmp_path / "tether.py").write_text(read_examples(DOCS / "methods.md")[0])
    distribution = tmp_path / "tether-1.dist-info"
    distribution.mkdir()
    (distribution / "METADATA").write_text("Name: tether\nVersion: 1\n")
    (distribution / "entry_points.txt").write_text("[lifelong.methods]\ntether = tether:Tether\n")
    monkeypatch.syspath_prepend(tmp_path)
    for labels in ("ab", "cd"):
        path = write_csv(tmp_path / f"{labels}.csv", make_blobs(*labels))
        cli("learn", "model", path, "--method", "tether", "--task", labels)
    assert [row["label"] for row in cli("predict", "model", "ab.csv", "--task", "ab").rows] == ["a"] * 25 + ["b"] * 25
    assert "Strength of the pull" in cli("methods", "tether").stdout
    assert "tether" in cli("methods").stdout
    assert contract.main(["tether"]) == 0

    # Without its `anchor` field in the saved state, the same method must fail the contract.
    monkeypatch.setattr(load_method("tether"), "_iterate_stored_fields", Trained()._iterate_stored_fields)
    with pytest.raises(AssertionError):
        contract.check_save_load_equivalence("tether")


def test_check_row_storage_with_undeclared_rows_fails(monkeypatch):
    method_type = load_method("er")
    monkeypatch.setattr(method_type, "tags", method_type.tags.replace(stores_rows=False))
    with pytest.raises(AssertionError, match="20 rows are stored"):
        contract.check_row_storage("er")


def test_demo_after_all_increments_retains_first_labels_unlike_fine_tuning(capsys, monkeypatch):
    monkeypatch.setattr(demo, "Learner", lambda method=None: Learner(method) if method else Learner(features=1024))
    demo.main()
    default_accuracy, _, finetune_accuracy, _ = map(float, re.findall(r"([\d.]+)%", capsys.readouterr().out)[-4:])
    assert default_accuracy > 95 > 10 > finetune_accuracy


def test_command_reference_lists_every_command_and_option():
    page = (DOCS / "commands.md").read_text(encoding="utf-8")
    shared_options = page[page.index("Commands that read rows") :].split("\n\n")[0]
    for name, command in typer.main.get_command(app).commands.items():
        row = re.search(rf"^\| `{name}\b.*", page, re.MULTILINE)[0]
        for option in (parameter for parameter in command.params if parameter.param_type_name == "option"):
            assert any(f"`{flag}`" in row + shared_options for flag in option.opts + option.secondary_opts), option.opts


@pytest.mark.parametrize(
    ("page_name", "script"),
    [("results.md", "benchmarks/generate_results_page.py"), ("api.md", "scripts/generate_api_reference.py")],
)
def test_generated_page_matches_its_source(page_name, script):
    render_page = runpy.run_path(str(REPOSITORY / script))["render_page"]
    assert render_page() == (DOCS / page_name).read_text(encoding="utf-8"), f"Run: python {script}"


def test_read_relative_links_finds_table_and_html_links_but_not_code_or_urls(tmp_path):
    page = tmp_path / "page.md"
    page.write_text('| A |\n|---|\n| [a](a.md#b) `[c](c.md)` [d](https://example.com) |\n\n<img src="e.png">\n')
    assert read_relative_links(page) == ["a.md#b", "e.png"]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_relative_links_resolve_to_files_and_anchors(page):
    for link in read_relative_links(page):
        relative_path, _, anchor = link.partition("#")
        target = page.parent / relative_path if relative_path else page
        assert target.exists(), link
        assert not anchor or anchor in read_anchors(target), link
