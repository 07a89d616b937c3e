"""Clients of the gRPC API, blocking and asynchronous."""

from collections.abc import AsyncGenerator, Generator, Iterator, Mapping, Sequence
from contextlib import contextmanager
from os import PathLike
from pathlib import Path
from typing import Any, Self, cast

import grpc

from baton.errors import BatonError, invalid
from baton_protos.v1.inference_pb2 import (
    Batch,
    Chat,
    ClusterStatus,
    DescribeModelRequest,
    DrainRequest,
    GenerateRequest,
    GenerateResponse,
    Message,
    ModelDescription,
    Sampling,
    StatusRequest,
    TokenizeRequest,
    Tokens,
)
from baton_protos.v1.inference_pb2_grpc import ClusterStub, InferenceStub

DEFAULT_SERVER = "127.0.0.1:50051"

Prompt = str | Sequence[int] | Sequence[Mapping[str, Any]] | Chat | Batch
"""Text to continue, token ids, chat messages with the fields of `Message`, a whole `Chat`, or a `Batch` of prompts."""

Tls = bool | str | PathLike[str]
"""True trusts the usual authorities; a path, the certificates in that PEM file."""

# A reader that has fallen behind gets many tokens, with their log-probabilities, in one message.
_OPTIONS = [("grpc.max_receive_message_length", -1)]
_LOOPBACK = ("127.", "localhost:", "[::1]:")


class _Connection:
    """What the two clients share. `channels` is grpc or grpc.aio."""

    def __init__(self, channels: Any, server: str, api_key: str | None, tls: Tls) -> None:
        if api_key and not (api_key.isascii() and api_key.isprintable()):
            raise invalid("the API key must be printable ASCII")
        # A proxy named in the environment cannot reach this machine's loopback.
        options = [*_OPTIONS, ("grpc.enable_http_proxy", int(not server.startswith(_LOOPBACK)))]
        if tls:
            self._channel = channels.secure_channel(server, _trusting(tls), options)
        else:
            self._channel = channels.insecure_channel(server, options)
        self._server = server
        self._metadata = (("authorization", f"Bearer {api_key}"),) if api_key else ()
        self._inference, self._cluster = InferenceStub(self._channel), ClusterStub(self._channel)

    @contextmanager
    def _calling(self, method: Any, request: object, timeout: float | None) -> Iterator[Any]:
        try:
            yield method(request, timeout=timeout, metadata=self._metadata)
        except grpc.RpcError as error:
            code, message = error.code(), error.details() or error.code().name
            if code is grpc.StatusCode.UNAVAILABLE:
                message = f"the server at {self._server} is unavailable: {message}"
            raise BatonError(code, message) from None


class Client(_Connection):
    """Methods raise BatonError. A `timeout` is in seconds, for the whole call."""

    def __init__(self, server: str = DEFAULT_SERVER, *, api_key: str | None = None, tls: Tls = False) -> None:
        super().__init__(grpc, server, api_key, tls)

    def stream(
        self,
        prompt: Prompt,
        sampling: Sampling | None = None,
        *,
        n: int = 1,
        cache_salt: str = "",
        timeout: float | None = None,
    ) -> Generator[GenerateResponse, None, None]:
        """The answers as they come. Closing the generator cancels the request."""
        with self._calling(self._inference.Generate, _request(prompt, sampling, n, cache_salt), timeout) as call:
            try:
                yield from call
            finally:
                call.cancel()

    def complete(
        self,
        prompt: Prompt,
        sampling: Sampling | None = None,
        *,
        n: int = 1,
        cache_salt: str = "",
        timeout: float | None = None,
    ) -> list[GenerateResponse]:
        """Each answer, `n` for a prompt, as one message."""
        return list(self._call(self._inference.Complete, _request(prompt, sampling, n, cache_salt), timeout).answers)

    def generate(
        self, prompt: Prompt, sampling: Sampling | None = None, *, cache_salt: str = "", timeout: float | None = None
    ) -> GenerateResponse:
        """The whole answer as one message."""
        return self.complete(prompt, sampling, cache_salt=cache_salt, timeout=timeout)[0]

    def tokenize(self, prompt: Prompt, *, timeout: float | None = None) -> list[int]:
        return list(self._call(self._inference.Tokenize, TokenizeRequest(**_input(prompt)), timeout).ids)

    def detokenize(self, tokens: Sequence[int], *, timeout: float | None = None) -> str:
        return self._call(self._inference.Detokenize, Tokens(ids=tokens), timeout).text

    def describe_model(self, *, timeout: float | None = 10) -> ModelDescription:
        return self._call(self._inference.DescribeModel, DescribeModelRequest(), timeout)

    def status(self, *, timeout: float | None = 10) -> ClusterStatus:
        return self._call(self._cluster.Status, StatusRequest(), timeout)

    def drain(self, worker_id: str, *, timeout: float | None = None) -> None:
        """Returns once the worker has no requests. The client's key must be the admin key, if the server has keys."""
        self._call(self._cluster.Drain, DrainRequest(worker_id=worker_id), timeout)

    def close(self) -> None:
        self._channel.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _call(self, method: Any, request: object, timeout: float | None) -> Any:
        with self._calling(method, request, timeout) as response:
            return response


class AsyncClient(_Connection):
    """Client, for asyncio. Make it inside the event loop that will use it."""

    def __init__(self, server: str = DEFAULT_SERVER, *, api_key: str | None = None, tls: Tls = False) -> None:
        super().__init__(grpc.aio, server, api_key, tls)

    async def stream(
        self,
        prompt: Prompt,
        sampling: Sampling | None = None,
        *,
        n: int = 1,
        cache_salt: str = "",
        timeout: float | None = None,
    ) -> AsyncGenerator[GenerateResponse, None]:
        with self._calling(self._inference.Generate, _request(prompt, sampling, n, cache_salt), timeout) as call:
            try:
                async for response in call:
                    yield response
            finally:
                call.cancel()

    async def complete(
        self,
        prompt: Prompt,
        sampling: Sampling | None = None,
        *,
        n: int = 1,
        cache_salt: str = "",
        timeout: float | None = None,
    ) -> list[GenerateResponse]:
        response = await self._call(self._inference.Complete, _request(prompt, sampling, n, cache_salt), timeout)
        return list(response.answers)

    async def generate(
        self, prompt: Prompt, sampling: Sampling | None = None, *, cache_salt: str = "", timeout: float | None = None
    ) -> GenerateResponse:
        return (await self.complete(prompt, sampling, cache_salt=cache_salt, timeout=timeout))[0]

    async def tokenize(self, prompt: Prompt, *, timeout: float | None = None) -> list[int]:
        return list((await self._call(self._inference.Tokenize, TokenizeRequest(**_input(prompt)), timeout)).ids)

    async def detokenize(self, tokens: Sequence[int], *, timeout: float | None = None) -> str:
        return (await self._call(self._inference.Detokenize, Tokens(ids=tokens), timeout)).text

    async def describe_model(self, *, timeout: float | None = 10) -> ModelDescription:
        return await self._call(self._inference.DescribeModel, DescribeModelRequest(), timeout)

    async def status(self, *, timeout: float | None = 10) -> ClusterStatus:
        return await self._call(self._cluster.Status, StatusRequest(), timeout)

    async def drain(self, worker_id: str, *, timeout: float | None = None) -> None:
        await self._call(self._cluster.Drain, DrainRequest(worker_id=worker_id), timeout)

    async def close(self) -> None:
        await self._channel.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()

    async def _call(self, method: Any, request: object, timeout: float | None) -> Any:
        with self._calling(method, request, timeout) as call:
            return await call


def _trusting(tls: Tls) -> grpc.ChannelCredentials:
    try:
        return grpc.ssl_channel_credentials(None if isinstance(tls, bool) else Path(tls).read_bytes())
    except OSError as error:
        raise invalid(f"cannot read the certificates in {tls}: {error.strerror}") from None


def _input(prompt: Prompt) -> dict[str, Any]:
    if isinstance(prompt, str):
        return {"prompt": prompt}
    if isinstance(prompt, Chat):
        return {"chat": prompt}
    if isinstance(prompt, Batch):
        return {"batch": prompt}
    if len(prompt) and isinstance(prompt[0], Mapping):
        return {"chat": Chat(messages=[Message(**message) for message in cast(Sequence[Mapping[str, Any]], prompt)])}
    return {"tokens": Tokens(ids=cast(Sequence[int], prompt))}


def _request(prompt: Prompt, sampling: Sampling | None, n: int, cache_salt: str) -> GenerateRequest:
    return GenerateRequest(**_input(prompt), sampling=sampling, n=n, cache_salt=cache_salt)
