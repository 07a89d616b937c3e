"""Sends a workload. Under a rate, a conversation starts when it is due, whatever has become of the earlier ones."""

import asyncio
import secrets
import time
import zlib
from collections.abc import Awaitable, Iterator
from functools import partial
from typing import TypeVar

from baton.bench.server import Failure, Question, Server
from baton.bench.summary import Record
from baton.bench.workload import Conversation, History, Wording, Workload, arrivals, conversations

_Result = TypeVar("_Result")


async def within(seconds: float, work: Awaitable[_Result]) -> _Result:
    try:
        async with asyncio.timeout(seconds):
            return await work
    except TimeoutError:
        raise Failure("TIMEOUT", f"the server had not answered in full after {seconds:g} s") from None


class Load:
    """`records` grows as requests end, and keeps what it has if `run` is cancelled."""

    def __init__(self, server: Server, workload: Workload, wording: Wording, timeout: float) -> None:
        self.workload, self.in_flight = workload, 0
        self.records: list[Record] = []
        self._server, self._wording, self._timeout = server, wording, timeout
        self._salt = secrets.token_hex(16)  # Or a second run with one seed would find all its prompts cached.
        self._started = 0.0

    async def run(self) -> None:
        workload, waiting = self.workload, conversations(self.workload)
        self._started = time.perf_counter()
        async with asyncio.TaskGroup() as group:
            if workload.rate:
                starts = arrivals(workload.rate / workload.turns, workload.seed)
                for conversation, due in zip(waiting, starts, strict=False):
                    await asyncio.sleep(due - self._now())
                    group.create_task(self._converse(conversation, due))
            else:
                for _ in range(workload.concurrency or 1):
                    group.create_task(self._one_after_another(waiting))

    def _now(self) -> float:
        return time.perf_counter() - self._started

    async def _one_after_another(self, waiting: Iterator[Conversation]) -> None:
        for conversation in waiting:
            await self._converse(conversation, self._now())

    async def _converse(self, conversation: Conversation, due: float) -> None:
        workload = self.workload
        history = History(workload, self._wording, conversation.prefix_seed)
        for number, turn in enumerate(conversation.turns):
            seed = zlib.crc32(turn.seed.encode()) >> 1  # Some servers take only 31 bits.
            question = Question(history.ask(turn), turn.output_tokens, workload.temperature, seed, self._salt)
            if (early := due - self._now()) > 0:
                await asyncio.sleep(early)
            record = partial(Record, conversation.number, number, due, self._now())
            self.in_flight += 1
            try:
                answer = await within(self._timeout, self._server.ask(question))
            except Failure as failure:
                left = len(conversation.turns) - number - 1
                self.records.append(
                    record(self._now(), error=failure.kind, message=failure.message, abandoned_turns=left)
                )
                return
            except asyncio.CancelledError:
                self.records.append(record(self._now(), error="INTERRUPTED", message="the run was stopped"))
                raise
            finally:
                self.in_flight -= 1
            ended = self._now()
            self.records.append(
                record(
                    ended,
                    times=[moment - self._started for moment in answer.times],
                    counts=answer.counts,
                    prompt_tokens=answer.prompt_tokens,
                    cached_tokens=answer.cached_tokens,
                    counts_estimated=answer.counts_estimated,
                    cut_short=sum(answer.counts) < turn.output_tokens,
                )
            )
            history.hear(answer.token_ids, "".join(answer.texts))
            due = ended + workload.think_seconds
