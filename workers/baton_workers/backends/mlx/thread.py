"""MLX's streams belong to the thread that made them, so one thread builds and queues all of a runner's operations."""

import queue
import threading
import weakref
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from typing import Any, TypeVar

import mlx.core as mx

Result = TypeVar("Result")
_Calls = queue.SimpleQueue[tuple[Future, Callable[[], Any]] | None]


class StreamThread:
    """Makes calls in order. It ends when nothing refers to it any more, or as Python exits."""

    def __init__(self) -> None:
        self._calls = _Calls()
        thread = threading.Thread(target=_serve, args=[self._calls], name="mlx", daemon=True)
        thread.start()
        weakref.finalize(self, _stop, self._calls, thread)

    def submit(self, function: Callable[..., Result], *arguments: object) -> Future[Result]:
        future: Future[Result] = Future()
        self._calls.put((future, partial(function, *arguments)))
        return future


def _serve(calls: _Calls) -> None:
    while item := calls.get():
        _fulfil(*item)
        del item  # It refers to the runner.
    # Left to the thread's own destructors, this would take Python's lock after Python had gone, and abort the process.
    mx.synchronize()
    mx.clear_streams()


def _fulfil(future: Future, call: Callable[[], Any]) -> None:
    try:
        future.set_result(call())
    except Exception as error:
        future.set_exception(error)


def _stop(calls: _Calls, thread: threading.Thread) -> None:
    calls.put(None)
    if thread is not threading.current_thread():
        thread.join()
