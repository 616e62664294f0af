import base64
from html.parser import HTMLParser
from xml.etree import ElementTree

import pytest

from lifelong import Learner
from lifelong.report import report_on
from lifelong.report.model import find_similar_labels
from tests.support import make_blobs, write_csv


class ParsedPage(HTMLParser):
    """The tag names, resource URLs and text of an HTML file."""

    def __init__(self, path):
        super().__init__()
        self.tags, self.urls, self.text = set(), [], ""
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.urls += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.text += data


def test_report_labels_with_markup_are_escaped_in_self_contained_page(cli, tmp_path):
    labels = ["<script>x</script>", "$\\frac{$", "bell\x07 猫"]
    for index, file_labels in enumerate((labels[:2], labels[2:])):
        cli("learn", "model", write_csv(tmp_path / f"{index}.csv", make_blobs(*file_labels)), "--set", "features=128")
    cli("report", "model", "--data", "0.csv", "--output", "page.html", "--figures", "figures")
    page = ParsedPage(tmp_path / "page.html")
    assert "script" not in page.tags and labels[0] in page.text and "100.0%" in page.text
    images = [base64.b64decode(url.removeprefix("data:image/svg+xml;base64,"), validate=True) for url in page.urls]
    image_texts = {text.strip() for image in images for text in ElementTree.fromstring(image).itertext()}
    assert {*labels[:2], "bell  猫"} <= image_texts
    names = ("history", "labels", "confusion", "calibration", "precision", "clusters")
    expected_files = {f"{name}.{suffix}" for name in names for suffix in ("svg", "png")}
    assert {path.name for path in (tmp_path / "figures").iterdir()} == expected_files


@pytest.mark.parametrize("method", ["analytic", "driftnet"])
def test_find_similar_labels_ranks_overlapping_labels_first(method):
    learner = Learner(method, features=128)
    a, b, labels = zip(*make_blobs("cat", "dog", "cow", "emu"), strict=True)  # "cat" and "cow" have the same center
    learner.learn({"a": a, "b": b}, labels)
    first, *others = find_similar_labels(learner.get_model())
    assert {first.label, first.other_label} == {"cat", "cow"} and first.similarity > 0.5
    assert all(pair.similarity < 0.2 for pair in others)


def test_report_on_null_space_model_plots_free_fraction(digits):
    learner = Learner("lrfr", backbone="mlp", width=16, epochs=2, features=64)
    for labels in ((0, 1), (2, 3)):
        learner.learn(*digits.get_train(*labels))
    free_fractions = report_on(learner).figures["room"].axes[0].lines[-1].get_ydata()
    assert free_fractions[-1] == pytest.approx(learner.info()["room"])


def test_report_with_data_shows_changes_since_previous_version():
    learner = Learner(features=128)
    inputs, labels = [row[:2] for row in make_blobs("cat", "dog")], ["cat"] * 25 + ["dog"] * 25
    learner.learn(inputs, labels)
    learner.learn(inputs[25:], ["<b>emu</b>"] * 25)
    page = report_on(learner, inputs, labels)
    accuracies, changed_rows = (card.table for card in page.sections["Changes from version 1 to version 2"])
    assert accuracies[2] == ["dog", "25", "100.0%", "0.0%"]
    assert (len(changed_rows), changed_rows[1][1:]) == (26, ["dog", "dog", "<b>emu</b>"])
    assert "<b>" not in page.render_html()


def test_report_with_data_lists_clusters_and_label_errors():
    learner, rows = Learner(features=128), make_blobs("cat", "dog", "emu", seed=1)
    learner.learn([row[:2] for row in make_blobs("cat", "dog")], ["cat"] * 25 + ["dog"] * 25)
    inputs, labels = [row[:2] for row in rows], ["dog", *(row[2] for row in rows[1:])]
    page = report_on(learner, inputs, labels)
    (_, error_row) = page.sections["Suspected label errors"][0].table
    assert error_row[0].startswith("1. x0=") and error_row[1:3] == ["dog", "cat"]
    page = report_on(learner, inputs)
    assert page.sections["1 candidate label among the unknown rows"][1].table[1][:2] == ["1", "25"]
    assert "clusters" in page.figures and "precision" not in page.figures


def test_report_on_inference_only_export_omits_label_errors(cli, model_path):
    cli("export", "model", "--inference-only", "--output", "export")
    assert "The report has no label errors" in cli("report", "export", "--data", "rows.csv").stderr
