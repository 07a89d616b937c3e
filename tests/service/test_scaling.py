"""The autoscaling policy, and how groups are placed."""

import itertools
import math
import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from baton.cluster.groups import WorkerGroup, check_devices, plan_pools
from baton.cluster.hardware import Devices
from baton.cluster.scaling import Scaler, Targets, demand
from baton.router.policy import Role
from baton_protos.v1.inference_pb2 import WorkerStatus
from baton_workers.errors import SetupError

TARGETS = Targets(ttft=2, itl=0.05, up_after=5, down_after=60)


def worker(role, **fields):
    return WorkerStatus(role=role, **{"total_slots": 10, "total_pages": 100} | fields)


def test_prefill_demand_is_the_backlog_over_the_target():
    busy = worker("prefill", unread_tokens=60_000, active_requests=6, prefill_tokens_per_second=10_000)
    assert demand([busy], 0, 0, TARGETS) == pytest.approx(3)


def test_one_huge_prompt_asks_for_no_second_worker():
    busy = worker("prefill", unread_tokens=250_000, active_requests=1, prefill_tokens_per_second=10_000)
    assert demand([busy], 0, 10_000, TARGETS) == 1


def test_a_busy_pool_with_no_backlog_is_still_needed():
    pool = [worker("prefill", prefill_tokens_per_second=10_000)] * 4
    assert demand(pool, 0, 28_000, TARGETS) == pytest.approx(3.5)


def test_a_queue_behind_long_prompts_asks_for_no_decode_worker():
    waiting_for_snapshots = worker("decode", active_requests=10, batch_size=1, unread_tokens=90_000)
    waiting_for_snapshots.prefill_tokens_per_second, waiting_for_snapshots.decode_step_seconds = 100, 0.01
    assert demand([waiting_for_snapshots], 500, 0, TARGETS) < 1


def test_a_queue_behind_full_decode_workers_asks_for_more():
    full = worker("decode", active_requests=10, batch_size=10, decode_step_seconds=0.01)
    assert demand([full], 20, 0, TARGETS) == pytest.approx(1.25 + 2)


@pytest.mark.parametrize(("active", "batch", "expected"), [(6, 6, 3), (1, 1, 1), (0, 6, 0)])
def test_slow_steps_count_only_while_there_is_a_batch_to_split(active, batch, expected):
    slow = worker("decode", active_requests=active, batch_size=batch, decode_step_seconds=0.15)
    assert demand([slow], 0, 0, TARGETS) == pytest.approx(expected)


def sizes(demands, least=1, most=8):
    """With one sample a second."""
    scaler, history = Scaler(), [least]
    for now, wanted in enumerate(demands):
        history.append(scaler.size(now, wanted, history[-1], least, most, TARGETS))
    return history


def changes(history):
    return [(now, size) for now, (before, size) in enumerate(itertools.pairwise(history)) if size != before]


def test_a_spike_changes_nothing():
    assert not changes(sizes([0] * 20 + [50] * 2 + [0] * 20))


def test_it_grows_by_doubling_and_shrinks_after_the_lull():
    assert changes(sizes([5.5] * 30 + [0.5] * 100)) == [(5, 2), (10, 4), (15, 6), (84, 1)]


@settings(derandomize=True, deadline=None, max_examples=50)
@given(st.floats(0, 12), st.integers(0, 100))
def test_noise_about_a_steady_demand_never_makes_it_flap(mean, seed):
    noise = random.Random(seed)
    history = sizes([mean * noise.uniform(0.85, 1.15) for _ in range(400)], least=2)
    assert history == sorted(history) and 2 <= history[-1] <= 8
    assert history[-1] >= min(math.ceil(0.85 * mean), 8)


def shapes(groups, devices, node_id="here"):
    return [pool.shape for pool in plan_pools(groups, devices, 256, None, node_id=node_id)]


def test_local_shares_allow_for_every_group_at_its_largest():
    groups = [WorkerGroup.parse(Role.PREFILL, "cuda:1-3"), WorkerGroup.parse(Role.DECODE, "cuda:1")]
    planned = shapes([*groups, WorkerGroup.parse(Role.DECODE, "cpu:1-5")], Devices(gpus=2))
    assert [(shape.device_sharers, shape.resources) for shape in planned] == [(2, {"GPU": 0.5})] * 2 + [(5, {})]


def test_on_an_existing_cluster_a_worker_asks_for_a_whole_device_that_may_not_be_there_yet():
    groups = [WorkerGroup(Role.PREFILL, "cuda", 4), WorkerGroup(Role.DECODE, "tpu", resources={"pod": 1})]
    assert [shape.resources for shape in shapes(groups, Devices(), None)] == [{"GPU": 1}, {"pod": 1, "TPU": 1}]


def test_locally_the_chips_must_be_there_for_the_largest_size():
    with pytest.raises(SetupError, match="5 workers or ranks need a TPU chip each"):
        check_devices([WorkerGroup.parse(Role.DECODE, "tpu:1-5")], Devices(tpus=4))


def test_a_cuda_worker_has_a_process_for_each_device_and_a_tpu_worker_one_for_all():
    groups = [WorkerGroup(Role.DECODE, backend, 2, tensor_parallel=4) for backend in ("cuda", "tpu")]
    cuda, tpu = (pool.shape for pool in plan_pools(groups, Devices(gpus=8, tpus=8), 256, None, node_id="node"))
    assert (cuda.processes, cuda.resources, tpu.processes, tpu.resources) == (4, {"GPU": 1}, 1, {"TPU": 4})
    with pytest.raises(SetupError, match="8 workers or ranks need a TPU chip each, and this machine has 4"):
        check_devices(groups[1:], Devices(tpus=4))
