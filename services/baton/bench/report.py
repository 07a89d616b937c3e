"""The report of a run, as the JSON that users keep, and as a table. Within a version, fields are only ever added."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict
from datetime import datetime
from typing import Any

from rich.console import Group
from rich.table import Column, Table

from baton import __version__
from baton.bench.probe import Findings
from baton.bench.server import Server, printable
from baton.bench.summary import PERCENTILES, Record, Targets, summarise

Report = dict[str, Any]

VERSION = 1
_NOTICEABLE_LAG_MS = 20


def build_report(
    server: Server, findings: Findings, records: Sequence[Record], targets: Targets, started: datetime, stopped: bool
) -> Report:
    summary = summarise(records, targets)
    return {
        "version": VERSION,
        "baton": __version__,
        "started": started.isoformat(timespec="seconds"),
        "interrupted": stopped,
        "server": {"protocol": server.protocol, "address": server.address, **findings.description._asdict()},
        "workload": asdict(findings.workload),
        "warnings": list(_warnings(server, records, summary, stopped)),
        **summary,
    }


def headline(report: Report) -> str:
    server, load = report["server"], report["workload"]
    pace = f"{load['rate']:g} a second" if load["rate"] else f"{load['concurrency']} at a time"
    shape = f"{load['prompt_tokens']} tokens in, {load['output_tokens']} out"
    if load["spread"]:
        shape += f" (±{load['spread']:.0%})"
    if load["prefix_tokens"]:
        prefix = f"one of {load['prefixes']} prefixes" if load["prefixes"] > 1 else "a prefix"
        shape += f", after {prefix} of {load['prefix_tokens']}"
    if load["turns"] > 1:
        shape += f", {load['turns']} turns"
    where = printable(f"{server['model']} at {server['address']}")
    return f"{where}\n{load['requests']} requests as {load['prompts']}, {pace}: {shape}"


def as_table(report: Report) -> Group:
    columns = ["mean", *(f"p{rank}" for rank in PERCENTILES), "max"]
    times = Table("ms", *(Column(name, justify="right") for name in columns), box=None, pad_edge=False)
    for name, row in report["latency_ms"].items():
        times.add_row(name.replace("_", " "), *(_number(row[column] if row else None) for column in columns))
    totals = Table.grid(Column(no_wrap=True), Column(overflow="fold"), padding=(0, 2))
    for line in _totals(report):
        totals.add_row(*line)
    return Group(headline(report), "", times, "", totals)


def _totals(report: Report) -> Iterator[tuple[str, str]]:
    tokens, rates, goodput = report["tokens"], report["per_second"], report["goodput"]
    outcomes = ", ".join(f"{count} {outcome}" for outcome, count in report["requests"].items() if count)
    yield "requests", f"{outcomes or 'none'} in {_number(report['seconds'])} s"
    yield "throughput", ", ".join(f"{_number(rate)} {name.replace('_', ' ')}/s" for name, rate in rates.items())
    first, pace = goodput["targets"]["first_token_ms"], goodput["targets"]["answer_pace_ms"]
    met = f"{goodput['share'] or 0:.1%} had a first token in {first:g} ms and a pace of {pace:g} ms"
    yield "goodput", f"{_number(goodput['per_second'])} requests/s: {met}"
    share = tokens["cached_share"]
    yield "cached", "not reported" if share is None else f"{share:.1%} of {tokens['prompt']:,} prompt tokens"
    yield "messages", f"{_number(tokens['per_message'])} tokens each"
    for error in report["errors"]:
        yield "error", f"{error['count']} × {error['kind']}: {error['example']}"
    for warning in report["warnings"]:
        yield "warning", warning


def _warnings(server: Server, records: Sequence[Record], summary: Report, stopped: bool) -> Iterator[str]:
    if stopped:
        yield "The run was interrupted, so the slowest requests may be missing from the latencies."
    if server.plain:
        yield "The server refused vLLM's fields, so answers may end early and an earlier run's prompts may be cached."
    if short := sum(record.cut_short for record in records):
        yield f"{short} of the answers had fewer tokens than were asked for."
    if any(record.counts_estimated for record in records):
        yield "The server did not count the tokens of each message, so the times between tokens are estimates."
    if (lag := summary["latency_ms"]["client_lag"]) and lag["p99"] > _NOTICEABLE_LAG_MS:
        yield f"This client sent requests up to {lag['max']:.0f} ms late, which the latencies include."


def _number(value: float | None) -> str:
    return "-" if value is None else f"{value:,.{0 if value >= 100 else 1 if value >= 10 else 2}f}"
