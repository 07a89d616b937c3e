"""What the commands share: messages, signals, and starting a cluster with a progress bar."""

import signal
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Annotated

import typer
from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn

from baton.client import Client
from baton.cluster.config import ClusterConfig
from baton_workers.errors import SetupError

if TYPE_CHECKING:
    from baton.cluster.launch import Cluster

Server = Annotated[str, typer.Option(envvar="BATON_SERVER", metavar="HOST:PORT", help="A running server.")]

_ENDING_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


def say(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


def human_bytes(size: float) -> str:
    for unit in ("B", "kB", "MB"):
        if size < 1000:
            return f"{size:.3g} {unit}" if size < 999.5 else f"{size:.0f} {unit}"
        size /= 1000
    return f"{size:.1f} GB"


@contextmanager
def ready_cluster(config: ClusterConfig) -> Iterator["Cluster"]:
    """A signal to end raises KeyboardInterrupt, after which the cluster is taken down undisturbed."""
    from baton.cluster.launch import running_cluster  # Commands that are only clients start faster without it.

    def announce(message: str) -> None:
        _interrupt_once()  # Again, since Ray sets handlers of its own as it starts.
        say(message)

    _interrupt_once()
    with running_cluster(config, announce) as cluster:
        try:
            _watch_loading(cluster.address)
            yield cluster
        finally:
            _handle_signals(signal.SIG_IGN)


def _interrupt_once() -> None:
    def interrupt(number: int, frame: object) -> None:
        _handle_signals(signal.SIG_IGN)
        raise KeyboardInterrupt

    _handle_signals(interrupt)


def _handle_signals(handler: "signal._HANDLER") -> None:
    for number in _ENDING_SIGNALS:
        if number is not signal.SIGHUP or signal.getsignal(number) is not signal.SIG_IGN:  # As under nohup.
            signal.signal(number, handler)


def _watch_loading(address: str) -> None:
    columns = TextColumn("{task.description}"), BarColumn(), TextColumn("{task.fields[detail]}"), TimeElapsedColumn()
    console = Console(stderr=True)
    with (
        Client(address) as client,
        Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as bars,
    ):
        tasks = {worker.id: bars.add_task(worker.id, total=1, detail="") for worker in client.status().workers}
        while not (status := client.status()).ready:
            for worker in status.workers:
                if worker.state == "failed":
                    raise SetupError(f"worker {worker.id} could not start: {worker.detail}")
                bars.update(tasks[worker.id], completed=worker.progress, detail=worker.detail or worker.state)
            time.sleep(0.2)
