"""How much of what could be reused is reused, in chats with shared system prompts over four workers.

`python -m benchmarks.reuse` compares Baton's routing with round robin, on the demo model.
"""

import argparse
import asyncio
import itertools
import json
import operator
import random
import uuid
from collections.abc import Sequence
from contextlib import ExitStack, aclosing, closing
from pathlib import Path
from typing import NamedTuple

from baton.router.config import RouterConfig
from baton.router.order import Order
from baton.router.policy import Choice, Demand, Load, Policy, Role, choose
from baton.router.router import Router, WorkerAddress
from baton_protos.v1.inference_pb2 import Route
from baton_protos.v1.snapshot_pb2 import Sampler
from baton_store.access import StoreAccess
from baton_store.catalog import open_catalog
from baton_store.server import StoreServer
from baton_workers.checkpoint.locate import DEMO_FOLDER
from baton_workers.config import EngineConfig
from baton_workers.service import WorkerServer

WORKERS = 4
_HEADER_TOKENS = 4  # Of the assistant, after a user's message.


class Workload(NamedTuple):
    chats: int = 24
    at_once: int = 8
    turns: int = 5
    system_prompts: int = 3
    system_tokens: int = 600
    question_tokens: int = 100
    answer_tokens: int = 100


def round_robin(uses_store: bool) -> Policy:
    turns = itertools.count()

    def policy(loads: Sequence[Load], demand: Demand) -> Choice:
        load = loads[next(turns) % len(loads)]
        return Choice(load, None, uses_store and demand.stored > demand.cached.get(load.id, 0), demand.length)

    return policy


def _shared(ours: Sequence[int], theirs: Sequence[int]) -> int:
    return sum(itertools.takewhile(bool, map(operator.eq, ours, theirs)))


async def converse(router: Router, workload: Workload) -> float:
    """A prompt's reusable tokens are those that it shares with the prompt and answer of a request that had ended."""
    rng, places, ended = random.Random(0), asyncio.Semaphore(workload.at_once), list[list[int]]()
    sampler = Sampler(max_tokens=workload.answer_tokens, top_p=1, repetition_penalty=1)
    reused = reusable = 0

    def text(length: int) -> list[int]:
        return rng.choices(range(256), k=length)

    async def chat(tokens: list[int], questions: list[list[int]]) -> None:
        nonlocal reused, reusable
        async with places:
            for question in questions:
                prompt, tokens = tokens + question, tokens + question
                could = max((_shared(prompt, earlier) for earlier in ended), default=0)
                order = Order(uuid.uuid4().hex, prompt, sampler, [workload.system_tokens, len(prompt) - _HEADER_TOKENS])
                async for progress in router.run(order, Route()):
                    tokens += progress.token_ids
                    reused += min(progress.cached_tokens, could)
                reusable += could
                ended.append(tokens)

    systems = [text(workload.system_tokens) for _ in range(workload.system_prompts)]
    scripts = [
        (rng.choice(systems), [text(workload.question_tokens) for _ in range(workload.turns)])
        for _ in range(workload.chats)
    ]
    await asyncio.gather(*(chat(*script) for script in scripts))
    return reused / reusable


def measure(folder: Path, policy: Policy, workload: Workload) -> float:
    async def run(workers: list[WorkerAddress], access: StoreAccess) -> float:
        async with aclosing(Router(workers, access, RouterConfig(), policy=policy)) as router:
            while not router.ready:
                await asyncio.sleep(0.05)
            return await converse(router, workload)

    with ExitStack() as stack:
        store = stack.enter_context(closing(StoreServer(2 << 30, open_catalog(None))))
        access, config = StoreAccess((store.address,)), EngineConfig(folder, max_requests=16, device_sharers=WORKERS)
        servers = [
            stack.enter_context(closing(WorkerServer(str(n), "colocated", config, access))) for n in range(WORKERS)
        ]
        return asyncio.run(
            run([WorkerAddress(str(n), Role.COLOCATED, s.address) for n, s in enumerate(servers)], access)
        )


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    policies = {"baton": choose, "round_robin_with_store": round_robin(True), "round_robin": round_robin(False)}
    print(json.dumps({name: round(measure(DEMO_FOLDER, policy, Workload()), 3) for name, policy in policies.items()}))


if __name__ == "__main__":
    main()
