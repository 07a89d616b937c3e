"""A second machine joins a cluster. Each machine is a network namespace, and the two can reach only each other."""

import json
import os
import re
import shutil
import signal
from contextlib import ExitStack, contextmanager
from pathlib import Path
from types import SimpleNamespace

import pytest

from baton_workers.checkpoint.locate import DEMO_FOLDER
from tests.support import checkpoints
from tests.support.clusters import Running, baton
from tests.support.namespaces import connect, namespace, require_namespaces
from tests.support.programs import eventually, free_port

HEAD = "192.0.2.1:6379"
HANDING_OFF = "--prefill", "cpu", "--disaggregate", "always"
QUESTION = "generate", "def parse_arguments(", "--temperature", 0.8, "--seed", 1, "--max-tokens", 30


@pytest.fixture(scope="module")
def machines():
    require_namespaces()
    with ExitStack() as stack:
        first = stack.enter_context(namespace("unshare", "-rn"))
        second = stack.enter_context(namespace(*first, "unshare", "-n"))
        connect(first, second, "192.0.2.1", "192.0.2.2")
        yield first, second


@contextmanager
def cluster(machines, *flags):
    head, other = machines
    with Running("serve", "demo", "--cluster-address", HEAD, "--no-dashboard", *flags, within=head) as server:
        server.wait_for("Ready")
        token = re.search(rf"baton join {HEAD} \(its token is in (.+)\)", server.log)[1]
        yield SimpleNamespace(
            server=server,
            join=lambda *more, **variables: Running(
                "join", HEAD, "--token-file", token, *more, within=other, **variables
            ),
            ask=lambda: baton(*QUESTION, within=head),
            workers=lambda: {
                worker["id"]: worker["pid"]
                for worker in json.loads(baton("status", "--json", within=head).stdout)["workers"]
            },
        )


@pytest.fixture
def other_weights(tmp_path):
    folder = shutil.copytree(DEMO_FOLDER, tmp_path / "model")
    checkpoints.edit_tensors(
        folder / "model.safetensors", lambda tensors: tensors["model.language_model.norm.weight"].add_(0.01)
    )
    return folder


def refusal(joining):
    with joining:
        assert joining.process.wait(timeout=200) == 1 and "Traceback" not in joining.log, joining.log
        return joining.log.splitlines()[-1]


@pytest.mark.slow
def test_a_machine_joins_decodes_and_leaves(machines):
    with cluster(machines, *HANDING_OFF) as head:
        assert "no decode worker is ready" in head.ask().stderr
        with head.join("--decode", "cpu") as member:
            member.wait_for("Ready: decode-cpu-0")
            answer = eventually(lambda: (result := head.ask()).returncode == 0 and result)
            assert "prefill-cpu-0 → state store → decode-cpu-0" in answer.stderr

            os.kill(killed := head.workers()["decode-cpu-0"], signal.SIGKILL)
            eventually(lambda: head.workers().get("decode-cpu-0") not in (None, 0, killed), seconds=300)
            assert eventually(lambda: head.ask().stdout) == answer.stdout
            assert member.stop() == (0, []) and "Draining" in member.log
        eventually(lambda: list(head.workers()) == ["prefill-cpu-0"], seconds=60)

        with head.join("--colocated", "cpu") as member:
            member.wait_for("Ready: colocated-cpu-0")
            assert eventually(lambda: head.ask().stdout) == answer.stdout
            assert head.server.stop() == (0, [])
            assert member.process.wait(timeout=120) == 1 and "the cluster has ended" in member.log


@pytest.mark.slow
def test_mismatches_are_refused(machines, other_weights, tmp_path):
    def pretending(code):
        (tmp_path / "sitecustomize.py").write_text(code)
        return {"PYTHONPATH": str(tmp_path), "PYTHONDONTWRITEBYTECODE": "1"}

    (tmp_path / "token").write_text("0" * 64)
    with cluster(machines) as head:
        assert "--allow-mixed-weights" in refusal(head.join("--model", other_weights))
        assert "this machine has 9.9" in refusal(head.join(**pretending("import baton; baton.__version__ = '9.9'")))
        older_ray = "import sys\nif 'start' in sys.orig_argv: import ray; ray.__version__ = '2.0.0'"
        assert "Ray: 2.0.0" in refusal(head.join(**pretending(older_ray)))
        assert "token" in refusal(head.join("--token-file", tmp_path / "token"))
        assert list(head.workers()) == ["colocated-cpu-0"]


@pytest.mark.slow
def test_the_operator_may_allow_other_weights_of_the_same_shape(machines, other_weights, hybrid):
    with cluster(machines, *HANDING_OFF, "--allow-mixed-weights") as head:
        assert "other dimensions" in refusal(head.join("--model", hybrid))
        with head.join("--model", other_weights):
            eventually(lambda: "state store → decode-cpu-1" in head.ask().stderr, seconds=200)


@pytest.mark.slow
def test_ray_does_not_go_beyond_loopback_without_a_token(machines):
    result = baton("serve", "demo", "--cluster-address", HEAD, within=machines[0], RAY_AUTH_MODE="disabled")
    assert result.returncode == 1 and "turn on its token authentication" in result.stderr


def test_what_joining_needs(tmp_path):
    address = f"127.0.0.1:{free_port()}"
    (token := tmp_path / "token").write_bytes(b"\xef\xbb\xbfsaved-on-windows\r\n")
    assert "must hold Ray's token" in baton("join", address, "--token-file", Path(__file__)).stderr
    assert "--token-file" in baton("join", address).stderr
    assert f"cannot reach {address}" in baton("join", address, "--token-file", token).stderr
