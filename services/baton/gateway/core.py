"""The way of a request, whatever protocol it came by: check, tokenise, route, detokenise, parse."""

import asyncio
from collections import Counter
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import aclosing, contextmanager, suppress
from typing import TypeVar

import grpc

from baton.errors import BatonError, invalid, unavailable
from baton.gateway.access import Keys
from baton.gateway.answer import Answer
from baton.gateway.call import Call
from baton.gateway.config import GatewayConfig
from baton.gateway.grammar import may_need_grammar
from baton.gateway.limits import MAX_ANSWERS, MAX_LABEL_CHARACTERS, MAX_N, check_length
from baton.gateway.preparation import Prepared, Preparer
from baton.gateway.sampling import for_answer
from baton.gateway.served_model import ServedModel
from baton.router.order import Order
from baton.router.router import Router
from baton_protos.v1.inference_pb2 import (
    ClusterStatus,
    GenerateRequest,
    GenerateResponse,
    ModelDescription,
    Route,
    TokenizeRequest,
    Tokens,
)

Responses = AsyncGenerator[GenerateResponse, None]
_Result = TypeVar("_Result")

# Large requests, and those with a grammar to compile, queue for threads of their own. Others never wait behind them.
_LARGE_BYTES = 128 << 10
_THREADS = {"small": 4, "large": 2, "grammar": 4}


class Gateway:
    """Methods raise BatonError."""

    def __init__(self, model: ServedModel, router: Router, config: GatewayConfig) -> None:
        self.model, self.router, self.config = model, router, config
        self.names = config.served_model_names or (model.name,)
        self.keys = Keys(config)
        self.streams = 0  # Answers in progress.
        self.outcomes = Counter[tuple[str, str]]()  # Of calls, by protocol and the name of their gRPC status.
        self.on_finishing: list[Callable[[], Awaitable[None]]] = []
        self._preparer = Preparer(model, config)
        self._lanes = {lane: ThreadPoolExecutor(threads, f"{lane}-requests") for lane, threads in _THREADS.items()}
        self._finishing, self._calls, self._idle = False, 0, asyncio.Event()

    @property
    def ready(self) -> bool:
        return self.router.ready and not self._finishing

    async def finish(self, grace_seconds: float) -> None:
        """Fails health checks and refuses calls from now on. Returns when the open calls have ended, or time is up."""
        self._finishing = True
        for listener in self.on_finishing:
            await listener()
        if self._calls:
            self._idle.clear()
            with suppress(TimeoutError):
                await asyncio.wait_for(self._idle.wait(), grace_seconds)

    @contextmanager
    def serving(self, call: Call) -> Iterator[None]:
        """Goes around all of a call, from reading it to its last byte. Only BatonError and cancellation come out."""
        status = grpc.StatusCode.CANCELLED
        self._calls += 1
        try:
            if self._finishing:
                raise unavailable("the server is shutting down")
            yield
            status = grpc.StatusCode.OK
        except BatonError as error:
            status = error.code
            raise
        except Exception as error:
            status = grpc.StatusCode.INTERNAL
            call.log_bug(error)
            raise BatonError(status, f"the gateway failed; its log has the cause, under request {call.id}") from None
        finally:
            self._calls -= 1
            if not self._calls:
                self._idle.set()
            self.outcomes[call.protocol, status.name] += 1
            call.log_end(status.name)

    async def off_loop(self, size_bytes: int, work: Callable[[], _Result], grammar: bool = False) -> _Result:
        lane = "large" if size_bytes > _LARGE_BYTES else "grammar" if grammar else "small"
        return await asyncio.get_running_loop().run_in_executor(self._lanes[lane], work)

    async def generate(self, request: GenerateRequest, call: Call) -> Responses:
        """Closing the generator frees all that the request holds."""
        n, context = request.n or 1, self.router.max_context
        count = n * (len(request.batch.prompts) + len(request.batch.tokens) or 1)
        self._admit(request, count)
        if not context:
            raise unavailable("the model is still loading")
        self.streams += count
        try:
            prompts = await self.off_loop(
                request.ByteSize(), lambda: self._preparer.prepare(request, context), may_need_grammar(request)
            )
            call.prompt_lengths = [len(prompt.tokens) for prompt in prompts]
            answers = [self._answer(request, call, prompts[index // n], index, count) for index in range(count)]
            async with aclosing(answers[0] if count == 1 else _interleaved(answers)) as responses:
                async for response in responses:
                    yield response
        finally:
            self.streams -= count

    async def tokenize(self, request: TokenizeRequest) -> list[int]:
        return await self.off_loop(request.ByteSize(), lambda: self._preparer.tokenize(request))

    async def detokenize(self, tokens: Tokens) -> str:
        return await self.off_loop(tokens.ByteSize(), lambda: self._preparer.detokenize(tokens.ids))

    def describe_model(self) -> ModelDescription:
        model = self.model
        return ModelDescription(
            names=self.names,
            max_context=self.router.max_context,
            vocab_size=model.vocab_size,
            has_tokenizer=bool(model.vocabulary),
            has_chat_template=bool(model.vocabulary and model.vocabulary.template),
            stop_token_ids=sorted(model.stop_tokens),
            defaults=model.defaults,
            tool_parser=self._preparer.call_format,
            parses_reasoning=self._preparer.parses_reasoning,
        )

    async def status(self) -> ClusterStatus:
        status = await self.router.status()
        status.model, status.has_chat_template = self.names[0], self.describe_model().has_chat_template
        status.ready = self.ready
        return status

    def _admit(self, request: GenerateRequest, count: int) -> None:
        check_length("request_id", request.request_id, MAX_LABEL_CHARACTERS)
        check_length("cache_salt", request.cache_salt, MAX_LABEL_CHARACTERS)
        if not 0 <= request.n <= MAX_N:
            raise invalid(f"n must be from 1 to {MAX_N}, not {request.n}")
        if count > (most := min(MAX_ANSWERS, self.config.max_streams)):
            raise invalid(f"the request asks for {count} answers; the limit is {most}")
        if self.streams + count > self.config.max_streams:
            message = f"the server is at its limit of {self.config.max_streams} streams; try again later"
            raise BatonError(grpc.StatusCode.RESOURCE_EXHAUSTED, message)

    async def _answer(
        self, request: GenerateRequest, call: Call, prompt: Prepared, index: int, count: int
    ) -> Responses:
        repeat = index % (request.n or 1)
        order = Order(
            call.id if count == 1 else f"{call.id}-{index}",
            prompt.tokens,
            for_answer(prompt.sampler, repeat),
            prompt.boundaries,
            request.cache_salt,
            call.traceparent,
        )
        answer, route = Answer(request, prompt.tokens, self.model.vocabulary, prompt.parser(), index), Route()
        try:
            async with aclosing(self.router.run(order, route)) as reports:
                async for progress in reports:
                    if (response := answer.add(progress)).finish_reason:
                        break
                    yield response
                else:
                    raise BatonError(grpc.StatusCode.INTERNAL, "the answer broke off")
        finally:
            call.count(answer.usage, new_prompt=not repeat)
        # Only now, so that a worker does not go on past a stop string while a slow client reads.
        response.id = call.id
        response.route.CopyFrom(route)
        yield response


async def _interleaved(answers: Sequence[Responses]) -> Responses:
    """The first failure ends them all. Each waits for the reader, so a slow one holds a message for each."""
    queue = asyncio.Queue[GenerateResponse | Exception](1)

    async def forward(answer: Responses) -> None:
        try:
            async with aclosing(answer):
                async for response in answer:
                    await queue.put(response)
        except Exception as error:
            await queue.put(error)

    tasks, unfinished = [asyncio.create_task(forward(answer)) for answer in answers], len(answers)
    try:
        while unfinished:
            if isinstance(item := await queue.get(), Exception):
                raise item
            unfinished -= bool(item.finish_reason)
            yield item
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)
