"""Reads OpenAI's stream of events, and works out how many tokens each one brought."""

import json
from typing import Any

from baton.bench.server import Answer, Failure

_MAX_LINE_BYTES = 64 << 20  # vLLM's first event repeats the prompt's ids.


class EventReader:
    def __init__(self) -> None:
        self._answer, self._unread = Answer(), bytearray()
        self._counted = 0
        self._total: int | None = None  # The server's own count.
        self._keeps_count = True  # Every event with tokens has had a running count.
        self._finished = False

    def feed(self, data: bytes, now: float) -> None:
        self._unread += data
        if b"\n" in data:
            *lines, self._unread = self._unread.split(b"\n")
            for line in lines:
                if line.startswith(b"data:"):
                    self._read(line[5:].strip(), now)
        if len(self._unread) > _MAX_LINE_BYTES:
            raise Failure("BAD_STREAM", f"a line of the stream is over {_MAX_LINE_BYTES >> 20} MiB")

    def finish(self, now: float) -> Answer:
        self.feed(b"\n", now)
        answer, total = self._answer, self._total
        if not self._finished:
            raise Failure("BAD_STREAM", "the stream ended before the answer did")
        if total and total != self._counted:
            answer.times = answer.times[:total] or [now]
            share, extra = divmod(total, len(answer.times))
            answer.counts = [share + (index < extra) for index in range(len(answer.times))]
            answer.counts_estimated = True
        elif total:
            answer.counts_estimated = False
        if not answer.counts:
            raise Failure("EMPTY", "the answer had no tokens")
        return answer

    def _read(self, data: bytearray, now: float) -> None:
        if data == b"[DONE]":
            self._finished = True
        elif data:
            try:
                self._add(json.loads(data), now)
            except (ValueError, TypeError, AttributeError, LookupError, ArithmeticError, RecursionError):
                shown = data[:100].decode(errors="replace")
                raise Failure("BAD_STREAM", f"this is not one of OpenAI's events: {shown}") from None

    def _add(self, event: dict[str, Any], now: float) -> None:
        if event.get("error"):
            raise Failure("STREAM_ERROR", error_message(event))
        answer, usage = self._answer, event.get("usage") or {}
        if usage:
            self._total = _count(usage, "completion_tokens")
            answer.prompt_tokens = _count(usage, "prompt_tokens")
            answer.cached_tokens = _count(usage.get("prompt_tokens_details") or {}, "cached_tokens")
        if not event.get("choices"):
            return
        choice = event["choices"][0]
        self._finished |= bool(choice.get("finish_reason"))
        delta, ids = choice.get("delta") or {}, choice.get("token_ids") or []
        reasoning = delta.get("reasoning") or delta.get("reasoning_content") or ""
        text = reasoning + (delta.get("content") or choice.get("text") or "")
        answer.texts.append(text)
        answer.token_ids += ids

        if self._keeps_count and usage and self._total:
            count = self._total - self._counted
        else:
            count = len(ids) or int(bool(text))  # The event that only names the role has no token.
            self._keeps_count &= not count
            answer.counts_estimated |= bool(count and not ids)
        if count > 0:
            answer.times.append(now)
            answer.counts.append(count)
            self._counted += count


def error_message(body: Any) -> str:
    """Servers differ in how deep they put it."""
    for key in ("error", "message", "detail"):
        if isinstance(body, dict) and body.get(key):
            body = body[key]
    return str(body)


def _count(usage: dict[str, Any], name: str) -> int | None:
    return None if usage.get(name) is None else max(int(usage[name]), 0)
