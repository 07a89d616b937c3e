"""Tokens that a client has yet to read."""

import asyncio

from baton_protos.v1.worker_pb2 import Progress


class Mailbox:
    """Merges them into one message, so a slow reader costs a few bytes a token and holds up no worker."""

    def __init__(self) -> None:
        self._progress: Progress | None = None
        self._failure: BaseException | None = None
        self._changed = asyncio.Event()

    def put(self, progress: Progress) -> None:
        if self._progress is None:
            self._progress = Progress()
        drafted, accepted = self._progress.drafted, self._progress.accepted
        self._progress.MergeFrom(progress)
        if drafted:
            self._progress.drafted, self._progress.accepted = drafted + progress.drafted, accepted + progress.accepted
        self._changed.set()

    def fail(self, error: BaseException) -> None:
        """It is raised after the tokens that came before it."""
        self._failure = error
        self._changed.set()

    async def take(self) -> Progress:
        while self._progress is None:
            if self._failure:
                raise self._failure
            self._changed.clear()
            await self._changed.wait()
        progress, self._progress = self._progress, None
        return progress
