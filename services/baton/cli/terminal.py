"""What the commands share: messages, signals, and starting a cluster with a progress bar."""

import signal
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import TYPE_CHECKING, TypeVar

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn

from baton.cluster.config import ClusterConfig
from baton_protos.v1.inference_pb2 import WorkerStatus
from baton_workers.errors import SetupError

if TYPE_CHECKING:
    from baton.cluster.launch import Cluster

Started = TypeVar("Started")

_ENDING_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


class Terminated(KeyboardInterrupt):
    """SIGTERM, which asks for an orderly end rather than a quick one."""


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
    from baton.cluster.launch import running_cluster  # Commands that are only clients start faster without it.

    with until_signalled(partial(running_cluster, config)) as cluster:
        watch_loading(cluster.loading)
        cluster.wait_until_routable()
        yield cluster


@contextmanager
def until_signalled(start: Callable[[Callable[[str], None]], AbstractContextManager[Started]]) -> Iterator[Started]:
    """A signal to end raises KeyboardInterrupt, after which what was started is taken down undisturbed."""

    def announce(message: str) -> None:
        _interrupt_once()  # Again, since Ray sets handlers of its own as it starts.
        say(message)

    _interrupt_once()
    with start(announce) as started:
        try:
            yield started
        finally:
            _handle_signals(signal.SIG_IGN)


def wait_for_signal(check: Callable[[], None], wind_down: Callable[[], None], always: bool = False) -> None:
    """Inside `until_signalled`. SIGTERM, or if `always` any signal, runs `wind_down`, which a second one cuts short."""
    try:
        while True:
            check()
            time.sleep(0.5)  # Not a wait without end: a signal that another thread receives would not wake it.
    except KeyboardInterrupt as interrupt:
        if always or isinstance(interrupt, Terminated):
            _interrupt_once()
            wind_down()


def _interrupt_once() -> None:
    def interrupt(number: int, frame: object) -> None:
        _handle_signals(signal.SIG_IGN)
        raise Terminated if number == signal.SIGTERM else KeyboardInterrupt

    _handle_signals(interrupt)


def _handle_signals(handler: "signal._HANDLER") -> None:
    for number in _ENDING_SIGNALS:
        if number is not signal.SIGHUP or signal.getsignal(number) is not signal.SIG_IGN:  # As under nohup.
            signal.signal(number, handler)


def watch_loading(poll: Callable[[], Sequence[WorkerStatus]]) -> None:
    columns = TextColumn("{task.description}"), BarColumn(), TextColumn("{task.fields[detail]}"), TimeElapsedColumn()
    console = Console(stderr=True)
    with Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as bars:
        tasks = {worker.id: bars.add_task(worker.id, total=1, detail="") for worker in poll()}
        while unready := [worker for worker in poll() if worker.state != "ready" and worker.id in tasks]:
            for worker in unready:
                if worker.state == "failed":
                    raise SetupError(f"worker {worker.id} could not start: {worker.detail}")
                bars.update(tasks[worker.id], completed=worker.progress, detail=worker.detail)
            for id in tasks.keys() - {worker.id for worker in unready}:
                bars.update(tasks[id], completed=1, detail="ready")
            time.sleep(0.2)
