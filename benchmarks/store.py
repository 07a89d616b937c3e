"""A snapshot into a shard in another process and out again, through gRPC and through shared memory.

`python -m benchmarks.store` prints the medians. Putting includes computing the digests, and getting includes checking
them and copying each blob once, as a worker does.
"""

import argparse
import json
import re
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager

import numpy as np

from baton_store.access import StoreAccess
from baton_store.client import StoreClient
from baton_store.snapshot.codec import digest_of

KEY = "benchmark"


@contextmanager
def running_shard(size: int) -> Iterator[str]:
    command = [sys.executable, "-m", "baton", "store", "--port=0", f"--memory={size}"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as shard:
        try:
            for line in shard.stderr or ():
                if ready := re.search(r"^Ready.* on (\S+),", line):
                    yield ready[1]
                    return
                print(line, end="", file=sys.stderr)
            raise RuntimeError("the shard did not start")
        finally:
            shard.terminate()


def measure(store: StoreClient, blobs: np.ndarray, streams: int, repeats: int) -> dict[str, float]:
    """`blobs` is [blob, byte]."""
    digests, received = [b""] * len(blobs), np.zeros_like(blobs)

    def put(rows: range) -> None:
        def named() -> Iterator[tuple[bytes, memoryview]]:
            for row in rows:
                digests[row] = digest_of(blobs[row].data)
                yield digests[row], blobs[row].data

        store.put(KEY, named())

    def get(rows: range) -> None:
        for row, data in zip(rows, store.get(KEY, [digests[row] for row in rows]), strict=True):
            received[row] = np.frombuffer(data, np.uint8)

    def timed(move: Callable[[range], None]) -> float:
        started = time.perf_counter()
        with ThreadPoolExecutor(streams) as pool:
            list(pool.map(move, [range(first, len(blobs), streams) for first in range(streams)]))
        return time.perf_counter() - started

    runs = []
    for _ in range(1 + repeats):  # The first warms up.
        store.reserve(KEY, blobs.nbytes, 600)
        runs.append((timed(put), timed(get)))
        store.release(KEY)
    if not np.array_equal(received, blobs):
        raise RuntimeError("other bytes came back")

    figures: dict[str, float] = {}
    for way, seconds in zip(("put", "get"), map(statistics.median, zip(*runs[1:], strict=True)), strict=True):
        figures |= {f"{way}_ms": round(seconds * 1e3, 1), f"{way}_gb_per_s": round(blobs.nbytes / seconds / 1e9, 2)}
    return figures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--blobs", type=int, default=153, help="the default makes 320 MB")
    parser.add_argument("--blob-bytes", type=int, default=2 << 20)
    parser.add_argument("--streams", type=int, default=4)
    parser.add_argument("--repeats", type=int, default=5)
    arguments = parser.parse_args()

    blobs = np.random.default_rng(0).integers(256, size=(arguments.blobs, arguments.blob_bytes), dtype=np.uint8)
    with running_shard(blobs.nbytes) as address:
        for path, shared_memory in (("grpc", False), ("shared_memory", True)):
            access = StoreAccess((address,), shared_memory=shared_memory)
            with closing(StoreClient(access, arguments.streams)) as store:
                print(json.dumps({"path": path, **measure(store, blobs, arguments.streams, arguments.repeats)}))


if __name__ == "__main__":
    main()
