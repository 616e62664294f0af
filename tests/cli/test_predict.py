import shutil

import pyarrow.parquet as pq
import pytest

from lifelong.data.files import open_path
from tests.cli.conftest import SMALL_OPTIONS
from tests.support import make_blobs, read_directory, write_csv


def test_predict_ambiguous_labels_preserves_their_text(cli, tmp_path):
    labels = ["007", "7", "NA", "1.0", "true", "null", 'é, "x"', "=SUM(A1)"]
    cli("learn", "model", write_csv(tmp_path / "a.csv", make_blobs(*labels)), *SMALL_OPTIONS)
    assert [row["label"] for row in cli("predict", "model", "a.csv").rows][::25] == labels


def test_predict_blank_and_outlier_rows_outputs_every_row_without_modifying_model(cli, table_model, tmp_path):
    initial_files = read_directory(table_model)
    inputs = [(*make_blobs("dog")[0][:2], "first"), ("", "", "second"), (1e6, -1e6, "third")]
    write_csv(tmp_path / "new.csv", inputs, ("a", "b", "id"))
    rows = cli("predict", table_model, "new.csv", "--top", 2, "--keep", "id").rows
    assert list(rows[0]) == ["label", "confidence", "unknown", "label_2", "confidence_2", "id"]
    assert [(row["id"], row["unknown"]) for row in rows] == [("first", "false"), ("second", "true"), ("third", "true")]
    assert (rows[0]["label"], rows[0]["label_2"]) == ("dog", "cat")
    assert read_directory(table_model) == initial_files


def test_predict_higher_unknown_rate_flags_more_rows(cli, table_model, tmp_path):
    write_csv(tmp_path / "new.csv", make_blobs("cat", "dog", "emu", seed=3))
    results = [cli("predict", table_model, "new.csv", "--unknown-rate", rate) for rate in (0, 0.05, 0.9)]
    unknown_counts = [result.stdout.count("true") for result in results]
    assert 0 == unknown_counts[0] < unknown_counts[1] < unknown_counts[2]


@pytest.mark.parametrize("suffix", ["csv", "tsv", "jsonl", "parquet", "xlsx"])
def test_predict_output_file_stores_labels_as_text(cli, tmp_path, suffix):
    cli("learn", "model", write_csv(tmp_path / "a.csv", make_blobs("=1+1", "007")), *SMALL_OPTIONS)
    cli("predict", "model", "a.csv", "--output", f"out.{suffix}")
    chunk = next(open_path(tmp_path / f"out.{suffix}").iter_chunks())
    assert chunk["label"] == ["=1+1"] * 25 + ["007"] * 25


def test_predict_modified_backbone_weights_fails(cli, text_model, text_backbone, tmp_path):
    backbone_copy = shutil.copytree(text_backbone, tmp_path / "backbone")
    cli("learn", "model", "texts.csv", "--backbone", backbone_copy, *SMALL_OPTIONS)
    weights_path = backbone_copy / "model.safetensors"
    weights_path.write_bytes(weights_path.read_bytes()[:-4] + b"1234")
    assert "differ from those" in cli("predict", "model", "texts.csv", exit_code=2).stderr


@pytest.mark.parametrize("suffix", ["csv", "tsv"])
def test_predict_output_formula_stays_text_and_reads_back(cli, table_model, tmp_path, suffix):
    notes = ["=1+1", "@SUM(A1)", "-2+3", "-5", "it's"]
    write_csv(tmp_path / "new.csv", [(1, 2, note) for note in notes], ("a", "b", "=note"))
    cli("predict", table_model, "new.csv", "--keep", "=note", "--output", f"out.{suffix}")
    lines = (tmp_path / f"out.{suffix}").read_text().replace("\t", ",").splitlines()
    assert [line.split(",")[-1] for line in lines] == ["'=note", "'=1+1", "'@SUM(A1)", "'-2+3", "-5", "it's"]
    assert next(open_path(tmp_path / f"out.{suffix}").iter_chunks())["=note"] == notes


@pytest.mark.parametrize(
    ("data", "output"), [("shards", "shards/a.csv"), ("shards", "link.csv"), ("link.csv", "shards/a.csv")]
)
def test_predict_output_over_input_fails_and_keeps_it(cli, table_model, tmp_path, data, output):
    (tmp_path / "shards").mkdir()
    path = shutil.copy(tmp_path / "monday.csv", tmp_path / "shards/a.csv")
    (tmp_path / "link.csv").symlink_to(path)
    assert "would overwrite" in cli("predict", table_model, data, "--output", output, exit_code=2).stderr
    assert path.read_bytes() == (tmp_path / "monday.csv").read_bytes()


@pytest.mark.parametrize("suffix", ["csv", "jsonl", "parquet", "xlsx"])
def test_predict_kept_surrogate_is_escaped(cli, table_model, tmp_path, suffix):
    (tmp_path / "new.jsonl").write_text('{"a": 1, "b": 2, "note": "\\ud800"}')
    cli("predict", table_model, "new.jsonl", "--keep", "note", "--output", f"out.{suffix}")
    assert next(open_path(tmp_path / f"out.{suffix}").iter_chunks())["note"] == ["\\ud800"]


def test_predict_parquet_types_answers_and_keeps_inputs_as_text(cli, table_model, tmp_path):
    (tmp_path / "new.csv").write_text("a,b,confidence,prediction\n1,2,high,7\n")
    kept_options = ("--keep", "confidence", "--keep", "prediction")
    cli("predict", table_model, "new.csv", *kept_options, "--top", 2, "--output", "out.parquet")
    types = {field.name: str(field.type) for field in pq.read_schema(tmp_path / "out.parquet")}
    assert types == {"confidence": "double", "confidence_2": "double", "unknown": "bool"} | dict.fromkeys(
        ("label", "label_2", "input_confidence", "prediction"), "string"
    )
