"""What a step allocates, by MLX's own count of bytes."""

import gc
import subprocess
import sys
import threading

import mlx.core as mx
import numpy as np
import psutil
import pytest

from baton_store.snapshot.schema import Kind, row_bytes
from baton_workers.backends import load_runner
from baton_workers.config import EngineConfig, Speculation
from baton_workers.engine.plan import Admission, Copy, PageGrant, Place, Plan, Row
from tests.support import checkpoints
from tests.support.engines import Worker, prompt_of, sampler
from tests.support.programs import eventually

PAGE = 64


def new_runner(folder, speculate="off", **settings):
    speculation = Speculation.parse(speculate)
    return load_runner(EngineConfig(folder, "mlx", speculation=speculation, memory_bytes=3 << 30, **settings))


def held_bytes(runner):
    runner._thread.submit(mx.synchronize).result()
    gc.collect()
    return mx.get_active_memory()


def move_in(runner, slot, tokens, first_page):
    """A request that has consumed that many tokens, as if imported, and has taken one step."""
    pages = range(first_page, first_page + tokens // PAGE + 1)
    for spec in runner.schema:
        for span in spec.wire_spans(tokens):
            rows = np.zeros([size for _, size in spec.wire_axes(len(span))], np.float32)
            runner.write(spec, Place(slot, pages), span, rows)
    admission = Admission(slot, [1] * (tokens + 1), tokens, tokens, (), sampler())
    runner.submit(Plan([admission], [PageGrant(slot, *page) for page in enumerate(pages)], decodes=[Row(slot, 1)]))()


def step_bytes(runner, slots):
    """The most that a decode step allocates."""
    plan = Plan(decodes=[Row(slot, 1) for slot in slots])
    runner.submit(plan)()
    before = held_bytes(runner)
    mx.reset_peak_memory()
    runner.submit(plan)()
    held_bytes(runner)
    return mx.get_peak_memory() - before


def test_a_step_costs_the_same_whatever_else_the_worker_holds_or_could_hold(hybrid):
    small, large = new_runner(hybrid, max_requests=2, max_context=128), new_runner(hybrid, max_context=4096)
    for runner in (small, large):
        move_in(runner, 1, 20, first_page=1)
    for slot in range(2, 40):
        move_in(large, slot, 1000, first_page=20 * slot)
    # Buffers are freed as the device gets to it, so the peak varies. The other requests hold over 20 MB.
    assert step_bytes(large, [1]) < 3 * step_bytes(small, [1]) < 1 << 20


def test_a_step_updates_caches_in_place_and_pads_no_row_to_anothers_length(tmp_path):
    runner = new_runner(checkpoints.write_text_model(tmp_path, "llama", head_dim=256, num_attention_heads=2))
    move_in(runner, 1, 4000, first_page=100)
    for slot in range(2, 6):
        move_in(runner, slot, 10, first_page=slot)
    one_layers_keys = 4000 * row_bytes(runner.schema, Kind.PAGED) // 4
    assert step_bytes(runner, range(1, 6)) < one_layers_keys / 4


def test_an_ended_requests_memory_goes_when_another_gets_one_of_its_pages(hybrid):
    runner = new_runner(hybrid)
    move_in(runner, 1, 4000, first_page=1)
    move_in(runner, 2, 10, first_page=100)
    before = held_bytes(runner)
    move_in(runner, 3, 10, first_page=7)
    assert before - held_bytes(runner) > 0.9 * 4000 * row_bytes(runner.schema, Kind.PAGED)


def test_a_checkpoints_memory_goes_when_its_slot_is_vacated(hybrid):
    runner = new_runner(hybrid)
    spare = runner.capacity.slots + 1
    move_in(runner, 1, 4000, first_page=1)
    runner.submit(Plan(slot_copies=[Copy(1, spare)], decodes=[Row(1, 1)]))()
    runner.read(runner.schema[0], Place(spare, ()), range(1))
    before = held_bytes(runner)
    runner.submit(Plan(vacated=[spare]))()
    assert before - held_bytes(runner) > 0.9 * 4000 * row_bytes(runner.schema, Kind.PAGED)


def test_a_runner_that_is_dropped_leaves_no_memory_and_no_thread(hybrid):
    gc.collect()
    before, threads = mx.get_active_memory(), set(threading.enumerate())
    runner = new_runner(hybrid)
    weight_bytes = runner.model.weight_bytes("float32")
    del runner
    eventually(lambda: set(threading.enumerate()) <= threads)
    assert mx.get_active_memory() - before < weight_bytes / 10


def test_a_process_with_a_runner_needs_no_torch_and_exits_cleanly(hybrid):
    program = f"""
import pathlib, sys
from baton_workers.backends import load_runner
from baton_workers.config import EngineConfig
runner = load_runner(EngineConfig(pathlib.Path({str(hybrid)!r}), "mlx", plain_operators=True))
assert "torch" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", program], check=True, timeout=200)


@pytest.mark.slow
def test_memory_stays_flat_over_ten_thousand_steps(tmp_path):
    layers = {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]}
    runner = new_runner(checkpoints.write_qwen3_5(tmp_path, **layers), "mtp:1", max_requests=2)
    settings = sampler(250, temperature=0.1, repetition_penalty=1.1, seed=1, logprobs=1)
    steps, device, host = 0, [], []
    with Worker(runner) as worker:
        while steps < 10_000:
            answers = worker.run_all([(prompt_of(5), settings), (prompt_of(40), sampler(100))])
            steps += len(answers[0].steps)
            worker._answers.clear()
            eventually(worker.is_empty)
            device.append(held_bytes(runner))
            host.append(psutil.Process().memory_info().rss)
    quarter = len(device) // 4
    # A leak of 8 bytes a step on the device, or 1 KB on the host, would show.
    assert min(device[-quarter:]) - max(device[:quarter]) < 40_000
    assert min(host[-quarter:]) - max(host[:quarter]) < 5_000_000
