"""`baton serve --tensor-parallel`, with each rank a Ray actor."""

import os
import signal
from contextlib import ExitStack

import psutil
import pytest
import torch
import yaml
from tokenizers import Tokenizer

from baton import Sampling
from baton_workers.checkpoint.locate import DEMO_FOLDER
from tests.support.clusters import Running, Served, baton, is_alive
from tests.support.engines import prompt_of
from tests.support.namespaces import connect, namespace, require_namespaces
from tests.support.oracle import Oracle
from tests.support.programs import eventually
from tests.support.ray_clusters import HandStartedRay

pytestmark = pytest.mark.slow

SMALL = {"model": "demo", "dtype": "float32", "max_requests": 4, "worker_memory": "1GiB", "max_context": 1024}


def write_config(folder, *groups, **settings):
    (path := folder / "baton.yaml").write_text(yaml.safe_dump(SMALL | {"groups": list(groups)} | settings))
    return path


def followers(root):
    """By the titles that Ray gives its processes."""
    processes = filter(is_alive, psutil.Process(root).children(recursive=True))
    return [process for process in processes if process.cmdline()[:1] == ["ray::WorkerRank"]]


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGSTOP, signal.SIGTERM])
def test_a_lost_rank_fails_its_worker_and_the_stream_goes_on_at_another_degree(tmp_path, how):
    ranked = {"name": "ranked", "role": "colocated", "backend": "cpu"}
    single = {"name": "single", "role": "colocated", "backend": "cpu", "tensor_parallel": 1}
    config = write_config(tmp_path, ranked, single, tensor_parallel=2, snapshot_every=16, no_dashboard=True)
    prompt, sampling = prompt_of(70), Sampling(max_tokens=400, temperature=0, ignore_eos=True)
    with Served("--config", config) as server:
        server.wait_for("Ready")

        def workers():
            return {worker.id: worker for worker in server.client.status().workers}

        [rank], before = followers(server.process.pid), workers()["ranked-0"]
        assert before.device == "2 × CPU"
        streams = []
        while not workers()["ranked-0"].active_requests:
            streams.append((stream := server.client.stream(prompt, sampling), [next(stream)]))
        os.kill(rank.pid, how)
        stream, parts = streams[-1]
        parts += stream
        assert list(parts[-1].route.decode_workers) == ["ranked-0", "single-0"]
        Oracle(DEMO_FOLDER).check(prompt, [token for part in parts for token in part.token_ids])

        eventually(lambda: (now := workers().get("ranked-0")) and now.state == "ready" and now.pid != before.pid, 300)
        assert not is_alive(rank) and len(followers(server.process.pid)) == 1
        assert server.stop() == (0, [])


def test_a_worker_spans_two_machines(tmp_path):
    require_namespaces()
    text, tokenizer = "def parse_arguments(", Tokenizer.from_file(str(DEMO_FOLDER / "tokenizer.json"))
    with ExitStack() as stack:
        first = stack.enter_context(namespace("unshare", "-rn"))
        second = stack.enter_context(namespace(*first, "unshare", "-n"))
        connect(first, second, "192.0.2.1", "192.0.2.2")
        ray = stack.enter_context(HandStartedRay("192.0.2.1", first))
        ray.start_head()
        for number, machine in enumerate((first, second), 1):
            where = {"within": machine, "BATON_RUN_DIR": str(tmp_path / f"run-{number}")}
            ray.add_node({"room": 1}, {"kind": "rank"}, f"--node-ip-address=192.0.2.{number}", **where)
        spanning = {"role": "prefill", "backend": "cpu", "tensor_parallel": 2, "resources": {"room": 1}}
        single = {"role": "decode", "backend": "cpu", "labels": {"kind": "rank"}}
        config = write_config(tmp_path, spanning, single, ray_address=ray.address, disaggregate="always")
        gateway = stack.enter_context(Running("serve", "--config", config, within=first, **ray.variables))
        gateway.wait_for("Ready")

        def machines_with_a_rank():
            return sorted(note.parent.name for note in tmp_path.glob("run-*/prefill-*.ready"))

        eventually(lambda: machines_with_a_rank() == ["run-1", "run-2"])
        answer = baton("generate", text, "--temperature", 0, "--max-tokens", 30, within=first)
        assert "prefill-cpu-0 → state store → decode-cpu-0" in answer.stderr
        assert baton("down", "--ray-address", ray.address, within=first, **ray.variables).returncode == 0
        eventually(lambda: "0.0/2.0 room\n" in ray.status())
    prompt = torch.tensor([tokenizer.encode(text).ids])
    expected = Oracle(DEMO_FOLDER).model.generate(prompt, do_sample=False, max_new_tokens=30)[0, prompt.shape[1] :]
    assert answer.stdout.strip() == tokenizer.decode(expected.tolist()).strip()
