"""The real TPU compiler takes every kernel and whole steps at Qwen3.5-9B's widths. Nothing runs."""

import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec
from pathlib import Path

import pytest

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not find_spec("libtpu"), reason="libtpu is for Linux on x86-64")]

CHIPS = ("v5e", "v6e")


def compile_for_each_chip(programs):
    """In processes of their own, since a kernel that overflows VMEM can take the compiler very long to refuse."""

    def compile_for(chip):
        command = [sys.executable, "-m", "tests.tpu.compile_for_tpu", chip, programs]
        done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True, timeout=500)
        assert done.returncode == 0, f"{chip}: {done.stderr[-3000:]}"
        return [json.loads(line) for line in done.stdout.splitlines()]

    with ThreadPoolExecutor() as threads:
        return list(threads.map(compile_for, CHIPS))


@pytest.mark.parametrize(("programs", "count"), [("kernels", 11), ("narrow-kernels", 8), ("families", 14)])
def test_kernels(programs, count):
    for reports in compile_for_each_chip(programs):
        assert len(reports) == count
        assert all(report["kernels"] and not report["copied_pools"] for report in reports), reports


def test_whole_steps():
    # A delta-rule layer, an attention layer and the MTP layer. Verifying adds a replay, and two passes that draft.
    expected = {"prefill": 3, "decode": 3, "verify": 6, "copy paged": 0, "copy slot": 0, "score": 0}
    for reports in compile_for_each_chip("steps"):
        assert {report["name"]: report["kernels"] for report in reports} == expected
        assert not any(report["copied_pools"] for report in reports), reports


def test_steps_sharded_over_four_chips():
    for reports in compile_for_each_chip("sharded"):
        assert [report["name"] for report in reports] == ["prefill", "decode", "verify", "glm-5.2"]
        assert [report["kernels"] for report in reports[:3]] == [3, 3, 6]
        assert all(report["kernels"] and report["sums"] and not report["copied_pools"] for report in reports), reports
