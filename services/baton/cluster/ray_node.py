"""This machine's Ray processes: they contact nothing but their own cluster, and none outlives us.

Enter a node's context before anything imports Ray, which reads some of its settings on import.
"""

import logging
import os
import re
import secrets
import shutil
import site
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import psutil

from baton.cluster.config import Address, ClusterConfig
from baton.cluster.groups import PRIVATE_LABEL
from baton.cluster.hardware import Devices
from baton.cluster.security import find_ray_token, is_loopback, ray_auth_is_off, require_ray_token
from baton_workers.errors import SetupError

_NAMESPACE = "baton"
_OBJECT_STORE_BYTES = 80 << 20  # Ray's minimum. Tensors never go through it.
_CONNECT_SECONDS = 10
_HEAD_SECONDS = 300  # That a gateway waits for a head that is not up yet, as when a chart installs both at once.
_EXIT_SECONDS = 10
_SHUTDOWN_SECONDS = 45
_SECRET_FLAGS = ("--api-key", "--admin-key", "--cluster-key", "--redis")

# Despite its name, 0 is what makes Ray use 127.0.0.1 on Linux too, rather than look for the machine's outward address.
_MULTI_NODE = "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"
_ENVIRONMENT = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_COLOR_PREFIX": "0",  # It would colour actors' log lines even in a file.
    # Ray would otherwise start its processes through `uv run` if that started us, and fetch packages for them.
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
    # Or a call that comes after the shutdown would start a new Ray, with none of these settings.
    "RAY_ENABLE_AUTO_CONNECT": "0",
}
# Runs a command in a process group that ends when standard input closes, as it does even if we are killed.
_TETHER = 'exec 3<&0; (read _ <&3; kill -KILL 0) & exec "$@"'


@dataclass(frozen=True)
class RayNode:
    id: str
    host: str  # Where its actors listen.
    devices: Devices  # For a gateway's node, the whole cluster's.
    is_loopback: bool  # As are all the other nodes.
    token: str | None = field(repr=False)
    dashboard_url: str | None
    token_path: Path | None = None  # If we made the token up. The dashboard, and machines that join, need it.
    is_alive: Callable[[], bool] = lambda: True


@contextmanager
def head_node(config: ClusterConfig) -> Iterator[RayNode]:
    """On loopback, unless given an address at which other machines may join."""
    address, given = config.cluster_address, find_ray_token(config.token_file)
    token = given or (None if ray_auth_is_off() else secrets.token_hex(32))
    if address:
        require_ray_token(token, address.host, config.allow_unauthenticated)
    settings = {_MULTI_NODE: "0"} | ({"RAY_GCS_SERVER_PORT": str(address.port)} if address else {})
    with _private_ray(settings, token) as home:
        import ray

        with _at_home(home):
            context = ray.init(
                address="local",
                namespace=_NAMESPACE,
                num_cpus=1,  # Actors ask for none. Ray starts an idle process for each.
                object_store_memory=_OBJECT_STORE_BYTES,
                include_dashboard=None if config.dashboard else False,  # With True, its failure would end Ray too.
                logging_level=logging.ERROR,
                _node_ip_address=address.host if address else None,
                log_to_driver=logging.getLogger("baton").isEnabledFor(logging.INFO),
                _metrics_export_port=config.ray_metrics_port,
            )
        made_up = home / "token" if token and not given else None
        yield replace(_own_node(context.dashboard_url, token), token_path=made_up)


@contextmanager
def gateway_node(config: ClusterConfig) -> Iterator[RayNode]:
    assert config.ray_address
    head, token = config.ray_address, find_ray_token(config.token_file, look_at_home=True)
    # A head on loopback is either up or mistyped.
    host = _route_to(head, 0 if is_loopback(head.host) else _HEAD_SECONDS)
    with idle_node(head, host, token, config.allow_unauthenticated, config.ray_metrics_port) as node:
        import ray

        total = ray.cluster_resources()
        yield replace(node, devices=Devices(int(total.get("GPU", 0)), int(total.get("TPU", 0))))


@contextmanager
def idle_node(
    head: Address, host: str | None, token: str | None, allow_unauthenticated: bool, metrics_port: int | None = None
) -> Iterator[RayNode]:
    """Only a Ray node's own processes can call actors. This one runs none, and does not end with the head."""
    flags = {"num-cpus": 0, "num-gpus": 0, "resources": '{"TPU": 0}', "metrics-export-port": metrics_port}
    with _member_node(head, host or _route_to(head, 0), token, allow_unauthenticated, flags, logs=False) as node:
        from ray._private.worker import global_worker

        # This thread prints Ray's notices about other nodes, and takes a whole core for as long as the head is away.
        global_worker.threads_stopped.set()
        global_worker.gcs_error_subscriber.close()  # type: ignore[attr-defined]
        yield node


@contextmanager
def joined_node(head: Address, token_file: Path | None, allow_unauthenticated: bool) -> Iterator[RayNode]:
    if not (token := find_ray_token(token_file)) and not allow_unauthenticated:
        raise SetupError("joining needs the cluster's token: copy the file that `serve` named, and give --token-file")
    with _member_node(head, _route_to(head, 0), token, allow_unauthenticated, {"num-cpus": 1}, logs=True) as node:
        yield node


def _route_to(head: Address, patience: float) -> str:
    """This machine's address, as the head sees it."""
    deadline = time.monotonic() + patience
    while True:
        try:
            with socket.create_connection(head, _CONNECT_SECONDS) as connection:
                return connection.getsockname()[0]
        except (OSError, UnicodeError) as error:
            if time.monotonic() >= deadline:
                raise SetupError(
                    f"cannot reach {head}: {error}; is it the address of Ray's head, or a server's --cluster-address?"
                ) from None
        time.sleep(1)


@contextmanager
def _member_node(
    head: Address, host: str, token: str | None, allow_unauthenticated: bool, flags: Mapping[str, object], logs: bool
) -> Iterator[RayNode]:
    require_ray_token(token, host, allow_unauthenticated)
    os.environ.setdefault("RAY_gcs_rpc_server_reconnect_timeout_s", "600")  # A new head pod can take minutes.
    with _private_ray({_MULTI_NODE: "0" if is_loopback(host) else "1"}, token) as home:
        import ray

        flags = {
            **{"address": head, "node-ip-address": host, "object-store-memory": _OBJECT_STORE_BYTES},
            # By its folder, `ray.init` tells this node from others on the machine. It would prefer the head.
            **{"temp-dir": home, "labels": f"{PRIVATE_LABEL}=true"},
            **{"min-worker-port": 0, "max-worker-port": 0, "dashboard-agent-listen-port": 0, **flags},
        }
        command = ["sh", "-c", _TETHER, "sh", sys.executable, "-m", "baton.cluster.ray_command", "start", "--block"]
        command += [f"--{name}={value}" for name, value in flags.items() if value is not None]
        with _at_home(home), (log := home / "ray.log").open("w") as output:
            # In a session of its own, so that Ctrl-C reaches us first and the workers leave in good order.
            process = subprocess.Popen(
                command,
                stdin=subprocess.PIPE,
                stdout=output,
                stderr=output,
                env=os.environ | {"PYTHONUNBUFFERED": "1"},
                start_new_session=True,
            )
            while "Ray runtime started" not in log.read_text():
                if process.poll() is not None:
                    raise SetupError(f"the cluster at {head} refused this machine: {_last_error(log.read_text())}")
                time.sleep(0.1)
            options: dict[str, Any] = {"_node_ip_address": host, "_temp_dir": str(home), "log_to_driver": logs}
            context = ray.init(str(head), namespace=_NAMESPACE, logging_level=logging.ERROR, **options)
        node = replace(_own_node(context.dashboard_url, token), is_alive=lambda: process.poll() is None)
        for other in ray.nodes():  # A head that we reach on loopback may have an outward address too.
            require_ray_token(token, other["NodeManagerAddress"], allow_unauthenticated)
        yield node


def _last_error(log: str) -> str:
    """Ray's refusals, such as that of another Python or Ray version, end a traceback."""
    plain = re.sub(r"\x1b\[[0-9;]*m", "", log)
    return re.split(r"^[\w.]*(?:Error|Exception): ", plain, flags=re.MULTILINE)[-1][-500:]


def _own_node(dashboard: str | None, token: str | None) -> RayNode:
    import ray

    id, nodes = ray.get_runtime_context().get_node_id(), ray.nodes()
    own = next(node for node in nodes if node["NodeID"] == id)
    devices = Devices(int(own["Resources"].get("GPU", 0)), int(own["Resources"].get("TPU", 0)))
    confined = all(is_loopback(node["NodeManagerAddress"]) for node in nodes)
    return RayNode(id, own["NodeManagerAddress"], devices, confined, token, dashboard and f"http://{dashboard}")


@contextmanager
def _private_ray(settings: Mapping[str, str], token: str | None) -> Iterator[Path]:
    """Gives a HOME for Ray's processes, and ends every one that is started meanwhile."""
    if "ray" in sys.modules:
        raise SetupError("Ray was imported before Baton could tell it which addresses to use")
    earlier = set(psutil.Process().children(recursive=True))
    # Ray's sockets may go in here, and a socket's path has about 100 bytes: too few for a Mac's usual folder.
    with tempfile.TemporaryDirectory(prefix="baton-", dir="/tmp") as folder:
        home = Path(folder)
        # Without this file in its HOME, Ray's head asks cloud metadata addresses which cloud it runs on.
        (home / "ray_bootstrap_config.yaml").write_text("{}")
        os.environ.update({**_ENVIRONMENT, **settings, "RAY_AUTH_MODE": "token" if token else "disabled"})
        os.environ.setdefault("RAY_worker_niceness", "0")  # Or a step loop gives way to every other program.
        for name in ("RAY_AUTH_TOKEN", "RAY_AUTH_TOKEN_PATH"):
            os.environ.pop(name, None)
        if token:
            (home / "token").touch(mode=0o600)
            (home / "token").write_text(token)
            os.environ["RAY_AUTH_TOKEN_PATH"] = str(home / "token")
        import ray

        if any(argument.partition("=")[0] in _SECRET_FLAGS for argument in sys.argv):
            # The dashboard shows each driver's command line.
            ray._raylet.setproctitle(f"baton {sys.argv[1]}")  # type: ignore[attr-defined]
        try:
            yield home
        finally:
            # Listed first: once their parents have gone, they are no longer our descendants.
            started = set(psutil.Process().children(recursive=True)) - earlier
            watchdog = threading.Timer(_SHUTDOWN_SECONDS, _give_up, [started, home])
            watchdog.start()
            try:
                ray.shutdown()
            finally:
                watchdog.cancel()
                _end(started)


def _give_up(processes: set[psutil.Process], home: Path) -> None:
    """Ray's shutdown waits for its head, which never answers if this machine has lost its address."""
    _end(processes)
    shutil.rmtree(home, ignore_errors=True)
    print("error: Ray did not shut down in time, so its processes were killed", file=sys.stderr, flush=True)
    os._exit(1)


@contextmanager
def _at_home(home: Path) -> Iterator[None]:
    values = {"HOME": str(home), "PYTHONUSERBASE": site.getuserbase()}
    before = {name: os.environ.get(name) for name in values}
    os.environ.update(values)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                del os.environ[name]
            else:
                os.environ[name] = value


def _end(processes: set[psutil.Process]) -> None:
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.kill()
    deadline = time.monotonic() + _EXIT_SECONDS
    while any(map(_is_alive, processes)) and time.monotonic() < deadline:
        time.sleep(0.02)


def _is_alive(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
