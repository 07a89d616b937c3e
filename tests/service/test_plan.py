"""`baton plan`, against what workers then hold."""

import json

import pytest

from baton_workers.checkpoint.locate import DEMO_FOLDER
from benchmarks.shapes import write_config
from tests.support.clusters import baton
from tests.support.engines import Worker, hand_off, prompt_of, sampler
from tests.support.ranks import ranked_runner


def plan(*arguments):
    result = baton("plan", *arguments, "--json")
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


@pytest.mark.parametrize("degree", [1, 2])
def test_a_worker_holds_what_was_planned(store, degree):
    planned = plan("demo", "--device", f"cpu:{degree}", "--worker-memory", "120MiB", "--tokens", 100, "--link", "8Gbit")
    settings = {"memory_bytes": 120 << 20, "max_context": None, "max_requests": 256, "page_tokens": 64}
    with ranked_runner(DEMO_FOLDER, "cpu", degree, "auto", prefill_tokens=None, **settings) as runner:
        with Worker(runner, store) as worker:
            snapshot = sum(hand_off(worker, worker, prompt_of(100), sampler(2)).imported.values())
        own = getattr(runner, "_own", runner)
    assert planned["weight_bytes"] == pytest.approx(sum(weight.nbytes for weight in own.weights.values()), rel=0.001)
    assert planned["max_context"] == runner.capacity.max_context
    assert planned["requests"] == min(runner.capacity.slots, runner.capacity.pages // 2)
    assert planned["snapshot_bytes"] == snapshot and planned["hand_off_seconds"] == snapshot / 1e9


def test_fp8_makes_room_only_where_it_is_kept(tmp_path):
    folder = write_config("9B", tmp_path)
    kept, widened = (plan(folder, "--quantize", "fp8", "--device", name)["weight_bytes"] for name in ("h100", "a100"))
    assert 0.6 < kept / widened < 0.65


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--device v5e", "--tensor-parallel 2 would do"),
        ("--device h100:3", "3 does not divide the model's 32"),
        ("--device h100:0", "a count from 1 to 64"),
        ("--device rtx", "must be one of h100"),
        ("--device cpu", "needs --worker-memory"),
        ("--link 10Gb", "such as 25Gbit or 3GB/s"),
    ],
)
def test_refusals(tmp_path, arguments, message):
    result = baton("plan", write_config("9B", tmp_path), *arguments.split())
    assert result.returncode == 1 and message in result.stderr
