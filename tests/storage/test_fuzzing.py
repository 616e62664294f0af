from tests.storage.fuzzing import build_corpus, run_case


def test_load_with_seeded_mutations_succeeds_or_raises_lifelong_error(tmp_path):
    corpus = build_corpus(tmp_path, ["table-analytic", "table-driftnet"])
    assert {run_case(corpus, seed, tmp_path) for seed in range(40)} == {True, False}
