"""The public gRPC services, with health and reflection."""

from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import aclosing, asynccontextmanager
from typing import Any

import grpc
from grpc.aio import ServicerContext
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from baton.errors import BatonError
from baton.gateway.call import Call
from baton.gateway.core import Gateway
from baton.gateway.limits import MAX_REQUEST_BYTES
from baton.gateway.responses import Answers
from baton_protos.transport import EXCLUSIVE_PORT, join_address
from baton_protos.v1 import inference_pb2, inference_pb2_grpc
from baton_protos.v1.inference_pb2 import (
    ClusterStatus,
    CompleteResponse,
    DescribeModelRequest,
    DetokenizeResponse,
    DrainRequest,
    DrainResponse,
    GenerateRequest,
    ModelDescription,
    StatusRequest,
    TokenizeRequest,
    Tokens,
)
from baton_workers.errors import SetupError

_SERVICES = [service.full_name for service in inference_pb2.DESCRIPTOR.services_by_name.values()]
_OPTIONS = [
    EXCLUSIVE_PORT,
    ("grpc.max_receive_message_length", MAX_REQUEST_BYTES),
    # A stream is silent while it queues or prefills. By default, a client's keep-alive pings would then end it.
    ("grpc.http2.max_ping_strikes", 0),
    ("grpc.keepalive_permit_without_calls", 1),
]
_FLUSH_SECONDS = 1


class _Services(inference_pb2_grpc.InferenceServicer, inference_pb2_grpc.ClusterServicer):
    def __init__(self, gateway: Gateway) -> None:
        self._gateway = gateway

    async def Generate(self, request: GenerateRequest, context: ServicerContext) -> None:
        async with (
            self._serving("Generate", context) as call,
            aclosing(self._gateway.generate(request, call)) as responses,
        ):
            async for response in responses:
                await _sent(context.write(response))

    async def Complete(self, request: GenerateRequest, context: ServicerContext) -> CompleteResponse:
        answers = Answers()
        async with (
            self._serving("Complete", context) as call,
            aclosing(self._gateway.generate(request, call)) as responses,
        ):
            async for response in responses:
                answers.add(response)
        return CompleteResponse(answers=answers.finish())

    async def Tokenize(self, request: TokenizeRequest, context: ServicerContext) -> Tokens:
        async with self._serving("Tokenize", context):
            return Tokens(ids=await self._gateway.tokenize(request))

    async def Detokenize(self, request: Tokens, context: ServicerContext) -> DetokenizeResponse:
        async with self._serving("Detokenize", context):
            return DetokenizeResponse(text=await self._gateway.detokenize(request))

    async def DescribeModel(self, request: DescribeModelRequest, context: ServicerContext) -> ModelDescription:
        return self._gateway.describe_model()

    async def Status(self, request: StatusRequest, context: ServicerContext) -> ClusterStatus:
        return await self._gateway.status()

    async def Drain(self, request: DrainRequest, context: ServicerContext) -> DrainResponse:
        async with self._serving("Drain", context):
            await self._gateway.router.drain(request.worker_id)
        return DrainResponse()

    @asynccontextmanager
    async def _serving(self, method: str, context: ServicerContext) -> AsyncIterator[Call]:
        call = Call("grpc", method, _header(context.invocation_metadata(), "traceparent"))
        try:
            with self._gateway.serving(call):
                await _sent(context.send_initial_metadata((("x-request-id", call.id),)))
                yield call
        except BatonError as error:
            if not context.done():
                # Clients refuse large trailers, in which a byte that is not ASCII takes three.
                await context.abort(error.code, error.message.encode()[:2000].decode(errors="ignore"))


async def _sent(sending: Awaitable[None]) -> None:
    try:
        await sending
    except grpc.aio.InternalError:
        raise BatonError(grpc.StatusCode.CANCELLED, "the client has gone") from None


class _KeyCheck(grpc.aio.ServerInterceptor):
    def __init__(self, gateway: Gateway) -> None:
        self._gateway = gateway

    async def intercept_service(self, continuation: Callable[..., Any], handler_call_details: Any) -> Any:
        service, _, method = handler_call_details.method.lstrip("/").partition("/")
        authorization = _header(handler_call_details.invocation_metadata, "authorization")
        admin = service == "baton.v1.Cluster" and method != "Status"
        if service == health.SERVICE_NAME or not (refusal := self._gateway.keys.refusal(authorization, admin)):
            return await continuation(handler_call_details)
        self._gateway.outcomes["grpc", refusal.code.name] += 1

        async def refuse(requests: object, context: ServicerContext) -> None:
            await context.abort(refusal.code, refusal.message)

        return grpc.stream_stream_rpc_method_handler(refuse)  # As a stream, so that no message is read first.


def _header(metadata: Any, name: str) -> str:
    return next((value for key, value in metadata or () if key == name), "")


@asynccontextmanager
async def serving_grpc(gateway: Gateway, host: str, port: int) -> AsyncIterator[int]:
    """Gives the port that it took."""
    server = grpc.aio.server(options=_OPTIONS, interceptors=[_KeyCheck(gateway)])
    services, checks = _Services(gateway), health.aio.HealthServicer()
    inference_pb2_grpc.add_InferenceServicer_to_server(services, server)
    inference_pb2_grpc.add_ClusterServicer_to_server(services, server)
    health_pb2_grpc.add_HealthServicer_to_server(checks, server)
    reflection.enable_server_reflection([*_SERVICES, health.SERVICE_NAME, reflection.SERVICE_NAME], server)

    async def show_health() -> None:
        response = health_pb2.HealthCheckResponse
        for service in ("", *_SERVICES):
            await checks.set(service, response.SERVING if gateway.ready else response.NOT_SERVING)

    await show_health()
    gateway.router.on_readiness.append(show_health)
    gateway.on_finishing.append(show_health)
    address, config = join_address(host, port), gateway.config
    try:
        if config.tls_cert and config.tls_key:
            identity = grpc.ssl_server_credentials([(config.tls_key.read_bytes(), config.tls_cert.read_bytes())])
            port = server.add_secure_port(address, identity)
        else:
            port = server.add_insecure_port(address)
    except RuntimeError:
        cause = "--port, or a --tls-key that is neither RSA nor ECDSA" if config.tls_key else "--port"
        raise SetupError(f"cannot listen on {address} ({cause})") from None
    await server.start()
    try:
        yield port
    finally:
        await server.stop(grace=_FLUSH_SECONDS)
