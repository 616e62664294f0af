import pytest

from tests.support import make_blobs, read_directory, spawn_cli, write_csv, write_images


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        (["learn", "model", "absent.csv"], 'No such file or directory: "absent.csv"'),
        (["learn", "model", "other.csv"], 'no column "label". Its columns are "a", "b" and "queue"'),
        (["learn", "model", "monday.csv", "--label", "kind"], 'no column "kind"'),
        (["learn", "model", "images"], "expects a table of 2 columns, but images contains images"),
        (["learn", "model", "monday.csv", "--method", "driftnet"], "method is analytic"),
        (["learn", "model", "monday.csv", "--seed", "1"], "seed is 0"),
        (["learn", "model", "monday.csv", "--set", "features=64"], "--set features is fixed at 256"),
        (["learn", "model", "monday.csv", "--set", "feature=64"], 'Unknown setting "feature"'),
        (["learn", "model", "variant.csv"], 'differs from the known label "cat" only in case'),
        (["learn", "images", "monday.csv"], "is not a lifelong model"),
        (["learn", "monday.csv", "monday.csv"], "is not a lifelong model"),
        (["learn", "new", "monday.csv", "--method", "magic"], 'Unknown method "magic"'),
        (["learn", "new", "monday.csv", "--set", "features=many"], "must be an integer"),
        (["learn", "new", "monday.csv", "--set", "device=cpu"], 'only settings of the method, got "device"'),
        (["learn", "new", "images", "--backbone", "not a/valid/name"], "could not be downloaded"),
        (["predict", "new", "monday.csv"], "no model at new"),
        (["predict", "model", "--text", "hello"], "contains text"),
        (["predict", "model", "monday.csv", "--output", "monday.csv"], "would overwrite the input"),
        (["predict", "model", "monday.csv", "--output", "out.doc"], "Unknown output format"),
        (["forget", "model", "cow"], 'no label "cow"'),
        (["forget", "model", "--data", "variant.csv"], "never learned"),
    ],
)
def test_main_invalid_input_prints_one_line_and_modifies_nothing(
    cli, table_model, tmp_path, arguments, expected_message
):
    write_csv(tmp_path / "other.csv", make_blobs("cat"), ("a", "b", "queue"))
    write_csv(tmp_path / "variant.csv", make_blobs("Cat "))
    write_images(tmp_path / "images", "red")
    initial_files, initial_paths = read_directory(table_model), set(tmp_path.rglob("*"))
    result = cli(*arguments, exit_code=2)
    assert expected_message in result.stderr
    assert (result.stdout, result.stderr.count("\n")) == ("", 1)
    assert (read_directory(table_model), set(tmp_path.rglob("*"))) == (initial_files, initial_paths)


def test_main_help_and_info_do_not_import_torch(table_model):
    prelude = "import sys; sys.modules['torch'] = sys.modules['numpy'] = None"
    for arguments, expected_text in ((["--help"], "learn"), (["info", table_model], "Trained on")):
        process = spawn_cli(*arguments, prelude=prelude)
        stdout, stderr = process.communicate()
        assert (process.returncode, stderr) == (0, "")
        assert expected_text in stdout
