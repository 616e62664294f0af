import json

from tests.cli.conftest import SMALL_OPTIONS
from tests.support import make_blobs, write_csv


def test_undo_after_forget_and_rename_keeps_those_edits(cli, table_model, tmp_path):
    def get_labels():
        return json.loads(cli("info", table_model, "--json").stdout)["labels"]

    cli("learn", table_model, write_csv(tmp_path / "b.csv", make_blobs("emu")))
    cli("learn", table_model, write_csv(tmp_path / "c.csv", make_blobs("fox")))
    assert "Nothing to learn" in cli("learn", table_model, "c.csv").stdout
    assert cli("forget", "model", "--data", "b.csv").stdout == "Removed 25 rows of b.csv. model now has 3 labels.\n"
    cli("rename", table_model, "cat", "lion")
    assert get_labels() == ["lion", "dog", "fox"]
    cli("forget", table_model, "dog")
    cli("undo", table_model)
    assert get_labels() == ["lion"]
    assert "Renamed labels keep their names" in cli("undo", table_model).stdout
    assert get_labels() == []
    assert "nothing to undo" in cli("undo", table_model, exit_code=2).stderr


def test_undo_first_file_allows_new_schema(cli, table_model, tmp_path):
    cli("undo", table_model)
    assert "has not learned any rows" in cli("predict", table_model, "monday.csv", exit_code=2).stderr
    assert "nothing to undo" in cli("info", table_model).stdout
    write_csv(tmp_path / "b.csv", make_blobs("emu", "fox"), ("c", "d", "kind"))
    cli("learn", table_model, "b.csv", "--label", "kind", *SMALL_OPTIONS)
    assert cli("predict", table_model, "b.csv").rows[0]["label"] == "emu"
