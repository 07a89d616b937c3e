"""The workloads through gateway and router, over gRPC.

`python -m benchmarks.service 9B solo chat64 -- --colocated cuda` starts `baton serve` with the flags after `--`.
"""

import argparse
import asyncio
import json
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from baton import AsyncClient, Client, Sampling
from benchmarks.shapes import SHAPES, write_config
from benchmarks.workloads import MAX_CONTEXT, WORKLOADS, Workload, measure

# For the cost of failover snapshots: run it with `--snapshot-every 0` and without.
_LONG = {"long64": Workload(64, 128, 8192)}


@contextmanager
def serving(size: str, flags: list[str]) -> Iterator[str]:
    """Gives the server's address once it is ready."""
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "baton", "serve", str(write_config(size, Path(folder))), "--random-weights"]
        command += ["--port=0", "--http-port=0", "--no-dashboard", "--speculate=off", f"--max-context={MAX_CONTEXT}"]
        with subprocess.Popen(command + flags, stderr=subprocess.PIPE, text=True) as server:
            try:
                for line in server.stderr or ():
                    print(line, end="", file=sys.stderr)
                    if ready := re.search(r"^Ready.*gRPC on (\S+),", line):
                        yield ready[1]
                        return
                raise RuntimeError("the server did not start")
            finally:
                server.terminate()


def greedy(tokens: int) -> Sampling:
    return Sampling(max_tokens=tokens, temperature=0, ignore_eos=True)


async def run(address: str, prompts: list[list[int]], tokens_out: int) -> float:
    async with AsyncClient(address) as client:
        await client.status()
        started = time.perf_counter()
        await asyncio.gather(*(client.generate(prompt, greedy(tokens_out)) for prompt in prompts))
        return time.perf_counter() - started


def hand_off(address: str, repeats: int) -> dict[str, float]:
    """The pause between the first two tokens after a prompt of 8,192, and the bytes that moved in it."""
    pauses = []
    with Client(address) as client:
        for seed in range(repeats + 1):
            (prompt,) = WORKLOADS["ttft8k"].prompts(seed)
            (first, _), (second, last) = ((time.perf_counter(), r) for r in client.stream(prompt, greedy(2)))
            pauses.append(second - first)
    return {"hand_off_ms": round(1000 * statistics.median(pauses[1:]), 1), "hand_off_bytes": last.route.handoff_bytes}


def cached_turn(address: str, repeats: int) -> dict[str, float]:
    """The first token of a prompt of 8,192 tokens, and of one that adds 100 to it."""
    first, second = list[float](), list[float]()
    for seed in range(repeats + 1):
        (prompt,) = WORKLOADS["ttft8k"].prompts(-1 - seed)
        first.append(asyncio.run(run(address, [prompt], 1)))
        second.append(asyncio.run(run(address, [prompt + prompt[:100]], 1)))
    uncached, cached = (round(1000 * statistics.median(seconds[1:]), 1) for seconds in (first, second))
    return {"uncached_turn_ms": uncached, "cached_turn_ms": cached}


def main() -> None:
    words = sys.argv[1:]
    own = words.index("--") if "--" in words else len(words)
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("size", choices=SHAPES)
    parser.add_argument("workloads", nargs="+", choices=[*WORKLOADS, *_LONG, "hand-off", "cached-turn"])
    parser.add_argument("--repeats", type=int, default=3)
    arguments, started = parser.parse_args(words[:own]), time.perf_counter()

    with serving(arguments.size, words[own + 1 :]) as address:
        figures = {"start_up_seconds": round(time.perf_counter() - started, 1)}
        for name in arguments.workloads:
            if name == "hand-off":
                figures |= hand_off(address, arguments.repeats)
            elif name == "cached-turn":
                figures |= cached_turn(address, arguments.repeats)
            else:
                workload = (WORKLOADS | _LONG)[name]
                figures[name] = measure(workload, lambda *load: asyncio.run(run(address, *load)), arguments.repeats)
    print(json.dumps(figures))


if __name__ == "__main__":
    main()
