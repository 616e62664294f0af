import json
import re
from pathlib import Path

import pytest

from lifelong.bench.compare import compare_methods
from lifelong.errors import ConfigError, DataError
from lifelong.report import report_on

SAVED_RUN = Path(__file__).parents[1] / "saved" / "bench1" / "finished"
DRIFTNET_FIGURES = {
    f"1-driftnet-{name}" for name in ("matrix", "loss", "drift", "components", "vectors", "uncertainty")
}


def test_report_on_run_has_every_diagnostic_figure(tmp_path):
    options = {"budget": "smoke", "tasks": [2], "routers": True, "settings": {"features": 64, "width": 16}}
    compare_methods("digits", ["driftnet", "limits"], output=tmp_path, **options)
    assert report_on(tmp_path).figures.keys() >= {"arrival", "gap", *DRIFTNET_FIGURES}


def test_report_on_sweep_has_figures_and_pairwise_tests(cli, tmp_path):
    command = ["bench", "regression", "--budget", "smoke", "--seeds", 2, "--output", "sweep", "--json"]
    command += ["--rows", "5000,500"]
    command += ["--sweep", "gradient_noise=0.01,3", "--sweep", "pool=1,16"]
    results = json.loads(cli(*command, "--set", "batch_size=250", "--set", "rate=0.05").stdout)
    points = [(result["settings"]["gradient_noise"], result["pool"]) for result in results]
    assert points == [(0.01, 1), (0.01, 16), (3, 1), (3, 16)]
    assert results[2]["drift_rate"] > 100 * results[0]["drift_rate"]
    page = report_on(tmp_path / "sweep")
    expected = {"1-driftnet-weights", "drift-fit", "pool-loss", "gradient_noise-ari", "gradient_noise-drift_rate"}
    assert page.figures.keys() >= expected
    assert re.search(r"U-test p.*0\.01 against 3", page.render_html(), re.DOTALL)


def test_report_on_format1_run_shows_its_results():
    page = report_on(SAVED_RUN)
    assert page.figures.keys() >= {"arrival", "2-lrfr-matrix", "2-lrfr-loss", *DRIFTNET_FIGURES}
    html = page.render_html()
    for result in json.loads((SAVED_RUN / "results.json").read_bytes()):
        assert f"<td>{100 * result['accuracy']:.2f}</td>" in html


def test_report_on_run_with_data_raises_config_error():
    with pytest.raises(ConfigError, match="Omit `data`"):
        report_on(SAVED_RUN, [[0.0]], ["a"])


def test_report_on_incomplete_run_raises_data_error(tmp_path):
    (tmp_path / "results.json").write_text("[]")
    with pytest.raises(DataError, match="not a finished benchmark run"):
        report_on(tmp_path)
