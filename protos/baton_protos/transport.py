"""gRPC settings for the links between Baton's own parts."""

import hmac
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import grpc

# The largest blob is 64 tokens of every layer's keys and values: 66 MB for a 405B Llama in float32.
MAX_INTERNAL_MESSAGE_BYTES = 256 << 20

# Without this, gRPC lets a second server share a taken port, and each gets half of the calls.
EXCLUSIVE_PORT = ("grpc.so_reuseport", 0)

INTERNAL_OPTIONS = (
    EXCLUSIVE_PORT,
    ("grpc.max_receive_message_length", MAX_INTERNAL_MESSAGE_BYTES),
    ("grpc.enable_http_proxy", 0),
    # Otherwise channels to one address share a connection, and parallel streams gain nothing.
    ("grpc.use_local_subchannel_pool", 1),
    ("grpc.max_reconnect_backoff_ms", 1000),
)

SILENCE_SECONDS = 2

# For a client that must soon notice a peer that is paused or cut off. gRPC answers pings outside Python, so a peer that
# is merely busy passes.
WATCHFUL_OPTIONS = (
    ("grpc.keepalive_time_ms", 500),
    ("grpc.keepalive_timeout_ms", SILENCE_SECONDS * 1000),
    ("grpc.http2.ping_timeout_ms", SILENCE_SECONDS * 1000),
    ("grpc.http2.max_pings_without_data", 0),
    ("grpc.min_reconnect_backoff_ms", SILENCE_SECONDS * 1000),  # Despite its name, the time allowed for connecting.
    ("grpc.initial_reconnect_backoff_ms", 100),
)
_ANY_PINGS = ("grpc.http2.max_ping_strikes", 0)

_KEY_HEADER = "baton-cluster-key"
_HEALTH_CHECK = "/grpc.health.v1.Health/Check"  # Not Watch, which would let anybody hold a stream open.


def join_address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def credentials(key: str | None) -> tuple[tuple[str, str], ...]:
    """The metadata that every call to a store or a worker carries."""
    return ((_KEY_HEADER, key),) if key else ()


class _KeyCheck(grpc.ServerInterceptor):
    def __init__(self, key: str) -> None:
        self._key = key.encode()

    def intercept_service(self, continuation: Callable[..., Any], handler_call_details: Any) -> Any:
        given = dict(handler_call_details.invocation_metadata).get(_KEY_HEADER, "")
        if handler_call_details.method == _HEALTH_CHECK or hmac.compare_digest(given.encode(), self._key):
            return continuation(handler_call_details)
        # As a stream, so that it is refused before any message is read.
        return grpc.stream_stream_rpc_method_handler(_refuse)


def _refuse(requests: object, context: grpc.ServicerContext) -> Any:
    context.abort(grpc.StatusCode.UNAUTHENTICATED, "this port needs the cluster's key")


def internal_server(host: str, threads: int, key: str | None = None, port: int = 0) -> tuple[grpc.Server, str]:
    """A server, not yet started, and its address. Port 0 is any free one. Raises RuntimeError if it cannot listen."""
    checks: list[grpc.ServerInterceptor] = [_KeyCheck(key)] if key else []
    server = grpc.server(ThreadPoolExecutor(threads), options=(*INTERNAL_OPTIONS, _ANY_PINGS), interceptors=checks)
    return server, join_address(host, server.add_insecure_port(join_address(host, port)))
