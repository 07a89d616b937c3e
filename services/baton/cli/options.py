"""Flags that several commands take."""

from typing import Annotated, Any

import typer

from baton.cluster.config import Dtype, WorkerGroup
from baton.router.policy import Role

MAX_REQUESTS = 4096


def option(name: str, help: str, **settings: Any) -> Any:
    """A flag that BATON_<NAME> can also set."""
    return typer.Option(f"--{name}", envvar=f"BATON_{name.upper().replace('-', '_')}", help=help, **settings)


def workers_option(role: Role, help: str) -> Any:
    return option(role, f"{help} May be repeated.", metavar="BACKEND[:N]")


Server = Annotated[str, option("server", "A running server.", metavar="HOST:PORT")]
Prefill = Annotated[list[str] | None, workers_option(Role.PREFILL, "Workers that read prompts.")]
Decode = Annotated[list[str] | None, workers_option(Role.DECODE, "Workers that write answers.")]
Colocated = Annotated[list[str] | None, workers_option(Role.COLOCATED, "Workers that do both.")]
MaxRequests = Annotated[int, option("max-requests", "That one worker runs at once.", min=1, max=MAX_REQUESTS)]
WorkerMemory = Annotated[
    str | None, option("worker-memory", "For each worker. Default: an even share of its device.", metavar="SIZE")
]
DtypeOption = Annotated[Dtype, option("dtype", "Of weights and activations. Recurrent state is always float32.")]
Speculate = Annotated[str, option("speculate", "Speculative decoding.", metavar="auto|off|mtp:K|ngram:K")]


def parse_groups(**by_role: list[str] | None) -> list[WorkerGroup]:
    return [WorkerGroup.parse(Role(role), text) for role, texts in by_role.items() for text in texts or ()]
