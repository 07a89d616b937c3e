"""`baton bench`"""

import asyncio
import json
import math
import os
from collections.abc import Callable
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.console import Console

from baton.bench.server import Server as Target
from baton.bench.workload import Form, Length, Workload
from baton.cli.options import ApiKey, Server, Tls, TlsCa, option
from baton.client import DEFAULT_SERVER
from baton_workers.errors import SetupError

_MAX_REQUESTS = 1_000_000
_MAX_TOKENS = 1 << 22
_DAY_SECONDS = 86_400
_PLOT_FORMATS = (".png", ".svg", ".pdf")
_DEFAULT_CONCURRENCY = 4
_DEFAULT_ROUNDS = 4
_DEFAULT_SECONDS = 30


def _real(name: str, help: str, least: float, most: float) -> Any:
    def check(value: float | None) -> float | None:
        if value is not None and math.isnan(value):  # Older releases of typer find it within any range.
            raise typer.BadParameter("it is not a number.")
        return value

    return option(name, help, min=least, max=most, callback=check)


def _length(name: str, help: str, default: int) -> Any:
    return option(name, f"{help} Default: {default}, or less to fit the context.", min=1, max=_MAX_TOKENS)


def bench(
    context: typer.Context,
    server: Server = DEFAULT_SERVER,
    url: Annotated[str | None, option("url", "Instead, any OpenAI-compatible server.", metavar="URL")] = None,
    model: Annotated[str | None, option("model", "With --url. Default: the first that the server lists.")] = None,
    rate: Annotated[float | None, _real("rate", "Poisson arrivals, in requests a second.", 0.001, 100_000)] = None,
    concurrency: Annotated[
        int | None, option("concurrency", "Instead, this many conversations at a time. Default: 4.", min=1, max=65_536)
    ] = None,
    requests: Annotated[
        int | None, option("requests", "Default: 30 seconds of --rate, or 4 rounds.", min=1, max=_MAX_REQUESTS)
    ] = None,
    prompt_tokens: Annotated[int | None, _length("prompt-tokens", "New in each turn.", Workload.prompt_tokens)] = None,
    output_tokens: Annotated[int | None, _length("output-tokens", "In each answer.", Workload.output_tokens)] = None,
    spread: Annotated[float, _real("spread", "Both lengths vary by up to this share either way.", 0, 1)] = 0,
    prefix_tokens: Annotated[int, option("prefix-tokens", "Of a shared prefix.", min=0, max=_MAX_TOKENS)] = 0,
    prefixes: Annotated[int, option("prefixes", "How many different ones.", min=1, max=_MAX_REQUESTS)] = 1,
    turns: Annotated[int, option("turns", "Requests in each conversation.", min=1, max=1000)] = 1,
    think_seconds: Annotated[float, _real("think-seconds", "From an answer to the next turn.", 0, _DAY_SECONDS)] = 0,
    prompts: Annotated[Form, option("prompts", "Token ids, or chat messages.")] = Form.AUTO,
    temperature: Annotated[float, _real("temperature", "0 is greedy.", 0, 2)] = 0,
    seed: Annotated[int, option("seed", "The same seed gives the same prompts and arrivals.")] = 0,
    first_token_ms: Annotated[float, _real("first-token-ms", "Goodput's target for the first token.", 0, 1e9)] = 1000,
    answer_pace_ms: Annotated[
        float, _real("answer-pace-ms", "Its target for an answer's mean time between tokens.", 0, 1e9)
    ] = 100,
    timeout: Annotated[float, _real("timeout", "Seconds after which a request has failed.", 0.001, _DAY_SECONDS)] = 600,
    as_json: Annotated[bool, option("json", "Print JSON in place of the table.")] = False,
    output: Annotated[Path | None, option("output", "Write the JSON here.", dir_okay=False, metavar="FILE")] = None,
    plot: Annotated[Path | None, option("plot", "Draw a .png, .svg or .pdf.", dir_okay=False, metavar="FILE")] = None,
    api_key: ApiKey = None,
    tls: Tls = False,
    tls_ca: TlsCa = None,
) -> None:
    """Load a running server, and report its latency, throughput and goodput."""
    # The other commands start faster without these.
    from baton.bench.over_grpc import GrpcServer
    from baton.bench.over_http import HttpServer
    from baton.bench.report import as_table, headline
    from baton.bench.run import run
    from baton.bench.summary import Targets

    if rate and concurrency:
        raise SetupError("give --rate or --concurrency, not both")
    if prefixes > 1 and not prefix_tokens:
        raise SetupError("--prefixes goes with --prefix-tokens")
    if think_seconds and turns == 1:
        raise SetupError("--think-seconds goes with --turns")
    if not rate and not concurrency:
        concurrency = max(min(_DEFAULT_CONCURRENCY, (requests or _MAX_REQUESTS) // turns), 1)
    workload = Workload(
        requests=_request_count(requests, rate, concurrency, turns),
        rate=rate,
        concurrency=concurrency,
        prompts=prompts,
        prompt_tokens=prompt_tokens or Workload.prompt_tokens,
        output_tokens=output_tokens or Workload.output_tokens,
        spread=spread,
        prefix_tokens=prefix_tokens,
        prefixes=prefixes,
        turns=turns,
        think_seconds=think_seconds,
        temperature=temperature,
        seed=seed,
    )
    if workload.longest > _MAX_TOKENS:
        raise SetupError(f"a conversation can reach {workload.longest} tokens; the most is {_MAX_TOKENS}")
    lengths: dict[Length, int | None] = {"prompt_tokens": prompt_tokens, "output_tokens": output_tokens}
    free = [name for name, given in lengths.items() if not given]

    key = next(iter((api_key or "").split()), None)  # BATON_API_KEY may be a server's own list.
    connect: Callable[[], Target]
    if url and _speaks_http(context, url):
        connect = partial(HttpServer, url, model, key, tls_ca)
    elif _typed(context, "model"):
        raise SetupError("--model goes with --url: a Baton server has one model")
    elif "://" in server:
        raise SetupError("--server takes HOST:PORT; give an OpenAI-compatible server as --url")
    else:
        connect = partial(GrpcServer, server, key, tls_ca or tls)
    _check_files(output, plot)

    targets = Targets(first_token_ms, answer_pace_ms)
    report, records = asyncio.run(run(connect, workload, free, targets, timeout))
    text = json.dumps(report, indent=2)
    try:
        if as_json:
            print(text)
        else:
            console = Console(markup=False, highlight=False, emoji=False)
            console.width = console.width if console.is_terminal else 120
            console.print(as_table(report))
    finally:  # A closed pipe must not cost the files.
        if output:
            _write(output, lambda path: path.write_text(text + "\n"))
        if plot:
            from baton.bench.plot import draw

            _write(plot, partial(draw, title=headline(report), records=records, targets=targets))
    if report["interrupted"]:
        raise typer.Exit(130)
    if not report["requests"]["succeeded"]:
        raise SetupError("no request succeeded")


def _typed(context: typer.Context, name: str) -> bool:
    source = context.get_parameter_source(name)
    return source is not None and source.name == "COMMANDLINE"


def _speaks_http(context: typer.Context, url: str) -> bool:
    """A flag overrides the other protocol's variable."""
    if _typed(context, "server"):
        if _typed(context, "url"):
            raise SetupError("give --server or --url, not both")
        return False
    if (_typed(context, "tls") or _typed(context, "tls_ca")) and not url.lower().startswith("https://"):
        raise SetupError("--tls and --tls-ca need a --url that begins with https://")
    return True


def _request_count(given: int | None, rate: float | None, concurrency: int | None, turns: int) -> int:
    fewest = turns * (concurrency or 1)
    requests = given or min(
        turns * max(math.ceil((rate or 0) * _DEFAULT_SECONDS / turns), _DEFAULT_ROUNDS * (concurrency or 1)),
        _MAX_REQUESTS,
    )
    if requests < fewest:
        raise SetupError(f"--requests must be at least {fewest}, to fill --concurrency and --turns")
    return requests


def _check_files(output: Path | None, plot: Path | None) -> None:
    """Before the run, so that no result is lost after it."""
    for path in filter(None, (output, plot)):
        if not os.path.isdir(path.parent):
            raise SetupError(f"cannot write {path}: there is no folder {path.parent}")
        if not os.access(path if os.path.exists(path) else path.parent, os.W_OK):
            raise SetupError(f"cannot write {path}: permission denied")
    if not plot:
        return
    if output and output.resolve() == plot.resolve():
        raise SetupError("--output and --plot name the same file")
    if plot.suffix.lower() not in _PLOT_FORMATS:
        raise SetupError(f"--plot must end in one of {', '.join(_PLOT_FORMATS)}")
    try:
        import_module("baton.bench.plot")
    except ImportError as error:
        raise SetupError(f"--plot needs matplotlib ({error}); install it with `pip install '.[plot]'`") from None


def _write(path: Path, write: Callable[[Path], object]) -> None:
    try:
        write(path)
    except OSError as error:
        raise SetupError(f"cannot write {path}: {error.strerror}") from None
