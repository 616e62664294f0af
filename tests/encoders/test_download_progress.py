"""Progress output of hub downloads."""

import io
import shutil
import sys

import pytest
import torch
from huggingface_hub.utils import are_progress_bars_disabled

from lifelong.encoders.hub import PretrainedBackbone, download_snapshot
from lifelong.encoders.loading import load_transformer


class TerminalStream(io.StringIO):
    def isatty(self):
        return True


@pytest.mark.parametrize("is_terminal", [True, False])
def test_download_shows_progress_only_for_a_transfer_on_a_terminal(is_terminal, tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))

    def capture_download_output():
        stream = TerminalStream() if is_terminal else io.StringIO()
        monkeypatch.setattr(sys, "stderr", stream)
        directory = download_snapshot("sentence-transformers/all-MiniLM-L6-v2", None, ["vocab.txt"], "backbone")
        assert (directory / "vocab.txt").is_relative_to(tmp_path) and (directory / "vocab.txt").is_file()
        return stream.getvalue()

    transfer_output, cached_output = capture_download_output(), capture_download_output()
    assert "kB" in transfer_output if is_terminal else transfer_output == ""
    assert cached_output == ""


def test_load_model_prints_nothing_and_keeps_download_progress_enabled(image_backbone, tmp_path, capsys):
    backbone = PretrainedBackbone.resolve(str(shutil.copytree(image_backbone, tmp_path / "uncached")))
    capsys.readouterr()
    load_transformer(backbone, torch.device("cpu"), torch.float32, "embedding")
    assert capsys.readouterr().err == ""
    assert not are_progress_bars_disabled()
