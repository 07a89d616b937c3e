"""One whole run: the probe, the load under a progress bar, and the report."""

import asyncio
import resource
from collections.abc import Callable, Sequence
from contextlib import aclosing, suppress
from datetime import UTC, datetime

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn

from baton.bench.load import Load
from baton.bench.probe import probe
from baton.bench.report import Report, build_report
from baton.bench.server import Server
from baton.bench.summary import Record, Targets
from baton.bench.workload import Length, Workload

_BAR_SECONDS = 0.25
_LINE_SECONDS = 10


async def run(
    connect: Callable[[], Server], workload: Workload, free: Sequence[Length], targets: Targets, timeout: float
) -> tuple[Report, list[Record]]:
    """Cancelling it during the load, as Ctrl-C does, ends the load and still gives a report."""
    _allow_more_sockets()
    console = Console(stderr=True, markup=False, highlight=False)
    async with aclosing(connect()) as server:
        console.print("Trying the server out")
        findings = await probe(server, workload, free, timeout)
        load, started, stopped = Load(server, findings.workload, findings.wording, timeout), datetime.now(UTC), False
        progress = asyncio.create_task(_show_progress(load, console))
        await asyncio.sleep(0)  # So that the bar's first drawing delays no request.
        try:
            await load.run()
        except asyncio.CancelledError:
            stopped = True
        finally:
            progress.cancel()
            await asyncio.wait([progress])
    return build_report(server, findings, load.records, targets, started, stopped), load.records


async def _show_progress(load: Load, console: Console) -> None:
    """A bar on a terminal, and otherwise a line now and then."""
    columns = BarColumn(), TextColumn("{task.description}"), TimeElapsedColumn()
    total, seen, failed, abandoned = load.workload.requests, 0, 0, 0
    with Progress(
        *columns, console=console, transient=True, auto_refresh=False, disable=not console.is_terminal
    ) as bar:
        task = bar.add_task("", total=total)
        while True:
            await asyncio.sleep(_BAR_SECONDS if console.is_terminal else _LINE_SECONDS)
            for record in load.records[seen:]:
                seen, failed, abandoned = seen + 1, failed + bool(record.error), abandoned + record.abandoned_turns
            state = f"{seen + abandoned} of {total} requests, {load.in_flight} in flight, {failed} failed"
            bar.update(task, completed=seen + abandoned, description=state, refresh=True)
            if not console.is_terminal:
                console.print(state)


def _allow_more_sockets() -> None:
    """Over HTTP each request in flight has one, and a Mac starts with room for 256."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    for most in (hard, 10_240):  # A Mac refuses its own hard limit.
        with suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, most), hard))
            return
