"""Baton, over its own API."""

import time
from collections.abc import Iterator
from contextlib import aclosing, contextmanager

import grpc

from baton.bench.server import Answer, Description, Failure, Question
from baton.client import AsyncClient, Tls
from baton.errors import BatonError
from baton_protos.v1.inference_pb2 import Sampling


class GrpcServer:
    protocol, plain = "grpc", False

    def __init__(self, address: str, api_key: str | None, tls: Tls) -> None:
        self.address, self._client = address, AsyncClient(address, api_key=api_key, tls=tls)

    async def describe(self) -> Description:
        with _as_failure():
            model = await self._client.describe_model(timeout=None)
        if not model.max_context:
            raise Failure("UNAVAILABLE", f"the server at {self.address} is still loading its model")
        return Description(model.names[0], model.max_context)

    async def try_out(self, question: Question) -> Answer:
        return await self.ask(question)

    async def ask(self, question: Question) -> Answer:
        sampling = Sampling(
            max_tokens=question.output_tokens, temperature=question.temperature, seed=question.seed, ignore_eos=True
        )
        answer = Answer()
        with _as_failure():
            async with aclosing(self._client.stream(question.prompt, sampling, cache_salt=question.cache_salt)) as call:
                async for response in call:
                    if response.token_ids:
                        answer.times.append(time.perf_counter())
                        answer.counts.append(len(response.token_ids))
                        answer.token_ids.extend(response.token_ids)
                    answer.texts.append(response.reasoning + response.text)
                    if response.finish_reason:
                        answer.prompt_tokens = response.usage.prompt_tokens
                        answer.cached_tokens = response.usage.cached_tokens
        return answer

    async def aclose(self) -> None:
        await self._client.close()


@contextmanager
def _as_failure() -> Iterator[None]:
    try:
        yield
    except BatonError as error:
        raise Failure(error.code.name, error.message, error.code is grpc.StatusCode.INVALID_ARGUMENT) from None
