"""The interpreter accepts programs that the compiler refuses, so compile them too. That needs no GPU."""

import os
import subprocess
import sys

import pytest

from benchmarks.shapes import write_config

HOPPER_SHARED_BYTES = 227 << 10


@pytest.mark.slow
@pytest.mark.parametrize(("dtype", "speculate"), [("bfloat16", "mtp:3"), ("float32", "ngram:7")])
def test_every_kernel_compiles_for_hopper_at_real_widths(tmp_path, dtype, speculate):
    pytest.importorskip("triton", reason="Triton is published for Linux only")
    command = [sys.executable, "-m", "tests.kernels.compile_for_hopper", write_config("9B", tmp_path), dtype, speculate]
    lines = subprocess.check_output(command, text=True, env=os.environ | {"TRITON_INTERPRET": "0"}).splitlines()
    assert {"_scan", "_recur", "_attend", "_draw"} <= {line.split()[0] for line in lines}
    assert max(int(line.split()[1]) for line in lines) <= HOPPER_SHARED_BYTES
