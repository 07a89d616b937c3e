"""`baton status`, against a server that says what the test wants."""

import json
import os
import pty
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import grpc
import pytest

from baton_protos.v1.inference_pb2 import ClusterStatus, StoreStatus, WorkerStatus
from baton_protos.v1.inference_pb2_grpc import ClusterServicer, add_ClusterServicer_to_server
from tests.support.clusters import BATON, baton


class Server(ClusterServicer):
    """Its worker writes 1,000 tokens between two calls. It fails the third."""

    calls = 0

    def Status(self, request, context):
        self.calls += 1
        if self.calls == 3:
            context.abort(grpc.StatusCode.UNAVAILABLE, "restarting")
        worker = WorkerStatus(id="decode-cpu-0", state="ready", total_slots=8, generated_tokens=1000 * self.calls)
        worker.MergeFrom(WorkerStatus(batch_size=5, cached_prefixes=2, cached_pages=9, decode_step_seconds=0.0123))
        figures = {"catalog": "redis", "catalog_away": True, "disk_budget_bytes": 10**9, "disk_errors": 4}
        shards = [StoreStatus(address="a:1", **figures), StoreStatus(address="b:1", error="refused")]
        return ClusterStatus(
            model="[red]model",
            workers=[worker, WorkerStatus(id="prefill-cpu-0", state="failed", detail="out of [bold]memory")],
            store=StoreStatus(shards=shards, **figures),
        )


@pytest.fixture
def address():
    server = grpc.server(ThreadPoolExecutor(1))
    add_ClusterServicer_to_server(Server(), server)
    port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    yield f"127.0.0.1:{port}"
    server.stop(None)


@contextmanager
def watching(address, *flags, stdout=subprocess.PIPE):
    command, variables = [*BATON, "status", "--watch", "--server", address, *flags], os.environ | {"TERM": "xterm"}
    with subprocess.Popen(command, stdout=stdout, stderr=subprocess.PIPE, env=variables) as process:
        try:
            yield process
        finally:
            process.send_signal(signal.SIGINT)
        assert (process.wait(60), process.stderr.read()) == (0, b"")


def test_one_look(address):
    text = baton("status", "--server", address).stdout
    for part in ("[red]model: not ready", "12.3 ms", "2 in 9 pages", "prefill-cpu-0 (failed): out of [bold]memory"):
        assert part in text
    assert "4 disk errors, catalog in redis (not answering)" in text and "b:1: not answering: refused" in text


def test_watching_outlasts_a_restart(address):
    with watching(address, "--json") as process:
        lines = [json.loads(process.stdout.readline()) for _ in range(4)]
    assert "restarting" in lines.pop(2)["error"]
    assert [line["workers"][0]["generated_tokens"] for line in lines] == [1000, 2000, 4000]


def test_a_terminal_is_redrawn_with_rates(address):
    ours, theirs = pty.openpty()
    with open(ours, "rb", buffering=0) as screen, open(theirs), watching(address, stdout=theirs):
        shown = b""
        while b"restarting" not in shown:
            shown += screen.read(4096)
    first, second = [line.split() for line in shown.splitlines() if b"12.3 ms" in line][:2]
    assert b"\x1b[2K" in shown and b"written/s" in shown  # The former erases a line.
    assert first[-3] == b"-" and 0 < int(second[-3]) <= 1000
