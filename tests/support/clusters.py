"""Whole services for tests: `baton serve` as a user starts it, or the same parts in this process, without Ray."""

import os
import signal
import subprocess
import sys
import tempfile
from contextlib import ExitStack, closing, contextmanager
from dataclasses import fields, replace
from pathlib import Path

import psutil

from baton import BatonError, Client
from baton.cluster.config import ClusterConfig
from baton.cluster.front import listen, running_front
from baton.gateway.served_model import ServedModel
from baton.router.config import RouterConfig
from baton.router.policy import Disaggregate, Role
from baton.router.router import WorkerAddress
from baton_store.access import StoreAccess
from baton_store.catalog import open_catalog
from baton_store.server import StoreServer
from baton_workers.config import EngineConfig
from baton_workers.service import WorkerServer
from tests.support.programs import eventually, free_port

BATON = [sys.executable, "-m", "baton"]
_ROUTER_SETTINGS = [field.name for field in fields(RouterConfig)]


def baton(*arguments, stdin=None, within=(), **variables):
    command = [*within, *BATON, *map(str, arguments)]
    return subprocess.run(command, input=stdin, capture_output=True, text=True, env=os.environ | variables, timeout=500)


def is_idle(client):
    status = client.status()
    gauges = [gauge for w in status.workers for gauge in (w.active_requests, w.used_slots, w.used_pages)]
    return not any(
        [*gauges, status.queued_requests, status.store.leases, status.store.blobs, status.store.reserved_bytes]
    )


class InProcess:
    """`client`, `address` and `http_port` are its first gateway's."""

    def __init__(self, stack, folder, config, store, engine):
        self._stack, self._folder, self._config, self.store = stack, folder, config, store
        # One thread each: on a busy machine, two wait for each other at every operator.
        defaults = {"max_requests": 16, "memory_bytes": 2 << 30, "device_sharers": os.cpu_count()}
        self._engine = EngineConfig(folder, **defaults | engine)
        self._access, self.workers = StoreAccess((store.address,)), {}

    def start_worker(self, id, **engine):
        """In place of any that had this id."""
        worker = WorkerServer(id, id.split("-")[0], replace(self._engine, **engine), self._access)
        self._stack.callback(worker.close)
        self.workers = self.workers | {id: worker}

    def start_gateway(self):
        def roster():
            return [WorkerAddress(id, Role(id.split("-")[0]), worker.address) for id, worker in self.workers.items()]

        enter, model = self._stack.enter_context, ServedModel.read("test", self._folder)
        http = enter(listen("127.0.0.1", 0, "--http-port"))
        address = f"127.0.0.1:{enter(running_front(self._config, model, roster, self._access, http))}"
        client = enter(Client(address))
        eventually(lambda: client.status().ready, seconds=120)
        return client, address, http.getsockname()[1]

    def runner(self, id):
        return self.workers[id]._engine.runner

    def status_of(self, id):
        return next(worker for worker in self.client.status().workers if worker.id == id)


@contextmanager
def in_process(
    folder, roles=("prefill", "decode"), mode="always", store_bytes=1 << 30, redis=None, backends=(), **settings
):
    """`settings` are the router's and the gateway's, and the rest the engines'."""
    ours = {name: settings.pop(name) for name in (*_ROUTER_SETTINGS, "gateway") if name in settings}
    ours = {name: value for name, value in ours.items() if value is not None}
    config = ClusterConfig("test", port=0, disaggregate=Disaggregate(mode), **ours)
    with ExitStack() as stack:
        store = stack.enter_context(closing(StoreServer(store_bytes, open_catalog(redis))))
        service = InProcess(stack, folder, config, store, settings)
        for index, role in enumerate(roles):
            service.start_worker(f"{role}-{index}", **{"backend": backends[index]} if backends else {})
        service.client, service.address, service.http_port = service.start_gateway()
        yield service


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
