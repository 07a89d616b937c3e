"""The benchmarks of single layers run. They are meant for a GPU, and take the same path to its kernels there."""

import pytest
import torch

from benchmarks import gla, latent

pytestmark = pytest.mark.slow

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def test_gla():
    assert gla.measure(DEVICE, tokens=64)["baton"] > 0


def test_latent_attention():
    figures = latent.measure(DEVICE, rows=1, context=4096)
    assert all(figures[mode] > 0 for mode in ("dense", "tokens", "pages")) and 0 < figures["indexer_share"] < 1
