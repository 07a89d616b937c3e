"""gRPC settings for the links between Baton's own parts."""

from concurrent.futures import ThreadPoolExecutor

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


def join_address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def internal_server(host: str, threads: int) -> tuple[grpc.Server, str]:
    """A server on a free port, not yet started, and its address."""
    server = grpc.server(ThreadPoolExecutor(threads), options=INTERNAL_OPTIONS)
    return server, join_address(host, server.add_insecure_port(join_address(host, 0)))
