"""A private Ray instance that talks to nothing but this machine's loopback, and leaves nothing running."""

import logging
import os
import secrets
import site
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import psutil

from baton_workers.errors import SetupError

_OBJECT_STORE_BYTES = 80 << 20  # Ray's minimum. Tensors never go through it.
_EXIT_SECONDS = 10

_ENVIRONMENT = {
    "RAY_USAGE_STATS_ENABLED": "0",
    # Despite its name, this is what makes Ray use 127.0.0.1 rather than the machine's outward address on Linux too.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    # Ray would otherwise start its processes through `uv run` if that started us, and fetch packages for them.
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
}


class LocalRay(NamedTuple):
    gpus: int
    dashboard_url: str | None
    token_path: Path | None  # The dashboard asks for this token.


@contextmanager
def local_ray(dashboard: bool) -> Iterator[LocalRay]:
    """Enter this before anything imports Ray, which reads some of its settings on import."""
    if "ray" in sys.modules and any(os.environ.get(name) != value for name, value in _ENVIRONMENT.items()):
        raise SetupError("Ray was imported before Baton could keep it on loopback")
    os.environ.update(_ENVIRONMENT)
    own_token = any(name in os.environ for name in ("RAY_AUTH_MODE", "RAY_AUTH_TOKEN", "RAY_AUTH_TOKEN_PATH"))
    import ray

    earlier = set(psutil.Process().children(recursive=True))
    with tempfile.TemporaryDirectory(prefix="baton-") as home:
        # Without this file in its HOME, Ray's head asks cloud metadata addresses which cloud it runs on.
        (Path(home) / "ray_bootstrap_config.yaml").write_text("{}")
        token_path = Path(home) / ".ray" / "auth_token"
        token_path.parent.mkdir()
        token_path.write_text(secrets.token_hex(32))  # Ray would make one, but announce it with a line of its log.
        try:
            with _environment({"HOME": home, "PYTHONUSERBASE": site.getuserbase()}):
                context = ray.init(
                    address="local",
                    namespace="baton",
                    num_cpus=1,  # Actors ask for none. Ray starts an idle process for each.
                    object_store_memory=_OBJECT_STORE_BYTES,
                    include_dashboard=dashboard,
                    logging_level=logging.ERROR,
                )
            yield LocalRay(
                int(ray.cluster_resources().get("GPU", 0)),
                f"http://{context.dashboard_url}" if context.dashboard_url else None,
                None if own_token else token_path,
            )
        finally:
            # Listed first: once their parents have gone, they are no longer our descendants.
            started = set(psutil.Process().children(recursive=True)) - earlier
            try:
                ray.shutdown()
            finally:
                _end(started)


@contextmanager
def _environment(values: Mapping[str, str]) -> Iterator[None]:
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
