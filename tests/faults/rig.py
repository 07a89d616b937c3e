"""The cluster of the fault run, on two machines that are network namespaces, and what can be done to it.

This machine has the gateway, Redis, a store shard, a prefill and a decode worker. The other has a shard and a decoder.
"""

import os
import re
import signal
import subprocess
import tempfile
import time
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import redis

from baton import Client
from tests.support.clusters import Running
from tests.support.namespaces import connect, namespace
from tests.support.programs import RedisServer, eventually

HERE, THERE = "192.0.2.1", "192.0.2.2"
WORKER_TIMEOUT = 4
OUTAGE_SECONDS = WORKER_TIMEOUT + 2
PATIENCE = 300  # Seconds, for anything to start again.

KEY = {"BATON_CLUSTER_KEY": "key-of-the-fault-run"}


class Shard:
    """With so little memory, most of its cache is on disk, where it can be damaged."""

    def __init__(self, host, folder, redis_url, within=()):
        self.address, self.folder, self._within = f"{host}:50052", folder, within
        self._flags = (
            "--host",
            host,
            "--memory",
            "48MiB",
            "--disk",
            folder,
            "--disk-size",
            "512MiB",
            "--redis",
            redis_url,
        )
        self.start()

    def start(self):
        self.running = Running("store", *self._flags, within=self._within, **KEY)
        self.running.wait_for("Ready")

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.running.__exit__(*exception)


class Rig(ExitStack):
    def start(self, random):
        self.random, enter = random, self.enter_context
        folder = Path(enter(tempfile.TemporaryDirectory()))
        there = enter(namespace("unshare", "-n", user=False))
        connect((), there, HERE, THERE)
        self.redis = enter(RedisServer(folder, "--bind", "127.0.0.1", HERE, "--protected-mode", "no"))
        url = self.redis.url.replace("127.0.0.1", HERE)
        self.shards = [enter(Shard(HERE, folder / "here", url)), enter(Shard(THERE, folder / "there", url, there))]

        flags = ["--prefill", "cpu", "--decode", "cpu", "--cluster-address", f"{HERE}:6380", "--no-dashboard"]
        flags += ["--speculate", "mtp:2", "--snapshot-every", 24, "--worker-timeout", WORKER_TIMEOUT]
        flags += ["--max-requests", 16, *(flag for shard in self.shards for flag in ("--store", shard.address))]
        self.server = enter(Running("serve", "demo", *flags, **KEY))
        self.server.wait_for("Ready")
        token = re.search(r"its token is in (.+)\)", self.server.log)[1]
        joining = "join", f"{HERE}:6380", "--token-file", token, "--decode", "cpu", "--max-requests", 16
        self.member = enter(Running(*joining, within=there))
        self.member.wait_for("Ready")
        self.client = enter(Client("127.0.0.1:50051"))
        self.wait_until_whole()
        return self

    def wait_until_whole(self):
        def is_whole():
            status = self.client.status()
            shards_answer = len([shard for shard in status.store.shards if not shard.error]) == 2
            return shards_answer and [worker.state for worker in status.workers] == ["ready"] * 3

        eventually(is_whole, PATIENCE)

    def kill_decode_worker(self):
        self._kill(self._busiest("decode"))

    def kill_prefill_worker(self):
        self._kill(self._busiest("prefill"))

    def pause_decode_worker(self):
        with paused(self._busiest("decode").pid):
            time.sleep(OUTAGE_SECONDS)

    def drain_decode_worker(self):
        worker = self._busiest("decode")
        os.kill(worker.pid, signal.SIGTERM)
        self._wait_until_gone(worker)

    def kill_shard(self):
        shard = self.random.choice(self.shards)
        shard.running.process.kill()
        shard.running.process.wait()
        shard.start()

    def pause_shard(self):
        with paused(self.random.choice(self.shards).running.process.pid):
            time.sleep(OUTAGE_SECONDS)

    def damage_blobs(self):
        paths = sorted(path for shard in self.shards for path in shard.folder.glob("v1/blobs/*"))
        assert paths, "no blob has reached the disk"
        for path in self.random.sample(paths, len(paths) // 2):
            with suppress(FileNotFoundError), path.open("r+b") as blob:
                blob.write(b"damage")

    def kill_redis(self):
        self.redis.stop()
        time.sleep(2)
        self.redis.start()

    def pause_and_flush_redis(self):
        with paused(self.redis.process.pid):
            time.sleep(2)
        with redis.Redis.from_url(self.redis.url) as connection:
            connection.flushall()

    def cut_the_link(self):
        """It drops packets, as a broken cable does, rather than refuse them."""
        subprocess.run(["ip", "neighbour", "replace", THERE, "lladdr", "02:00:00:00:00:99", "dev", "wire"], check=True)
        time.sleep(OUTAGE_SECONDS)
        subprocess.run(["ip", "neighbour", "delete", THERE, "dev", "wire"], check=True)

    def _busiest(self, role):
        workers = [worker for worker in self.client.status().workers if worker.role == role]
        return max(workers, key=lambda worker: worker.active_requests)

    def _kill(self, worker):
        os.kill(worker.pid, signal.SIGKILL)
        self._wait_until_gone(worker)

    def _wait_until_gone(self, worker):
        eventually(
            lambda: all(w.pid != worker.pid or w.state != "ready" for w in self.client.status().workers), PATIENCE
        )


FAULTS = (
    *(Rig.kill_decode_worker, Rig.kill_prefill_worker, Rig.pause_decode_worker, Rig.drain_decode_worker),
    *(Rig.kill_shard, Rig.pause_shard, Rig.damage_blobs, Rig.kill_redis, Rig.pause_and_flush_redis, Rig.cut_the_link),
)


@contextmanager
def paused(pid):
    os.kill(pid, signal.SIGSTOP)
    try:
        yield
    finally:
        with suppress(ProcessLookupError):
            os.kill(pid, signal.SIGCONT)
