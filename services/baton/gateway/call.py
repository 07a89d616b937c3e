"""One request's identity, and its line in the log."""

import logging
import re
import time
import traceback
import uuid

from baton_protos.v1.inference_pb2 import Usage

log = logging.getLogger("baton.requests")

_TRACEPARENT = re.compile(r"[0-9a-f]{2}-[0-9a-f]{32}-[0-9a-f]{16}-[0-9a-f]{2}")


class Call:
    """Nothing that a caller wrote is logged. That includes the messages of errors, which may quote it."""

    def __init__(self, protocol: str, method: str, traceparent: str = "") -> None:
        self.id = uuid.uuid4().hex
        self.protocol, self._method = protocol, method
        self.traceparent = traceparent if _TRACEPARENT.fullmatch(traceparent) else ""  # As W3C says: drop a bad one.
        self.usage = Usage()
        self.prompt_lengths: list[int] = []  # In tokens, once they are known.
        self._started = time.monotonic()

    def count(self, usage: Usage, new_prompt: bool) -> None:
        """Adds one answer. Several answers to a prompt count it once."""
        if new_prompt:
            self.usage.prompt_tokens += usage.prompt_tokens
            self.usage.cached_tokens += usage.cached_tokens
        self.usage.completion_tokens += usage.completion_tokens
        self.usage.reasoning_tokens += usage.reasoning_tokens

    def log_end(self, status: str) -> None:
        log.info(
            "request %s: %s %s %s, %d tokens in (%d cached), %d out, %.3f s",
            self.id,
            self.protocol,
            self._method,
            status,
            self.usage.prompt_tokens,
            self.usage.cached_tokens,
            self.usage.completion_tokens,
            time.monotonic() - self._started,
        )

    def log_bug(self, error: Exception) -> None:
        frames = "".join(traceback.format_tb(error.__traceback__))
        log.error("request %s: %s\n%s", self.id, type(error).__name__, frames)
