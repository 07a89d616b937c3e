"""`baton generate` and `baton chat`"""

import os
import sys
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from typing import Annotated

import grpc
import typer
from rich.console import Console

from baton.cli.options import (
    ApiKey,
    Decode,
    DtypeOption,
    Prefill,
    Server,
    Speculate,
    Tls,
    TlsCa,
    connect,
    option,
    parse_groups,
)
from baton.cli.terminal import human_bytes, ready_cluster, say
from baton.client import DEFAULT_SERVER, Client, Prompt
from baton.cluster.config import ClusterConfig, Dtype
from baton.errors import BatonError, invalid
from baton.gateway.sampling import check_ranges
from baton.router.policy import Disaggregate
from baton_protos.v1.inference_pb2 import GenerateResponse, Sampling
from baton_workers.config import Speculation
from baton_workers.errors import SetupError

_INT32 = {"min": 0, "max": 2**31 - 1}
MaxTokens = Annotated[int | None, option("max-tokens", "Default: until the model stops.", **_INT32)]
Temperature = Annotated[float | None, option("temperature", "0 is greedy. Default: the model's.")]
TopP = Annotated[float | None, option("top-p", "Sample among the likeliest tokens that make up this share.")]
TopK = Annotated[int | None, option("top-k", "Sample among this many of the likeliest tokens.", **_INT32)]
Seed = Annotated[int | None, option("seed", "The same seed gives the same answer.", min=-(2**63), max=2**63 - 1)]
Stop = Annotated[list[str] | None, option("stop", "End the answer before this text. May be repeated.")]


def generate(
    context: typer.Context,
    prompt: Annotated[str, typer.Argument(help="What to ask; - reads standard input.")],
    model: Annotated[str | None, option("model", "Start a temporary cluster for this model.")] = None,
    server: Server = DEFAULT_SERVER,
    raw: Annotated[bool, option("raw", "Continue the text, with no chat template.")] = False,
    max_tokens: MaxTokens = None,
    temperature: Temperature = None,
    top_p: TopP = None,
    top_k: TopK = None,
    seed: Seed = None,
    stop: Stop = None,
    prefill: Prefill = None,
    decode: Decode = None,
    dtype: DtypeOption = Dtype.AUTO,
    speculate: Speculate = "auto",
    api_key: ApiKey = None,
    tls: Tls = False,
    tls_ca: TlsCa = None,
) -> None:
    """Stream one answer, then show its route and speed."""
    sampling = Sampling(max_tokens=max_tokens, temperature=temperature, top_p=top_p, top_k=top_k, seed=seed, stop=stop)
    check_ranges(sampling)
    text = _as_text(sys.stdin.buffer.read() if prompt == "-" else os.fsencode(prompt))
    if not text:
        raise invalid("the prompt is empty")

    def typed(name: str) -> bool:
        source = context.get_parameter_source(name)
        return source is not None and source.name == "COMMANDLINE"

    config = None
    if model and (typed("model") or not typed("server")):
        if typed("server"):
            raise SetupError("give --model or --server, not both")
        if unused := [name for name in ("api_key", "tls", "tls_ca") if typed(name)]:
            raise SetupError(f"--{unused[0].replace('_', '-')} goes with --server, not with --model")
        config = ClusterConfig(
            model,
            parse_groups(prefill=prefill, decode=decode),
            port=0,
            http_port=0,
            dtype=dtype,
            speculation=Speculation.parse(speculate),
            disaggregate=Disaggregate.ALWAYS,
            max_requests=1,
            dashboard=False,
        )
    elif unused := [name for name in ("prefill", "decode", "dtype", "speculate") if typed(name)]:
        raise SetupError(f"--{unused[0]} goes with --model: a running server has its own")

    with _temporary(config) if config else connect(server, api_key, tls, tls_ca) as client:
        as_chat = not raw and client.status().has_chat_template
        _stream(client, [{"role": "user", "content": text}] if as_chat else text, sampling)


def chat(
    server: Server = DEFAULT_SERVER,
    system: Annotated[str | None, option("system", "A system message.")] = None,
    max_tokens: MaxTokens = None,
    temperature: Temperature = None,
    top_p: TopP = None,
    top_k: TopK = None,
    seed: Seed = None,
    api_key: ApiKey = None,
    tls: Tls = False,
    tls_ca: TlsCa = None,
) -> None:
    """Talk with a running server. /clear starts again, Ctrl-C drops an answer, and Ctrl-D leaves."""
    sampling = Sampling(max_tokens=max_tokens, temperature=temperature, top_p=top_p, top_k=top_k, seed=seed)
    check_ranges(sampling)
    with suppress(ImportError):
        import readline  # noqa: F401 (gives `input` line editing and history)
    opening = [{"role": "system", "content": system}] if system else []
    messages = opening
    with connect(server, api_key, tls, tls_ca) as client:
        status = client.status()
        if not status.has_chat_template:
            raise invalid(f"{status.model} has no chat template; use `baton generate`")
        say(f"{status.model}. /clear starts again; Ctrl-D leaves.")
        for line in _lines():
            if line == "/clear":
                messages = opening
                continue
            try:
                asked = [*messages, {"role": "user", "content": _as_text(os.fsencode(line))}]
                messages = [*asked, {"role": "assistant", "content": _stream(client, asked, sampling)}]
            except KeyboardInterrupt:
                say("(dropped)")
            except BatonError as error:
                if error.code is grpc.StatusCode.UNAVAILABLE and not sys.stdin.isatty():
                    raise
                say(f"error: {error}")


def _lines() -> Iterator[str]:
    with suppress(EOFError):
        while True:
            if line := input("> " if sys.stdin.isatty() else "").strip():
                yield line


def _as_text(data: bytes) -> str:
    try:
        return data.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise invalid(f"the prompt is not UTF-8 (byte {error.start})") from None


@contextmanager
def _temporary(config: ClusterConfig) -> Iterator[Client]:
    with ready_cluster(config) as cluster, Client(cluster.address) as client:
        yield client


def _stream(client: Client, prompt: Prompt, sampling: Sampling) -> str:
    started, first_token, text = time.perf_counter(), 0.0, ""
    thinking = Console(stderr=True, style="dim", markup=False, highlight=False, emoji=False, soft_wrap=True)
    try:
        with closing(client.stream(prompt, sampling)) as responses:
            for response in responses:
                first_token = first_token or time.perf_counter()
                if response.reasoning:
                    thinking.print(response.reasoning, end="")
                text += response.text
                print(response.text, end="", flush=True)
    finally:
        if text:
            print(flush=True)
    say(_summary(response, first_token - started, time.perf_counter() - first_token))
    return text


def _summary(last: GenerateResponse, first_token_seconds: float, decode_seconds: float) -> str:
    route, usage = last.route, last.usage
    stops = [route.prefill_worker, *(["state store"] if route.handoff_bytes else []), *route.decode_workers]
    kinds = ", ".join(f"{name} {human_bytes(size)}" for name, size in sorted(route.handoff_bytes_by_kind.items()))
    speed = f"first token after {1000 * first_token_seconds:.0f} ms"
    if usage.completion_tokens > 1:
        speed += f", then {(usage.completion_tokens - 1) / decode_seconds:.1f} tokens/s"
    drafts = f"; {usage.accepted_tokens} of {usage.drafted_tokens} drafts accepted" if usage.drafted_tokens else ""
    return (
        f"\nroute     {' → '.join(dict.fromkeys(stops))}"
        f"\nhand-off  {f'{human_bytes(route.handoff_bytes)}: {kinds}' if kinds else 'none'}"
        f"\ntokens    {usage.prompt_tokens} in, {usage.completion_tokens} out ({last.finish_reason}){drafts}"
        f"\nspeed     {speed}"
    )
