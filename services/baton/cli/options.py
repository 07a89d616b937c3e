"""Flags that several commands take."""

from pathlib import Path
from typing import Annotated, Any

import typer

from baton.client import Client
from baton.cluster.config import Dtype
from baton.cluster.groups import MAX_REQUESTS, WorkerGroup, merge_groups
from baton.router.policy import Role
from baton_workers.models.sharding import MAX_DEGREE


def option(name: str, help: str, **settings: Any) -> Any:
    """A flag that BATON_<NAME> can also set."""
    return typer.Option(f"--{name}", envvar=f"BATON_{name.upper().replace('-', '_')}", help=help, **settings)


def workers_option(role: Role, help: str) -> Any:
    return option(role, f"{help} May be repeated.", metavar="BACKEND[:N|:MIN-MAX]")


Server = Annotated[str, option("server", "A running server.", metavar="HOST:PORT")]
Prefill = Annotated[list[str] | None, workers_option(Role.PREFILL, "Workers that read prompts.")]
Decode = Annotated[list[str] | None, workers_option(Role.DECODE, "Workers that write answers.")]
Colocated = Annotated[list[str] | None, workers_option(Role.COLOCATED, "Workers that do both.")]
MaxRequests = Annotated[int, option("max-requests", "That one worker runs at once.", min=1, max=MAX_REQUESTS)]
WorkerMemory = Annotated[
    str | None, option("worker-memory", "For each worker. Default: an even share of its device.", metavar="SIZE")
]
TensorParallel = Annotated[int, option("tensor-parallel", "Devices that each worker spans.", min=1, max=MAX_DEGREE)]
Quantize = Annotated[str, option("quantize", "Round the weights as they load.", metavar="off|fp8")]
MaxContext = Annotated[int | None, option("max-context", "Tokens of prompt and answer. Default: all that fit.", min=2)]
DtypeOption = Annotated[Dtype, option("dtype", "Of weights and activations. Recurrent state is always float32.")]
Speculate = Annotated[str, option("speculate", "Speculative decoding.", metavar="auto|off|mtp:K|ngram:K")]
ClusterKey = Annotated[str | None, option("cluster-key", "For the store's and the workers' ports.", metavar="KEY")]
AllowUnauthenticated = Annotated[bool, option("allow-unauthenticated", "Go beyond loopback with no key or token.")]
TokenFile = Annotated[
    Path | None, option("token-file", "Holds Ray's token. Default: RAY_AUTH_TOKEN.", exists=True, dir_okay=False)
]
ApiKey = Annotated[str | None, option("api-key", "One of the server's API keys.", metavar="KEY")]
AdminKey = Annotated[str | None, option("admin-key", "The server's admin key.", metavar="KEY")]
Tls = Annotated[bool, option("tls", "The server uses TLS.")]
TlsCa = Annotated[
    Path | None, option("tls-ca", "Use TLS, and trust these certificates.", exists=True, dir_okay=False, metavar="FILE")
]


def connect(server: str, key: str | None, tls: bool, tls_ca: Path | None) -> Client:
    """BATON_API_KEY may be a server's own, which lists several keys. Any of them will do."""
    return Client(server, api_key=next(iter((key or "").split()), None), tls=tls_ca or tls)


def parse_groups(**by_role: list[str] | None) -> list[WorkerGroup]:
    given = [WorkerGroup.parse(Role(role), text) for role, texts in by_role.items() for text in texts or ()]
    return merge_groups(given)
