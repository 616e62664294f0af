import json

from PIL import Image

from tests.cli.conftest import SMALL_OPTIONS
from tests.support import make_blobs, make_sentences, write_csv, write_images


def test_learn_second_file_retains_earlier_labels(cli, table_model, tmp_path):
    result = cli("learn", table_model, write_csv(tmp_path / "tuesday.csv", make_blobs("dog", "emu", seed=1)))
    assert 'Added 1 label: "emu"' in result.stdout
    assert 'More rows for 1 label: "dog"' in result.stdout
    test_path = write_csv(tmp_path / "test.csv", make_blobs("cat", "dog", "emu", seed=2))
    metrics = json.loads(cli("evaluate", table_model, test_path, "--json").stdout)
    assert metrics["accuracy"] == metrics["labels"]["cat"]["recall"] == 1
    assert "Accuracy 100.0%" in cli("evaluate", table_model, test_path).stdout
    assert json.loads(cli("info", table_model, "--json").stdout)["labels"] == ["cat", "dog", "emu"]
    assert "none stored" in cli("info", table_model).stdout


def test_learn_text_increments_predicts_all_labels(cli, text_model, tmp_path):
    write_csv(tmp_path / "more.csv", zip(*make_sentences("sport"), strict=True), ("Text", "Label"))
    cli("learn", text_model, "more.csv")
    rows = cli("predict", text_model, "--text", "rain and wind", "--text", "goal team ball").rows
    assert [row["label"] for row in rows] == ["weather", "sport"]


def test_learn_mixed_image_modes_predicts_each_file(cli, tmp_path, image_backbone):
    directory = write_images(tmp_path / "first", "red", "green")
    (directory / "red" / ".DS_Store").write_bytes(b"\0")
    Image.new("RGBA", (9, 30), (220, 30, 30, 255)).save(directory / "red" / "ALPHA.PNG")
    Image.new("L", (30, 9), 120).save(directory / "green" / "gray.jpg")
    cli("learn", "model", directory, "--backbone", image_backbone, *SMALL_OPTIONS)
    cli("learn", "model", write_images(tmp_path / "second", "blue"))
    rows = cli("predict", "model", directory).rows
    assert len(rows) == 14
    assert all(row["file"].startswith(row["label"]) for row in rows)
    (directory / "red" / "0.png").write_bytes(b"not an image")
    assert "0.png cannot be read" in cli("predict", "model", directory, exit_code=2).stderr


def test_learn_table_with_text_column_uses_both_kinds(cli, tmp_path, text_backbone):
    samples = zip(*make_sentences("weather", "food", row_count=60), strict=True)
    rows = [(text, index % 2 * 10, f"{topic}{index % 2}") for index, (text, topic) in enumerate(samples)]
    write_csv(tmp_path / "train.csv", rows[::3], ("note", "size", "label"))
    write_csv(tmp_path / "test.csv", rows[1::3], ("note", "size", "label"))
    cli("learn", "model", "train.csv", "--backbone", text_backbone, *SMALL_OPTIONS)
    assert json.loads(cli("info", "model", "--json").stdout)["inputs"] == {"note": "text", "size": "number"}
    assert json.loads(cli("evaluate", "model", "test.csv", "--json").stdout)["accuracy"] > 0.9


def test_learn_images_with_text_model_or_backbone_fails(cli, text_model, text_backbone, tmp_path):
    images = write_images(tmp_path / "images", "red")
    assert "expects text, but" in cli("learn", text_model, images, exit_code=2).stderr
    result = cli("learn", "new", images, "--backbone", text_backbone, exit_code=2)
    assert "--backbone must be an image model" in result.stderr


def test_learn_repeated_creation_options_succeeds(cli, text_model, text_backbone):
    options = ["--method", "analytic", "--backbone", text_backbone, "--tune", "head", "--seed", 0]
    assert "Learned 40 rows" in cli("learn", text_model, "texts.csv", "--again", *options).stdout
