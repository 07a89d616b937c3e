"""The interpreter accepts programs that the compiler refuses, so compile them too. That needs no GPU."""

import json
import os
import subprocess
import sys

import pytest

from benchmarks.shapes import write_config
from tests.support.checkpoints import FP8
from tests.support.shapes import LAYERS

HOPPER_SHARED_BYTES = 227 << 10


pytestmark = pytest.mark.slow


def compiled(*arguments):
    """The names of the kernels, each of which fits a multiprocessor."""
    pytest.importorskip("triton", reason="Triton is published for Linux only")
    command = [sys.executable, "-m", "tests.kernels.compile_for_hopper", *arguments]
    lines = subprocess.check_output(command, text=True, env=os.environ | {"TRITON_INTERPRET": "0"}).splitlines()
    assert max(int(line.split()[1]) for line in lines) <= HOPPER_SHARED_BYTES, lines
    return {line.split()[0] for line in lines}


@pytest.mark.parametrize(("dtype", "speculate"), [("bfloat16", "mtp:3"), ("float32", "ngram:7")])
def test_every_kernel_compiles_for_hopper_at_real_widths(tmp_path, dtype, speculate):
    assert {"_scan", "_recur", "_attend", "_draw"} <= compiled(write_config("9B", tmp_path), dtype, speculate)


@pytest.mark.parametrize(
    ("family", "arguments", "kernels"),
    [
        ("hgrn2", "bfloat16 ngram:3", {"_gla_prepare", "_gla_scan", "_gla_recur"}),
        ("gla", "float32 off", {"_gla_prepare", "_gla_scan", "_gla_recur"}),
        ("35B-A3B", "bfloat16 off", {"_route", "_grouped", "_mix"}),
        ("glm-5.2", "bfloat16 off 256", {"_index_scores", "_select", "_select_pages", "_latent_attend"}),
        ("deepseek-v3", "float32 off", {"_rotate", "_write", "_latent_attend", "_route", "_grouped"}),
    ],
)
def test_the_other_families(tmp_path, family, arguments, kernels):
    (tmp_path / "config.json").write_text(json.dumps(LAYERS[family]))
    assert kernels <= compiled(tmp_path, *arguments.split())


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_fp8(tmp_path, dtype):
    (tmp_path / "config.json").write_text(json.dumps(LAYERS["35B-A3B"] | {"quantization_config": FP8}))
    assert {"_multiply", "_widen", "_grouped"} <= compiled(tmp_path, dtype, "off")
