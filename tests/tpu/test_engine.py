"""Whole workers: against transformers, and handing off to and from `cpu`."""

import itertools
import os
import subprocess
import sys

import jax
import numpy as np
import pytest

from baton_workers.backends import load_runner
from baton_workers.backends.self_check import TOLERANCES, check_kernels
from baton_workers.backends.tpu import devices
from baton_workers.checkpoint.locate import DEMO_FOLDER
from baton_workers.config import EngineConfig, Speculation
from baton_workers.engine.draft_policy import DraftPolicy
from baton_workers.engine.plan import Place
from baton_workers.errors import SetupError
from tests.engine.test_hand_off import OPTIONS
from tests.support import checkpoints
from tests.support.engines import Worker, hand_off, prompt_of, runner_for, sampler
from tests.support.oracle import oracle_for
from tests.support.speculation import LOOPING, accepted_counts, check, hot

ONE_SHAPE = {"max_requests": 1, "prefill_tokens": 64}  # Of each phase, so that little is compiled.


@pytest.fixture
def compilations():
    events = []

    def note(event, seconds, **details):
        if event.endswith("backend_compile_duration"):
            events.append(details)

    jax.monitoring.register_event_duration_secs_listener(note)
    jax.jit(lambda x: x + 1)(0)
    assert events, "JAX no longer reports compilations under that name"
    yield events
    jax.monitoring.unregister_event_duration_listener(note)


@pytest.fixture
def worker(hybrid, store, compilations):
    """Every test that uses it also shows that nothing compiles once it is ready."""
    runner = runner_for(hybrid, "jax", "mtp:2", page_tokens=24, prefill_tokens=128)
    compilations.clear()
    with Worker(runner, store) as worker:
        yield worker
    assert not compilations


@pytest.fixture
def cpu(hybrid, store):
    with Worker(runner_for(hybrid, "cpu", "mtp:2"), store) as worker:
        yield worker


def test_more_requests_than_a_launch_or_the_slots_hold(hybrid, worker):
    lengths = [1, 2, 3, 63, 64, 65, 127, 128, 129, 600, 5, 6, 7, 8]
    requests = [(prompt_of(n), hot(40, n, logprobs=2) if n % 2 else sampler(30)) for n in lengths]
    answers = worker.run_all(requests)
    check(hybrid, answers)
    assert accepted_counts(answers) == {0, 1, 2}
    for answer in (answer for answer in answers if answer.job.sampler.HasField("logprobs")):
        expected = oracle_for(hybrid).logits(answer.prompt, answer.tokens).log_softmax(1)
        own, top = expected[range(40), answer.tokens], expected.topk(2).values
        np.testing.assert_allclose([entry.logprob for entry in answer.logprobs], own, atol=3e-4, rtol=0)
        np.testing.assert_allclose([entry.top_logprobs for entry in answer.logprobs], top, atol=3e-4, rtol=0)


@pytest.mark.parametrize("option", OPTIONS)
def test_every_option_works_across_a_hand_off_either_way(hybrid, worker, cpu, option):
    prompt, settings = prompt_of(70), sampler(20, seed=-(2**40), **OPTIONS[option])
    alone = cpu.run(prompt, settings)
    oracle_for(hybrid).check(prompt, alone.tokens, settings)
    for pair in ((cpu, worker), (worker, cpu)):
        moved = hand_off(*pair, prompt, settings)
        assert (moved.whole, moved.end) == (alone.tokens, alone.end)
        assert {"mtp.kv", "mtp.hidden"} < moved.imported.keys()
        assert moved.steps == alone.steps[1:]  # The same drafts, too.


def test_transfers_run_beside_steps(hybrid, worker, cpu):
    exported = [cpu.prefill(prompt_of(length), hot()) for length in (1, 64, 700)]
    streams = [worker.start(prompt_of(5, seed), hot(200, seed)) for seed in range(4)]
    worker.wait(streams[-1], tokens=2)
    arriving = [worker.resume(earlier) for earlier in exported]
    left = cpu.wait(cpu.resume(worker.export(worker.wait(worker.start(prompt_of(300), hot(100)), tokens=3))))
    assert all(worker.wait(answer).imported for answer in arriving) and left.imported
    check(hybrid, [left, *arriving, *map(worker.wait, streams)])


def test_a_snapshot_with_no_drafts_gets_them(hybrid, worker, store):
    with Worker(runner_for(hybrid, "cpu", "mtp:0"), store) as prefill:
        answer = hand_off(prefill, worker, prompt_of(30), hot())
    check(hybrid, [answer])
    assert answer.steps[0][0] == 2


def test_pools_stay_where_they_are(worker):
    def addresses():
        return [pool.unsafe_buffer_pointer() for pool in jax.tree.leaves(worker.engine.runner.storage.memory.pools)]

    before = addresses()
    answer = worker.wait(worker.resume(worker.prefill(prompt_of(70), hot(9))))
    assert answer.imported and addresses() == before


def interpreted_hand_offs(folder, store, speculate, **settings):
    with (
        Worker(runner_for(folder, "cpu", speculate), store) as cpu,
        Worker(runner_for(folder, "tpu-sim", speculate, page_tokens=32, **ONE_SHAPE, **settings), store) as simulated,
    ):
        assert simulated.engine.runner.has_kernels
        return [hand_off(*pair, prompt_of(70), hot(7, 3)) for pair in ((cpu, simulated), (simulated, cpu))]


@pytest.mark.slow
def test_the_interpreted_kernels_hand_off_either_way(hybrid, store):
    answers = interpreted_hand_offs(hybrid, store, "mtp:1")
    check(hybrid, answers)
    assert accepted_counts(answers[:1]) == {0, 1}


@pytest.mark.skipif(devices._tpu_chips() > 0, reason="this machine has a TPU")
def test_no_tpu_is_an_error(hybrid):
    with pytest.raises(SetupError, match=r"has no TPU|libtpu is not installed"):
        load_runner(EngineConfig(hybrid, "tpu"))


@pytest.mark.slow
@pytest.mark.skipif(devices._tpu_chips() > 0, reason="this machine has a TPU")
@pytest.mark.parametrize("find", ["default_mesh", "host_mesh"])
def test_with_no_tpu_libtpu_is_never_loaded(find):
    script = f"""
import psutil
from baton_workers.backends.tpu.devices import *
{find}(EngineConfig(".", "jax"))
assert not any("libtpu.so" in mapping.path for mapping in psutil.Process().memory_maps())
"""
    environment = {name: value for name, value in os.environ.items() if name != "JAX_PLATFORMS"}
    subprocess.run([sys.executable, "-c", script], env=environment, check=True, timeout=100)


@pytest.mark.slow
def test_the_demo_model_on_interpreted_kernels_with_saved_states(store):
    check(DEMO_FOLDER, interpreted_hand_offs(DEMO_FOLDER, store, "mtp:2", saves_states=True))


@pytest.mark.slow
def test_the_kernels_pass_their_start_up_check_in_bfloat16(hybrid):
    verdict = check_kernels(EngineConfig(hybrid, "tpu-sim", "bfloat16"))
    assert verdict.kernels == "checked"
    assert max(error for _, error in verdict.errors) < TOLERANCES["bfloat16"] / 5


@pytest.mark.slow
def test_the_draft_length_may_change_at_every_step(hybrid, monkeypatch):
    lengths = itertools.cycle([3, 3, 0, 1, 1, 2, 3, 0, 0, 2, 2])
    monkeypatch.setattr(DraftPolicy, "choose", lambda policy, rows: next(lengths))
    with Worker(runner_for(hybrid, "jax", "auto", max_requests=4, saves_states=True)) as worker:
        answers = worker.run_all([(prompt_of(1 + 5 * seed), hot(20 + seed, seed)) for seed in range(20)])
    check(hybrid, answers)
    assert accepted_counts(answers) == {0, 1, 2, 3}


@pytest.mark.slow
def test_ngram_drafts_for_a_model_with_no_head(tmp_path):
    folder = checkpoints.write_text_model(tmp_path, "llama", attention_bias=True, mlp_bias=True)
    with Worker(runner_for(folder, "jax", "ngram:4", max_context=70, **ONE_SHAPE)) as worker:
        answer = worker.run(prompt_of(10), sampler(60, **LOOPING))
    check(folder, [answer])
    assert max(accepted_counts([answer])) > 0


@pytest.mark.slow
def test_bfloat16_state_agrees_with_the_reference_and_moves_bit_for_bit():
    config = {"dtype": "bfloat16", "speculation": Speculation.parse("mtp:0"), "max_context": 256, **ONE_SHAPE}
    ours, theirs = (load_runner(EngineConfig(DEMO_FOLDER, backend, **config)) for backend in ("jax", "cpu"))
    for runner in (ours, theirs):
        with Worker(runner) as worker:
            assert worker.run(prompt_of(100), sampler(4, logit_bias={5: 100})).tokens == [5] * 4
    for spec in ours.schema:
        for span in spec.wire_spans(103):
            actual, expected = (runner.read(spec, Place(1, [1, 2]), span) for runner in (ours, theirs))
            assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
            error = np.linalg.norm(actual.astype(np.float32) - expected.astype(np.float32))
            assert error < 0.03 * np.linalg.norm(expected.astype(np.float32)), spec.name
            ours.write(spec, Place(1, [4, 3]), span, expected)
            assert ours.read(spec, Place(1, [4, 3]), span).tobytes() == expected.tobytes()
