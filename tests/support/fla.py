"""flash-linear-attention, as the judge of HGRN2 and GLA."""

import atexit
import functools
import pickle
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.oracle import Oracle


@functools.cache
def _program():
    pytest.importorskip("triton", reason="flash-linear-attention needs Triton, which is published for Linux only")
    command = [sys.executable, "-m", "tests.support.fla_program"]
    process = subprocess.Popen(command, cwd=Path(__file__).parents[2], stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    atexit.register(process.communicate)  # It ends with its input.
    return process


def call(function, *arguments):
    """A function of `fla_program`."""
    process = _program()
    pickle.dump((function, arguments), process.stdin)
    process.stdin.flush()
    return pickle.load(process.stdout)


class FlaOracle(Oracle):
    def __init__(self, folder):
        self._logits = functools.cache(functools.partial(call, "logits", folder))

    def logits(self, prompt, answer):
        return self._logits((*prompt, *answer[:-1]))[-len(answer) :]
