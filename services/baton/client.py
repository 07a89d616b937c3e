"""Clients of the gRPC API, blocking and asynchronous."""

from collections.abc import AsyncGenerator, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Self, cast

import grpc

from baton.errors import BatonError
from baton_protos.v1.inference_pb2 import (
    Chat,
    ClusterStatus,
    GenerateRequest,
    GenerateResponse,
    Message,
    Sampling,
    StatusRequest,
    Tokens,
)
from baton_protos.v1.inference_pb2_grpc import ClusterStub, InferenceStub

DEFAULT_SERVER = "127.0.0.1:50051"

Prompt = str | Sequence[int] | Sequence[Mapping[str, str]]
"""Text to continue, token ids, or chat messages, each with a `role` and a `content`."""

# A reader that has fallen behind gets many tokens, with their log-probabilities, in one message.
_OPTIONS = [("grpc.max_receive_message_length", -1)]
_LOOPBACK = ("127.", "localhost:", "[::1]:")


class Client:
    """Methods raise BatonError. A `timeout` is in seconds, for the whole call."""

    def __init__(self, server: str = DEFAULT_SERVER) -> None:
        self._server = server
        self._channel = grpc.insecure_channel(server, _options(server))

    def stream(
        self, prompt: Prompt, sampling: Sampling | None = None, *, timeout: float | None = None
    ) -> Generator[GenerateResponse, None, None]:
        """The answer as it comes. Closing the generator cancels the request."""
        call = InferenceStub(self._channel).Generate(_request(prompt, sampling), timeout=timeout)
        try:
            with _translated(self._server):
                yield from call
        finally:
            call.cancel()

    def generate(
        self, prompt: Prompt, sampling: Sampling | None = None, *, timeout: float | None = None
    ) -> GenerateResponse:
        """The whole answer as one message."""
        return _joined(self.stream(prompt, sampling, timeout=timeout))

    def status(self, *, timeout: float | None = 10) -> ClusterStatus:
        with _translated(self._server):
            return ClusterStub(self._channel).Status(StatusRequest(), timeout=timeout)

    def close(self) -> None:
        self._channel.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


class AsyncClient:
    """Client, for asyncio. Make it inside the event loop that will use it."""

    def __init__(self, server: str = DEFAULT_SERVER) -> None:
        self._server = server
        self._channel = grpc.aio.insecure_channel(server, _options(server))

    async def stream(
        self, prompt: Prompt, sampling: Sampling | None = None, *, timeout: float | None = None
    ) -> AsyncGenerator[GenerateResponse, None]:
        call = InferenceStub(self._channel).Generate(_request(prompt, sampling), timeout=timeout)
        try:
            with _translated(self._server):
                async for response in call:
                    yield response
        finally:
            call.cancel()

    async def generate(
        self, prompt: Prompt, sampling: Sampling | None = None, *, timeout: float | None = None
    ) -> GenerateResponse:
        return _joined([response async for response in self.stream(prompt, sampling, timeout=timeout)])

    async def status(self, *, timeout: float | None = 10) -> ClusterStatus:
        with _translated(self._server):
            return await ClusterStub(self._channel).Status(StatusRequest(), timeout=timeout)

    async def close(self) -> None:
        await self._channel.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()


def _options(server: str) -> list[tuple[str, int]]:
    """A proxy named in the environment cannot reach this machine's loopback."""
    return [*_OPTIONS, ("grpc.enable_http_proxy", int(not server.startswith(_LOOPBACK)))]


def _request(prompt: Prompt, sampling: Sampling | None) -> GenerateRequest:
    if isinstance(prompt, str):
        return GenerateRequest(prompt=prompt, sampling=sampling)
    if len(prompt) and isinstance(prompt[0], Mapping):
        messages = [Message(**message) for message in cast(Sequence[Mapping[str, str]], prompt)]
        return GenerateRequest(chat=Chat(messages=messages), sampling=sampling)
    return GenerateRequest(tokens=Tokens(ids=cast(Sequence[int], prompt)), sampling=sampling)


def _joined(responses: Iterable[GenerateResponse]) -> GenerateResponse:
    whole, texts = GenerateResponse(), []
    for response in responses:
        whole.MergeFrom(response)
        texts.append(response.text)
    whole.text = "".join(texts)
    return whole


@contextmanager
def _translated(server: str) -> Iterator[None]:
    try:
        yield
    except grpc.RpcError as error:
        code, message = error.code(), error.details() or error.code().name
        if code is grpc.StatusCode.UNAVAILABLE:
            message = f"the server at {server} is unavailable: {message}"
        raise BatonError(code, message) from None
