"""The fault run: seeded waves of requests, each with one fault in the middle. transformers judges every answer.

It needs a network and processes of its own, which `make faults` gives it.
"""

import argparse
import asyncio
import os
import random
import statistics
import time
import warnings
from collections import defaultdict
from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import Path

import psutil
from tokenizers import Tokenizer

from baton import AsyncClient, Sampling
from baton_workers.checkpoint.locate import DEMO_FOLDER
from tests.faults.rig import FAULTS, PATIENCE, Rig
from tests.support.clusters import is_alive, is_idle
from tests.support.engines import sampler
from tests.support.oracle import oracle_for
from tests.support.programs import eventually

AT_ONCE = 12


@dataclass
class Exchange:
    prompt: list
    settings: dict
    tokens: list = field(default_factory=list)
    text: str = ""
    times: list = field(default_factory=list)
    last: object = None

    @property
    def pause(self):
        return max((later - earlier for earlier, later in pairwise(self.times)), default=0)


def make_wave(rng, source, earlier, size):
    """New prompts, a few long enough to be streamed, and next turns of earlier conversations."""
    wave = []
    for _ in range(size):
        start, length = rng.randrange(len(source) - 800), rng.choice([3, 40, 150, 150, 700])
        history = (before := rng.choice(earlier)).prompt + before.tokens if earlier and rng.random() < 0.5 else []
        prompt = history + source[start : start + 20] if 0 < len(history) < 700 else source[start : start + length]
        settings = {"max_tokens": rng.randint(1, 120), "temperature": rng.choice([0, 0.8]), "seed": rng.getrandbits(32)}
        wave.append(Exchange(prompt, settings | {"frequency_penalty": rng.choice([0, 0.25])}))
    return wave


async def send(wave, fault, after_tokens):
    places, due = asyncio.Semaphore(AT_ONCE), asyncio.Event()

    async def one(exchange):
        sampling = Sampling(**exchange.settings, top_k=0, top_p=1, repetition_penalty=1, ignore_eos=True)
        async with places:
            async for response in client.stream(exchange.prompt, sampling, timeout=PATIENCE):
                exchange.last = response
                exchange.tokens += response.token_ids
                exchange.text += response.text
                exchange.times.append(time.monotonic())
                if sum(len(each.tokens) for each in wave) >= after_tokens:
                    due.set()

    async def strike():
        await due.wait()
        await asyncio.to_thread(fault)

    async with AsyncClient("127.0.0.1:50051") as client:
        await asyncio.gather(strike(), *map(one, wave))


def judge(exchanges):
    """Returns how many tokens were near-ties."""
    tokenizer = Tokenizer.from_file(str(DEMO_FOLDER / "tokenizer.json"))
    with warnings.catch_warnings(record=True) as near_ties:
        warnings.filterwarnings("always", "a near-tie")
        for exchange in exchanges:
            assert len(exchange.tokens) == exchange.settings["max_tokens"] == exchange.last.usage.completion_tokens
            oracle_for(DEMO_FOLDER).check(exchange.prompt, exchange.tokens, sampler(**exchange.settings))
            whole = tokenizer.decode(exchange.prompt + exchange.tokens)
            assert "�" in whole or whole.endswith(exchange.text), f"{exchange.text!r} does not end {whole!r}"
    return sum("a near-tie" in str(warning.message) for warning in near_ties)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=1000)
    parser.add_argument("--rounds", type=int, default=3, help="how often each kind of fault strikes")
    parser.add_argument("--seed", type=int, default=1)
    options = parser.parse_args()
    assert len(psutil.pids()) < 4 and psutil.net_if_addrs().keys() <= {"lo"}, "start this with `make faults`"

    rng, shared_memory = random.Random(options.seed), set(os.listdir("/dev/shm"))
    faults = [fault for _ in range(options.rounds) for fault in rng.sample(FAULTS, len(FAULTS))]
    faults.insert(0, Rig.kill_decode_worker)  # So that there are blobs before any is to be damaged.
    exchanges, moved = [], defaultdict(list)
    with Rig() as rig:
        rig.start(rng)
        source = [token for module in (argparse, statistics) for token in rig.client.tokenize(code_of(module))]
        for index, fault in enumerate(faults):
            wave = make_wave(rng, source, exchanges, len(range(index, options.requests, len(faults))))
            after_tokens = rng.uniform(0.2, 0.5) * sum(exchange.settings["max_tokens"] for exchange in wave)
            try:
                asyncio.run(send(wave, lambda fault=fault: fault(rig), after_tokens))
                rig.wait_until_whole()
            except Exception:
                print(f"{fault.__name__} went wrong. The logs:\n{rig.server.log}\n{rig.member.log}")
                raise
            exchanges += wave
            moved[fault.__name__] += [each.pause for each in wave if len(each.last.route.decode_workers) > 1]
            print(
                f"{fault.__name__}: the longest pause in any stream was {max(e.pause for e in wave):.2f} s", flush=True
            )

        eventually(lambda: is_idle(rig.client), PATIENCE)
    eventually(lambda: not [p for p in psutil.process_iter() if p.pid not in (1, os.getpid()) and is_alive(p)])
    assert set(os.listdir("/dev/shm")) <= shared_memory

    near_ties = judge(exchanges)
    assert moved["kill_decode_worker"] and moved["pause_decode_worker"], "no stream had to move"
    for name, pauses in moved.items():
        if pauses:
            median, longest = statistics.median(pauses), max(pauses)
            print(f"{name} moved {len(pauses)} streams: median pause {median:.2f} s, longest {longest:.2f} s")
    cached = sum(exchange.last.usage.cached_tokens for exchange in exchanges)
    print(f"All {len(exchanges)} answers are right, with {near_ties} near-ties and {cached} cached tokens.")


def code_of(module):
    return Path(module.__file__).read_text()[:6000]


if __name__ == "__main__":
    main()
