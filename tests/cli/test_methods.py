from lifelong.methods import list_methods, load_method


def test_methods_without_name_lists_every_method(cli):
    first_words = {line.split()[0] for line in cli("methods").stdout.splitlines() if line.strip()}
    assert first_words >= set(list_methods())


def test_methods_multiline_docstring_prints_one_line_per_paragraph(cli, monkeypatch):
    monkeypatch.setattr(load_method("analytic"), "__doc__", "Summary.\n\n    Second\n    paragraph.\n    ")
    stdout = cli("methods", "analytic").stdout
    assert stdout.startswith("Summary.\n\nSecond paragraph.\n\nsetting")
    assert "features" in stdout


def test_methods_with_name_shows_defaults_of_each_network(cli):
    assert "64; cnn: 128; lora: 16" in cli("methods", "driftnet").stdout
