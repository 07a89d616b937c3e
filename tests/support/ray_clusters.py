"""A Ray cluster as an operator starts one by hand: on loopback, with a token, and with its head's state in Redis."""

import json
import os
import secrets
import subprocess
import sys
import tempfile
from contextlib import ExitStack, suppress
from pathlib import Path

import psutil

from tests.support.clusters import is_alive
from tests.support.programs import RedisServer, eventually, free_port

RAY = [sys.executable, "-m", "baton.cluster.ray_command"]


class HandStartedRay:
    def __init__(self, host="127.0.0.1", within=()):
        """In a network namespace, `within` which its head has this `host`, it does without Redis."""
        self._host, self._within = host, within

    def __enter__(self):
        self._stack = ExitStack()
        self.folder = Path(self._stack.enter_context(tempfile.TemporaryDirectory(prefix="ray-", dir="/tmp")))
        (self.folder / "ray_bootstrap_config.yaml").write_text("{}")  # Or the head asks which cloud it runs on.
        self._redis = self._stack.enter_context(RedisServer(self.folder))
        self._port, self._started = free_port(), 0
        self.address = f"{self._host}:{self._port}"
        self.variables = {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(32)}
        self._environment = os.environ | self.variables
        self._environment |= {
            "HOME": str(self.folder),
            "PYTHONUNBUFFERED": "1",
            "RAY_worker_niceness": "0",
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "1" if self._within else "0",
            "RAY_gcs_rpc_server_reconnect_timeout_s": "600",
        }
        return self

    def __exit__(self, *_):
        self._stack.close()

    def start_head(self):
        flags = "--head", f"--port={self._port}", "--include-dashboard=false", f"--ray-client-server-port={free_port()}"
        redis = {"RAY_REDIS_ADDRESS": f"127.0.0.1:{self._redis.port}", "RAY_external_storage_namespace": "test"}
        if self._within:
            flags, redis = (*flags, f"--node-ip-address={self._host}"), {}
        self._head = self._start(*flags, within=self._within, **redis)

    def kill_head(self):
        _kill(self._head)

    def add_node(self, resources, labels, *flags, **variables):
        pairs = ",".join(f"{key}={value}" for key, value in labels.items())
        self._start(
            f"--address={self.address}",
            f"--resources={json.dumps(resources)}",
            f"--labels={pairs}",
            *flags,
            **variables,
        )

    def status(self):
        """What `ray status` prints, the autoscaler's pending demands among it."""
        command = [*self._within, *RAY, "status", "--address", self.address]
        return subprocess.run(command, env=self._environment, capture_output=True, text=True, timeout=120).stdout

    def stored_bytes(self):
        """All that the head keeps in Redis."""
        import redis

        with redis.Redis(port=self._redis.port, host="127.0.0.1") as client:
            hashes = [key for key in client.scan_iter() if client.type(key) == b"hash"]
            return b"".join(value for key in hashes for value in client.hvals(key))

    def _start(self, *flags, within=(), attempts=4, **variables):
        """Ray gives its agents 15 s to start, which a busy machine can miss. Kubernetes would try again too."""
        self._started += 1
        log = self.folder / f"node-{self._started}.log"
        (self.folder / "ray_current_cluster").unlink(missing_ok=True)  # With this, a new head would refuse to start.
        common = "--block", "--num-cpus=0", f"--object-store-memory={80 << 20}", f"--temp-dir={self.folder}"
        lean = "--include-log-monitor=false", "--min-worker-port=0", "--max-worker-port=0"
        with log.open("w") as output:
            process = subprocess.Popen(
                [*within, *RAY, "start", *common, *lean, "--dashboard-agent-listen-port=0", *flags],
                env=self._environment | variables,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )
        self._stack.callback(_kill, process)
        eventually(lambda: "Ray runtime started" in log.read_text() or process.poll() is not None, seconds=300)
        if "timed out during startup" in log.read_text() and attempts > 1:
            return self._start(*flags, within=within, attempts=attempts - 1, **variables)
        assert process.poll() is None, log.read_text()
        return process


def _kill(process):
    if process.poll() is None:
        family = [root := psutil.Process(process.pid), *root.children(recursive=True)]
        for member in family:
            with suppress(psutil.NoSuchProcess):
                member.kill()
        process.wait()
        eventually(lambda: not any(map(is_alive, family)))
