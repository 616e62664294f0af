import csv
import json

import numpy as np
import pyarrow.parquet as pq
import pytest
from PIL import Image

from lifelong import ConfigError, DataError, Learner
from lifelong.data.files import open_path
from tests.support import make_blobs, make_sentences, write_csv, write_images

SMALL = ("--set", "features=128")
COMMANDS = ("discover", "select", "audit", "explain", "embed")


def read_columns(path):
    (chunk,) = open_path(path).iter_chunks()
    return chunk


def read_records(path):
    return list(csv.DictReader(path.open(encoding="utf-8", newline="")))


def write_records(path, records):
    return write_csv(path, [record.values() for record in records], list(records[0]))


def to_columns(rows):
    return dict(zip(("a", "b", "label"), map(list, zip(*rows, strict=True)), strict=False))


@pytest.fixture(scope="module")
def table_learner():
    learner = Learner(features=128)
    learner.learn(to_columns(make_blobs("cat", "dog", row_count=100)))
    return learner


@pytest.fixture(scope="module")
def text_learner(text_backbone):
    learner = Learner(backbone=text_backbone, features=256)
    learner.learn(*make_sentences("weather", "food", row_count=40))
    return learner


def test_discover_table_output_edited_and_learned_adds_labels(cli, table_learner, tmp_path):
    table_learner.save("model")
    rows = make_blobs("cat", "dog", "emu", "fox", seed=1)
    write_csv(tmp_path / "traffic.csv", [(*row[:2], "=note") for row in rows], ("a", "b", "cluster"))
    clusters = json.loads(cli("discover", "model", "traffic.csv", "--output", "out.csv", "--json").stdout)
    records = read_records(tmp_path / "out.csv")
    assert list(records[0]) == [
        "a",
        "b",
        "cluster",
        "suggested_label",
        "confidence",
        "unknown",
        "lifelong_cluster",
        "label",
    ]
    names = {str(cluster["cluster"]): rows[cluster["typical_rows"][0]["row"] - 1][2] for cluster in clusters}
    assert set(names.values()) == {"emu", "fox"} and all(cluster["keywords"] for cluster in clusters)
    found = [names.get(record["lifelong_cluster"]) for record in records]
    assert all(name in (None, row[2]) for name, row in zip(found, rows, strict=True)) and None not in found[50:75]
    write_records(tmp_path / "out.csv", [row | {"label": names.get(row["lifelong_cluster"])} for row in records])
    assert "suggested_label" not in cli("learn", "model", "out.csv").stderr
    assert [row["label"] for row in cli("predict", "model", "traffic.csv").rows] == [row[2] for row in rows]
    cli("learn", "new", "out.csv", *SMALL)
    assert list(Learner.load("new").info()["inputs"]) == ["a", "b", "cluster"]


def test_discover_text_summarizes_new_topic(text_learner):
    texts, labels = make_sentences("weather", "food", "sport", row_count=30, seed=1)
    discovery = text_learner.discover([*texts, ""])
    numbers = discovery.columns()["cluster"]
    assert {label for label, number in zip(labels, numbers, strict=False) if number == 1} == {"sport"}
    assert discovery.clusters[0]["rows"] == numbers.count(1) and numbers[-1] is None
    assert set(discovery.clusters[0]["keywords"]) <= {"goal", "team", "match", "race", "score", "ball"}


def test_discover_known_rows_clusters_almost_none(table_learner):
    clusters = table_learner.discover(to_columns(make_blobs("cat", "dog", row_count=200, seed=2))).clusters
    assert sum(cluster["rows"] for cluster in clusters) < 0.05 * 400  # a fifth of the rows are candidates


def test_select_skips_learned_labeled_repeated_and_blank_rows(text_learner, log_messages):
    learned = make_sentences("weather", "food", row_count=40)[0][0]
    texts = [learned, "rain soup", "rain soup", "", "goal team", "sun sun sun apple"]
    rows = text_learner.select({"text": texts, "label": [None] * 4 + ["sport", None]}, 5)
    assert sorted(rows.row_indices) == [1, 5] and "only 2 distinct rows" in log_messages.text
    assert rows.columns()["text"] == [texts[row - 1] for row in rows.columns()["row"]]
    assert text_learner.select([learned]).columns()["text"] == []


def test_select_prefers_ambiguous_text(text_learner):
    texts = [*make_sentences("weather", "food", seed=3)[0], "rain soup wind apple"]
    assert text_learner.select(texts, 1).columns()["text"] == ["rain soup wind apple"]


@pytest.mark.parametrize("is_learned", [False, True])
def test_audit_ranks_flipped_rows_first_and_leaves_model_unchanged(is_learned, log_messages):
    learner, columns = Learner(features=128), to_columns(make_blobs("cat", "dog", "emu", seed=1))
    columns["label"][3], columns["label"][60], columns["label"][30] = "dog", "typo", None
    learner.learn(columns if is_learned else to_columns(make_blobs("cat", "dog")))
    history, probabilities = learner.get_history(), learner.predict_proba(columns)
    log_messages.clear()
    table = learner.audit(columns).columns()
    assert sorted(zip(table["row"][:2], table["suggested_label"][:2], strict=True)) == [(4, "cat"), (61, "emu")]
    assert table["score"] == sorted(table["score"], reverse=True) and table["score"][1] > 0.9 > 0.5 > table["score"][2]
    assert log_messages.messages == ["Skipped 1 row with no label or no input."]
    assert learner.get_history() == history and np.array_equal(learner.predict_proba(columns), probabilities)


@pytest.mark.parametrize("suffix", ["csv", "tsv", "jsonl", "parquet", "xlsx"])
def test_audit_output_with_accepted_suggestions_corrects_model(cli, tmp_path, suffix):
    rows = [(a, -b, index % 7 / 3, label) for index, (a, b, label) in enumerate(make_blobs("cat", "dog"))]
    write_csv(tmp_path / "rows.csv", [(*rows[0][:3], "dog"), *rows[1:]], ("a", "b", "score", "label"))
    cli("learn", "model", "rows.csv", *SMALL)
    cli("audit", "model", "rows.csv", "--output", f"out.{suffix}")
    assert list(read_columns(tmp_path / f"out.{suffix}"))[3:] == ["label", "suggested_label", "lifelong_score", "row"]
    result = Learner.load("model").learn(f"out.{suffix}", label="suggested_label")
    assert (result.rows, result.corrected, result.skipped) == (0, 1, 49)
    (learner := Learner(features=32)).learn(f"out.{suffix}")
    assert list(learner.info()["inputs"]) == ["a", "b", "score"]


def test_audit_text_suggests_label_of_flipped_row(text_learner):
    table = text_learner.audit(["soup rice", "rain snow wind", "sun"], ["food", "food", "weather"], count=1).columns()
    assert (table["text"], table["suggested_label"]) == (["rain snow wind"], ["weather"])


def test_audit_split_and_renamed_labels_are_not_errors():
    learner, columns = Learner(features=128), to_columns(make_blobs("cat", "dog", "emu"))
    coarse = columns | {"label": ["pet"] * 50 + ["emu"] * 25}
    learner.learn(coarse)
    learner.split("pet", to_columns(make_blobs("cat", "dog", row_count=5, seed=1)))
    learner.rename("emu", "bird")
    assert max(learner.audit(coarse).annotations["score"]) < 0.5


def test_audit_trained_method_scores_only_unlearned_rows():
    learner, columns = Learner("finetune"), to_columns(make_blobs("cat", "dog"))
    learner.learn(columns)
    with pytest.raises(ConfigError, match="finetune method has learned 50 rows"):
        learner.audit(columns)
    columns = to_columns(make_blobs("cat", "dog", seed=1))
    columns["label"][7] = "dog"
    assert learner.audit(columns, count=1).row_indices.tolist() == [7]


def test_explain_text_effects_equal_log_odds_change(text_learner):
    explanations = text_learner.explain(["rain wind soup storm rain", ""])
    (best, *_, worst), table = explanations.attributions[0], explanations.columns()
    assert (table["suggested_label"][0], table["runner_up"][0], worst.part) == ("weather", "food", "soup")
    assert table["evidence"][0].startswith(best.part) and table["counterevidence"][0].startswith("soup (+")
    log_odds = np.log(text_learner.predict_proba(["rain wind soup storm rain", "rain wind storm rain"])) @ [1, -1]
    log_odds = [min(value, 12) + np.log1p(max(value - 12, 0)) for value in log_odds]
    assert worst.effect == pytest.approx(log_odds[0] - log_odds[1], abs=1e-3)
    assert explanations.attributions[1] == []


@pytest.mark.parametrize("keyword", ["label", "target"])
def test_explain_table_ranks_informative_column_first(keyword):
    z, noise = np.random.default_rng(0).normal(size=(2, 120))
    learner, kinds = Learner(features=256), ["red", "blue"] * 60
    learner.learn({"z": z, "kind": kinds, "b": noise, "y": z if keyword == "target" else z > 0}, **{keyword: "y"})
    (attributions,) = learner.explain({"b": [1.5], "kind": ["red"], "z": [-1.5]}).attributions
    assert attributions[0].part == "z=-1.5" and abs(attributions[0].effect) > 3 * abs(attributions[1].effect)


def test_image_directory_outputs_are_learnable_from_another_directory(cli, tmp_path, image_backbone):
    cli("learn", "model", write_images(tmp_path / "photos", "red", "green"), "--backbone", image_backbone, *SMALL)
    write_images(tmp_path / "new", "blue", row_count=8)
    (tmp_path / "out").mkdir()
    for command in COMMANDS:
        cli(command, "model", "new", "--output", f"out/{command}.parquet")
        assert Learner.load("model").learn(f"out/{command}.parquet").new_labels == ["blue"]
    assert set(read_columns(tmp_path / "out/discover.parquet")["cluster"]) == {1}  # the file has no known label
    pixels = np.full((42, 42, 3), (30, 220, 30), np.uint8)
    pixels[:7, 35:] = 220, 30, 30
    Image.fromarray(pixels).save("mixed.png")
    (attributions,) = Learner.load("model").explain("mixed.png").attributions
    assert max(attributions, key=lambda item: item.runner_up_effect).part == "x=35-42 y=0-7"


def test_embedded_images_survive_only_parquet(tmp_path, image_backbone, log_messages):
    images = list(np.random.default_rng(0).integers(0, 255, (6, 16, 16, 3), np.uint8))
    learner = Learner(backbone=image_backbone, features=64)
    learner.learn(images[:4], list("abab"))
    rows = learner.select(images[4:], 2)
    rows.save(tmp_path / "out.parquet")
    expected = learner.embed(images[4:]).vectors[rows.row_indices]
    assert np.allclose(learner.embed(tmp_path / "out.parquet"), expected, atol=1e-5)
    rows.save(tmp_path / "out.csv")
    assert "Omitted the images" in log_messages.text and "image" not in read_records(tmp_path / "out.csv")[0]


def test_embed_writes_equal_vectors_in_each_format(cli, tmp_path, text_learner):
    text_learner.save("model")
    write_csv(tmp_path / "rows.csv", zip(*make_sentences("weather", "food"), strict=True), ("text", "label"))
    for suffix in ("npy", "parquet", "jsonl"):
        cli("embed", "model", "rows.csv", "--output", f"out.{suffix}")
    vectors = np.load("out.npy")
    assert vectors.shape == (40, 32) and np.allclose(np.linalg.norm(vectors, axis=1), 1)
    assert np.array_equal(pq.read_table("out.parquet")["embedding"].to_pylist(), vectors)
    assert np.array_equal([json.loads(line)["embedding"] for line in (tmp_path / "out.jsonl").open()], vectors)
    assert '".npy"' in cli("embed", "model", "rows.csv", "--output", "out.csv", exit_code=2).stderr


def test_output_of_one_command_as_input_of_another_replaces_annotations(cli, model_path, tmp_path):
    write_csv(tmp_path / "plain.csv", [row[:2] for row in make_blobs("emu")][1:], make_blobs("emu")[0][:2])
    cli("discover", "model", "plain.csv", "--no-header", "--output", "first.csv")
    rows = cli("select", "model", "first.csv", "--count", 3).rows
    assert len(rows) == 3 and list(rows[0]) == ["a", "b", "label", "suggested_label", "confidence", "unknown", "row"]


@pytest.mark.parametrize("command", COMMANDS)
def test_output_equal_to_input_is_refused(cli, model_path, tmp_path, command):
    (tmp_path / "rows.jsonl").write_text(content := '{"a": 1, "b": 2, "label": "cat"}\n')
    assert "overwrite" in cli(command, "model", "rows.jsonl", "--output", "rows.jsonl", exit_code=2).stderr
    assert (tmp_path / "rows.jsonl").read_text() == content


@pytest.mark.parametrize("command", COMMANDS)
def test_single_row_works_and_no_rows_is_error(table_learner, command):
    assert len(getattr(table_learner, command)({"a": [1.0], "b": [2.0], "label": ["cat"]})) == 1
    with pytest.raises(DataError, match="has no row"):
        getattr(table_learner, command)({"a": [], "b": [], "label": []})


def test_multi_label_model_supports_all_but_audit():
    learner, columns = Learner(features=128), to_columns(make_blobs("cat", "dog;pet"))
    learner.learn(columns, multi_label=True)
    traffic = to_columns([row[:2] for row in make_blobs("cat", "dog", "emu", seed=1)])
    assert learner.discover(traffic).clusters[0]["rows"] == 25
    assert len(learner.embed(traffic)) == len(learner.explain(traffic)) == 75
    table = learner.select(traffic, 4).columns()
    assert learner.learn(table | {"label": ["emu;bird"] * 4}).rows == 4
    with pytest.raises(ConfigError, match="multi-label model"):
        learner.audit(columns)


def test_unsupported_models_name_the_reason(digit_images):
    regression, network, vectors = (
        Learner(features=32),
        Learner("finetune", backbone="linear", epochs=1),
        Learner(features=32),
    )
    regression.learn([[0.0], [1.0]], target=[0, 1])
    network.learn(digit_images.x[:8], digit_images.y[:8])
    vectors.learn({"vector": np.eye(4)}, list("abab"))
    for command in ("discover", "select", "audit"):
        with pytest.raises(ConfigError, match="regression model"):
            getattr(regression, command)([[0.0]])
    for command in ("discover", "select", "embed"):
        with pytest.raises(ConfigError, match="pretrained `backbone` or a table"):
            getattr(network, command)(digit_images.x[:2])
    assert len(network.explain(digit_images.x[:1]).attributions[0]) == 36
    with pytest.raises(ConfigError, match="reads vectors"):
        vectors.explain({"vector": np.eye(4)})
