"""`baton serve --ray-address`. The tests follow one deployment from its creation to `baton down`, in order."""

import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace

import psutil
import pytest
import yaml

from baton import Sampling
from tests.support.clusters import Served, baton, is_alive
from tests.support.programs import eventually
from tests.support.ray_clusters import HandStartedRay

pytestmark = pytest.mark.slow

KEY = "the-cluster-key-of-this-test"
PREFILL = {"role": "prefill", "backend": "cpu", "resources": {"reader": 1}}
DECODE = {"role": "decode", "backend": "cpu", "labels": {"kind": "writer"}}
SCALING = {"min_replicas": 1, "max_replicas": 2}
SAMPLING = Sampling(max_tokens=20, temperature=0, ignore_eos=True)


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    folder = tmp_path_factory.mktemp("site")
    with HandStartedRay() as ray, ExitStack() as gateways:
        ray.start_head()

        def gateway(groups, revision=0, **settings):
            settings = {"max_requests": 8, "worker_memory": "1GiB", **settings}
            path = folder / f"{len(list(folder.iterdir()))}.yaml"
            path.write_text(yaml.safe_dump({"model": "demo", "ray_address": ray.address, "groups": groups, **settings}))
            variables = ray.variables | {"BATON_CLUSTER_KEY": KEY, "BATON_REVISION": str(revision)}
            return gateways.enter_context(Served("--config", path, **variables))

        yield SimpleNamespace(ray=ray, gateway=gateway, run_dir=folder / "run")


def pids(gateway):
    return {worker.id: worker.pid for worker in gateway.client.status().workers if worker.state == "ready"}


@contextmanager
def load(gateway, prompts, sampling=SAMPLING):
    """Each prompt, asked again and again. Gives the answers so far; a failed request fails the test."""
    answers, done = [], threading.Event()

    def ask(prompt):
        while not done.is_set():
            answers.append(gateway.client.generate(prompt() if callable(prompt) else prompt, sampling, timeout=300))

    with ThreadPoolExecutor(len(prompts)) as pool:
        askers = [pool.submit(ask, prompt) for prompt in prompts]
        try:
            yield answers
        finally:
            done.set()
    for asker in askers:
        asker.result()


def test_workers_wait_as_demand_until_ray_has_a_node(site):
    site.first, site.second = site.gateway([PREFILL, DECODE]), site.gateway([PREFILL, DECODE])
    site.first.wait_for("Workers:")
    eventually(lambda: "'reader': 1.0" in site.ray.status().partition("Pending Demands")[2], seconds=200)
    site.ray.add_node({"reader": 2}, {"kind": "writer"}, BATON_RUN_DIR=str(site.run_dir))
    site.first.wait_for("Ready"), site.second.wait_for("Ready")
    site.pids = pids(site.first)
    assert site.pids == pids(site.second) and site.pids.keys() == {"prefill-cpu-0", "decode-cpu-0"}
    eventually(lambda: {path.stem for path in site.run_dir.glob("*.ready")} == site.pids.keys())


def test_losing_the_gateway_that_came_first_takes_nothing_down(site):
    _, left = site.first.stop(signal.SIGKILL)
    eventually(lambda: not any(map(is_alive, left)))
    assert site.second.client.generate("import", SAMPLING).usage.completion_tokens == 20
    assert pids(site.second) == site.pids


def test_ray_stores_no_secret(site):
    stored = site.ray.stored_bytes()
    assert b"prefill-cpu-0" in stored and KEY.encode() not in stored


def test_the_head_is_killed_and_restarted_under_load(site):
    expected = site.second.client.generate("def main(", SAMPLING).token_ids
    stream = site.second.client.stream([1], Sampling(max_tokens=300, ignore_eos=True))
    next(stream), next(stream)
    with load(site.second, ["def main("]) as answers:
        site.ray.kill_head()
        *_, last = stream
        answered = len(answers)
        eventually(lambda: len(answers) > answered + 1, seconds=200)
        site.ray.start_head()
        # The built-in store was on the head too, and only the controller can have started it again.
        eventually(lambda: site.second.client.status().store.budget_bytes, seconds=300)
    assert last.usage.completion_tokens == 300 and pids(site.second) == site.pids
    assert all(answer.token_ids == expected for answer in answers)
    assert site.second.client.generate("def main(", SAMPLING).token_ids == expected

    os.kill(site.pids["prefill-cpu-0"], signal.SIGKILL)
    eventually(lambda: pids(site.second).get("prefill-cpu-0") not in (None, site.pids["prefill-cpu-0"]), seconds=200)
    assert pids(site.second)["decode-cpu-0"] == site.pids["decode-cpu-0"]
    site.pids = pids(site.second)


def test_only_a_higher_revision_changes_the_groups(site):
    groups = [PREFILL | SCALING, DECODE | SCALING]
    # Any prompt that waits is too slow, and no decode step is: the test must not depend on this machine's speed.
    targets = {"target_ttft": 0.01, "target_itl": 60, "scale_up_after": 1, "scale_down_after": 5}
    refused = site.gateway(groups, **targets)
    assert refused.process.wait(timeout=200) == 1 and "in groups, targets: give --revision 1" in refused.log
    site.third = site.gateway(groups, revision=1, disaggregate="always", **targets)
    site.third.wait_for("Ready")
    assert pids(site.third) == site.pids


def test_a_burst_of_long_prompts_grows_the_prefill_pool_alone(site):
    def prompt():
        return [token % 200 + 1 for token in os.urandom(900)]

    with load(site.third, [prompt] * 5, Sampling(max_tokens=3, ignore_eos=True)) as answers:
        eventually(lambda: any(answer.route.prefill_worker == "prefill-cpu-1" for answer in answers), seconds=300)
    assert {worker.id for worker in site.second.client.status().workers} == {*site.pids, "prefill-cpu-1"}
    grown = [psutil.Process(pid) for pid in pids(site.third).values()]

    with load(site.third, ["a"]):
        eventually(lambda: len(site.third.client.status().workers) == 2, seconds=300)
    assert sorted(worker.role for worker in site.third.client.status().workers) == ["decode", "prefill"]
    eventually(lambda: sum(map(is_alive, grown)) == 2)


def test_a_pods_hook_drains_its_workers(site):
    hook = "drain", "--local", "--run-dir", site.run_dir
    assert "another --cluster-key" in baton(*hook, "--cluster-key", "wrong").stderr
    assert baton(*hook, BATON_CLUSTER_KEY=KEY).returncode == 0
    assert {worker.state for worker in site.third.client.status().workers} == {"drained"}
    eventually(lambda: not list(site.run_dir.glob("*.ready")))


def test_other_engine_settings_replace_the_workers_and_end_the_old_gateways(site):
    old = [psutil.Process(worker.pid) for worker in site.third.client.status().workers]
    site.fourth = site.gateway([DECODE], revision=2, max_context=500)
    site.fourth.wait_for("Ready: demo, 500 tokens")
    for gateway in (site.second, site.third):
        assert gateway.process.wait(timeout=60) == 1 and "replaced by a later revision" in gateway.log
    assert not any(map(is_alive, old)) and site.fourth.client.generate("import", SAMPLING).token_ids


def test_down(site):
    worker = psutil.Process(pids(site.fourth)["decode-cpu-0"])
    result = baton("down", "--ray-address", site.ray.address, **site.ray.variables)
    assert "Ended controller, decode-cpu-0, state-store" in result.stderr
    assert site.fourth.process.wait(timeout=60) == 1 and "taken down" in site.fourth.log
    eventually(lambda: not is_alive(worker))
