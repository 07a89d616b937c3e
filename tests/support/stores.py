"""Store shards for tests, in this process or in their own."""

import os
import signal
import subprocess
import sys
from contextlib import ExitStack, closing

import pytest

from baton_store.access import StoreAccess
from baton_store.catalog import open_catalog
from baton_store.client import Prefix, StoreClient
from baton_store.server import StoreServer
from baton_store.snapshot.codec import digest_of
from tests.support.programs import free_port, require

ANCHOR = digest_of(b"anchor")


def blob(data):
    return digest_of(data), data


def read(store, key, contents):
    return [bytes(data) for data in store.get(key, [digest_of(data) for data in contents])]


def publish(store, key, contents):
    """Its manifest is its key."""
    store.reserve(key, sum(map(len, contents)) + len(key), 600)
    store.put(key, map(blob, contents))
    store.publish(key, key.encode())


def keep(store, key, contents, seconds_saved=1.0, replaces=None):
    """Under ANCHOR, and named by the digest of its key."""
    publish(store, key, contents)
    replaced = digest_of(replaces.encode()) if replaces else b""
    store.keep(key, Prefix(ANCHOR, digest_of(key.encode()), len(contents)), key.encode(), seconds_saved, replaced)


def kept(store):
    return {found.key for found in store.find([ANCHOR])}


def unshared(setup):
    """A command that runs what follows it with mounts of its own, after a line of shell."""
    unshare = [require("unshare", "it is part of Linux's util-linux"), "--map-root-user", "--mount"]
    if subprocess.run([*unshare, "true"], capture_output=True).returncode:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("user namespaces are not allowed here")
    return [*unshare, "sh", "-c", f'{setup} && exec "$@"', "sh"]


class Stores(ExitStack):
    """Makes shards and clients, and ends them all."""

    def server(self, budget=1 << 30, redis=None, **settings):
        return self.enter_context(closing(StoreServer(budget, open_catalog(redis, must_answer=False), **settings)))

    def process(self, *flags, **settings):
        return self.enter_context(ShardProcess(*flags, **settings))

    def client(self, *shards, **settings):
        access = StoreAccess(tuple(shard.address for shard in shards), **settings)
        return self.enter_context(closing(StoreClient(access, connections=2)))


class ShardProcess:
    """`baton store`, on a port that stays the same when it starts again. `wrapper` is a command that execs it."""

    def __init__(self, *flags, wrapper=(), environment=()):
        port = free_port()
        self.address = f"127.0.0.1:{port}"
        self._command = [*wrapper, sys.executable, "-m", "baton", "store", f"--port={port}", *flags]
        self._environment = os.environ | dict(environment)

    def start(self):
        self.process = subprocess.Popen(self._command, stderr=subprocess.PIPE, text=True, env=self._environment)
        self.log = ""
        while "Ready" not in self.log:
            line = self.process.stderr.readline()
            assert line, self.log
            self.log += line

    def pause(self):
        self.process.send_signal(signal.SIGSTOP)
        os.waitpid(self.process.pid, os.WUNTRACED)

    def resume(self):
        self.process.send_signal(signal.SIGCONT)

    def stop(self, how=signal.SIGKILL):
        if self.process.returncode is None:
            self.process.send_signal(how)
            self.log += self.process.communicate()[1]
        return self.process.returncode

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self.stop()
