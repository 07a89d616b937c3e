"""This machine's Ray processes: they contact nothing but their own cluster, and none outlives us.

Enter either context before anything imports Ray, which reads some of its settings on import.
"""

import logging
import os
import re
import secrets
import site
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import psutil

from baton.cluster.config import Address
from baton.cluster.hardware import Devices
from baton_workers.errors import SetupError

_NAMESPACE = "baton"
_OBJECT_STORE_BYTES = 80 << 20  # Ray's minimum. Tensors never go through it.
_CONNECT_SECONDS = 10
_EXIT_SECONDS = 10

_AUTH_VARIABLES = ("RAY_AUTH_MODE", "RAY_AUTH_TOKEN", "RAY_AUTH_TOKEN_PATH")
# Despite its name, 0 is what makes Ray use 127.0.0.1 on Linux too, rather than look for the machine's outward address.
_MULTI_NODE = "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"
_ENVIRONMENT = {
    "RAY_USAGE_STATS_ENABLED": "0",
    # Ray would otherwise start its processes through `uv run` if that started us, and fetch packages for them.
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
}


class RayNode(NamedTuple):
    host: str  # Where its actors listen.
    devices: Devices
    dashboard_url: str | None = None
    token_path: Path | None = None  # The dashboard, and machines that join, need this token.


@contextmanager
def head_node(dashboard: bool, address: Address | None) -> Iterator[RayNode]:
    """On loopback, unless given an address at which other machines may join."""
    own_token = any(name in os.environ for name in _AUTH_VARIABLES)
    with _private_ray({_MULTI_NODE: "0"} | ({"RAY_GCS_SERVER_PORT": str(address.port)} if address else {})) as home:
        import ray

        token_path = home / ".ray" / "auth_token"
        token_path.parent.mkdir(mode=0o700)
        token_path.touch(mode=0o600)
        token_path.write_text(secrets.token_hex(32))  # Ray would make one, but announce it with a line of its log.
        with _at_home(home):
            context = ray.init(
                address="local",
                namespace=_NAMESPACE,
                num_cpus=1,  # Actors ask for none. Ray starts an idle process for each.
                object_store_memory=_OBJECT_STORE_BYTES,
                include_dashboard=None if dashboard else False,  # With True, its failure would end Ray too.
                logging_level=logging.ERROR,
                _node_ip_address=address.host if address else None,
            )
        url = f"http://{context.dashboard_url}" if context.dashboard_url else None
        yield RayNode(address.host if address else "127.0.0.1", _devices(), url, None if own_token else token_path)


@contextmanager
def joined_node(head: Address, token_file: Path | None) -> Iterator[RayNode]:
    settings = {_MULTI_NODE: "1", "RAY_AUTH_MODE": os.environ.get("RAY_AUTH_MODE", "token")}
    if token_file:
        settings["RAY_AUTH_TOKEN_PATH"] = str(token_file.resolve())
    elif not any(name in os.environ for name in _AUTH_VARIABLES):
        raise SetupError("joining needs the cluster's token: copy the file that `serve` named, and give --token-file")
    try:
        with socket.create_connection(head, _CONNECT_SECONDS) as connection:
            host = connection.getsockname()[0]
    except OSError as error:
        raise SetupError(f"cannot reach {head}: {error}; is it the --cluster-address of a running server?") from None

    with _private_ray(settings) as home:
        import ray

        flags = {"address": head, "node-ip-address": host, "num-cpus": 1, "object-store-memory": _OBJECT_STORE_BYTES}
        command = [sys.executable, "-m", "ray.scripts.scripts", "start", "--block"]
        command += [f"--{name}={value}" for name, value in flags.items()]
        with _at_home(home), (log := home / "ray.log").open("w") as output:
            # In a session of its own, so that Ctrl-C reaches us first and the workers leave in good order.
            node = subprocess.Popen(
                command,
                stdout=output,
                stderr=output,
                env=os.environ | {"PYTHONUNBUFFERED": "1"},
                start_new_session=True,
            )
            while "Ray runtime started" not in log.read_text():
                if node.poll() is not None:
                    raise SetupError(f"the cluster at {head} refused this machine: {_last_error(log.read_text())}")
                time.sleep(0.1)
            ray.init(str(head), namespace=_NAMESPACE, logging_level=logging.ERROR, _node_ip_address=host)
        yield RayNode(host, _devices())


def _last_error(log: str) -> str:
    """Ray's refusals, such as that of another Python or Ray version, end a traceback."""
    return re.split(r"^[\w.]+(?:Error|Exception): ", log, flags=re.MULTILINE)[-1][-500:]


def _devices() -> Devices:
    import ray

    own = ray.get_runtime_context().get_node_id()
    resources = next(node["Resources"] for node in ray.nodes() if node["NodeID"] == own)
    return Devices(int(resources.get("GPU", 0)), int(resources.get("TPU", 0)))


@contextmanager
def _private_ray(settings: Mapping[str, str]) -> Iterator[Path]:
    """Gives a HOME for Ray's processes, and ends every one that is started meanwhile."""
    if "ray" in sys.modules:
        raise SetupError("Ray was imported before Baton could tell it which addresses to use")
    os.environ.update({**_ENVIRONMENT, **settings})
    import ray

    earlier = set(psutil.Process().children(recursive=True))
    with tempfile.TemporaryDirectory(prefix="baton-") as home:
        # Without this file in its HOME, Ray's head asks cloud metadata addresses which cloud it runs on.
        (Path(home) / "ray_bootstrap_config.yaml").write_text("{}")
        try:
            yield Path(home)
        finally:
            # Listed first: once their parents have gone, they are no longer our descendants.
            started = set(psutil.Process().children(recursive=True)) - earlier
            try:
                ray.shutdown()
            finally:
                _end(started)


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
