"""The public gRPC services, with health and reflection."""

from collections.abc import AsyncIterator
from contextlib import aclosing, asynccontextmanager

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from baton.errors import BatonError
from baton.gateway.core import MAX_REQUEST_BYTES, Gateway
from baton.gateway.responses import Answers
from baton_protos.transport import EXCLUSIVE_PORT, join_address
from baton_protos.v1 import inference_pb2, inference_pb2_grpc
from baton_protos.v1.inference_pb2 import ClusterStatus, GenerateRequest, GenerateResponse, StatusRequest
from baton_workers.errors import SetupError

_SERVICES = [service.full_name for service in inference_pb2.DESCRIPTOR.services_by_name.values()]
_OPTIONS = [
    EXCLUSIVE_PORT,
    ("grpc.max_receive_message_length", MAX_REQUEST_BYTES),
    # A stream is silent while it queues or prefills. By default, a client's keep-alive pings would then end it.
    ("grpc.http2.max_ping_strikes", 0),
    ("grpc.keepalive_permit_without_calls", 1),
]


class _Services(inference_pb2_grpc.InferenceServicer, inference_pb2_grpc.ClusterServicer):
    def __init__(self, gateway: Gateway) -> None:
        self._gateway = gateway

    async def Generate(
        self, request: GenerateRequest, context: grpc.aio.ServicerContext[GenerateRequest, GenerateResponse]
    ) -> None:
        try:
            async with aclosing(self._gateway.generate(request)) as responses:
                async for response in responses:
                    await context.write(response)
        except BatonError as error:
            await context.abort(error.code, error.message[:2000])  # Clients refuse large trailers.

    async def Complete(
        self, request: GenerateRequest, context: grpc.aio.ServicerContext
    ) -> inference_pb2.CompleteResponse:
        answers = Answers()
        try:
            async with aclosing(self._gateway.generate(request)) as responses:
                async for response in responses:
                    answers.add(response)
        except BatonError as error:
            await context.abort(error.code, error.message[:2000])
        return inference_pb2.CompleteResponse(answers=answers.finish())

    async def Drain(
        self, request: inference_pb2.DrainRequest, context: grpc.aio.ServicerContext
    ) -> inference_pb2.DrainResponse:
        try:
            await self._gateway.router.drain(request.worker_id)
        except BatonError as error:
            await context.abort(error.code, error.message[:2000])
        return inference_pb2.DrainResponse()

    async def Status(self, request: StatusRequest, context: grpc.aio.ServicerContext) -> ClusterStatus:
        return await self._gateway.status()


@asynccontextmanager
async def serving_grpc(gateway: Gateway, host: str, port: int) -> AsyncIterator[int]:
    """Gives the port that it took."""
    server, services, checks = grpc.aio.server(options=_OPTIONS), _Services(gateway), health.aio.HealthServicer()
    inference_pb2_grpc.add_InferenceServicer_to_server(services, server)
    inference_pb2_grpc.add_ClusterServicer_to_server(services, server)
    health_pb2_grpc.add_HealthServicer_to_server(checks, server)
    reflection.enable_server_reflection([*_SERVICES, health.SERVICE_NAME, reflection.SERVICE_NAME], server)

    async def show_health() -> None:
        response = health_pb2.HealthCheckResponse
        for service in ("", *_SERVICES):
            await checks.set(service, response.SERVING if gateway.router.ready else response.NOT_SERVING)

    await show_health()
    gateway.router.on_readiness.append(show_health)
    try:
        port = server.add_insecure_port(join_address(host, port))
    except RuntimeError:
        raise SetupError(f"cannot listen on {join_address(host, port)} (--port)") from None
    await server.start()
    try:
        yield port
    finally:
        await server.stop(grace=None)
