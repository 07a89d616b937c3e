"""Whole services for tests: `baton serve` as a user starts it, or the same parts in this process, without Ray."""

import os
import signal
import subprocess
import sys
import tempfile
from contextlib import ExitStack, contextmanager
from pathlib import Path
from types import SimpleNamespace

import psutil

from baton import BatonError, Client
from baton.cluster.config import ClusterConfig
from baton.cluster.front import listen, running_front
from baton.gateway.config import GatewayConfig
from baton.gateway.served_model import ServedModel
from baton.router.policy import Disaggregate, Role
from baton.router.router import WorkerAddress
from baton_store.access import StoreAccess
from baton_store.catalog import open_catalog
from baton_store.server import StoreServer
from baton_workers.config import EngineConfig
from baton_workers.service import WorkerServer
from tests.support.programs import eventually, free_port

BATON = [sys.executable, "-m", "baton"]


def baton(*arguments, stdin=None, within=(), **variables):
    command = [*within, *BATON, *map(str, arguments)]
    return subprocess.run(command, input=stdin, capture_output=True, text=True, env=os.environ | variables, timeout=500)


def is_idle(client):
    status = client.status()
    gauges = [gauge for w in status.workers for gauge in (w.active_requests, w.used_slots, w.used_pages)]
    return not any(
        [*gauges, status.queued_requests, status.store.leases, status.store.blobs, status.store.reserved_bytes]
    )


@contextmanager
def in_process(
    folder,
    roles=("prefill", "decode"),
    mode="always",
    store_bytes=1 << 30,
    redis=None,
    max_queue=1024,
    gateway=None,
    **engine,
):
    with ExitStack() as stack:
        store = StoreServer(store_bytes, open_catalog(redis))
        stack.callback(store.close)
        access, workers = StoreAccess((store.address,)), {}
        for index, role in enumerate(roles):
            config = EngineConfig(folder, **{"max_requests": 16, "memory_bytes": 2 << 30} | engine)
            workers[f"{role}-{index}"] = worker = WorkerServer(f"{role}-{index}", role, config, access)
            stack.callback(worker.close)
        addresses = [WorkerAddress(id, Role(id.split("-")[0]), worker.address) for id, worker in workers.items()]
        config = ClusterConfig(
            "test", port=0, disaggregate=Disaggregate(mode), max_queue=max_queue, gateway=gateway or GatewayConfig()
        )
        http = stack.enter_context(listen("127.0.0.1", 0, "--http-port"))
        port = stack.enter_context(
            running_front(config, ServedModel.read("test", folder), lambda: addresses, access, http)
        )
        client = stack.enter_context(Client(address := f"127.0.0.1:{port}"))
        eventually(lambda: client.status().ready)
        yield SimpleNamespace(
            client=client, address=address, http_port=http.getsockname()[1], store=store, workers=workers
        )


class Running:
    """A `baton` command in a process of its own. `within` is a command that executes it, such as nsenter."""

    def __init__(self, *arguments, within=(), **variables):
        self._folder = tempfile.TemporaryDirectory()
        self._log = Path(self._folder.name) / "log"
        with self._log.open("w") as log:
            command = [*within, *BATON, *map(str, arguments)]
            self.process = subprocess.Popen(command, stdout=log, stderr=log, env=os.environ | variables)

    @property
    def log(self):
        return self._log.read_text()

    def wait_for(self, text):
        eventually(lambda: text in self.log or self.process.poll() is not None, seconds=400)
        assert text in self.log, self.log

    def stop(self, how=signal.SIGTERM):
        """The exit status, and the processes that it left."""
        started = psutil.Process(self.process.pid).children(recursive=True)
        self.process.send_signal(how)
        return self.process.wait(timeout=60), [process for process in started if is_alive(process)]

    def __enter__(self):
        return self

    def __exit__(self, *_):
        if self.process.poll() is None:
            self.stop()
        self._folder.cleanup()


class Served(Running):
    def __init__(self, *arguments, **variables):
        port = free_port()
        super().__init__("serve", *arguments, "--port", port, "--http-port", 0, **variables)
        self.address = f"127.0.0.1:{port}"
        self.client = Client(self.address)

    def __exit__(self, *exception):
        self.client.close()
        super().__exit__(*exception)


def is_alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def refusal(call, *arguments, **options):
    try:
        call(*arguments, **options)
    except BatonError as error:
        return error
    raise AssertionError("the request was not refused")
