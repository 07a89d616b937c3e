"""Tokens to text as they arrive. Text given out is final: it never splits a character or starts a stop string."""

from collections.abc import Callable, Sequence

_UNFINISHED = "\N{REPLACEMENT CHARACTER}"  # What the first bytes of a character decode to.
_CHARACTER_BYTES = 4

Decode = Callable[[Sequence[int]], str]


class Detokenizer:
    """A token's text can depend on the one before (a leading space), so each is decoded behind a little context."""

    def __init__(self, decode: Decode, prompt: Sequence[int]) -> None:
        self._decode = decode
        tails = (list(prompt[-length:]) for length in range(1, _CHARACTER_BYTES + 1))
        self._window = next((tail for tail in tails if (text := decode(tail)) and _UNFINISHED not in text), [])
        self._context = len(self._window)  # Leading tokens of the window that end on a whole character.
        self._given = len(decode(self._window))  # Characters of the window's text.

    def add(self, tokens: Sequence[int]) -> str:
        self._window += tokens
        text = self._decode(self._window)
        settled = text.rstrip(_UNFINISHED)
        new = settled[self._given :]
        self._given += len(new)
        if new and settled == text:
            del self._window[: self._context]
            self._context, self._given = len(self._window), len(self._decode(self._window))
        return new

    def finish(self) -> str:
        """Bytes that never became a character."""
        return self._decode(self._window)[self._given :]


class StopScanner:
    def __init__(self, stops: Sequence[str]) -> None:
        self._stops = stops
        self._held = ""
        self.stopped = False

    def add(self, text: str, may_stop: bool = True) -> str:
        """The text that is now sure to come before any stop string."""
        pending, old = self._held + text, len(self._held)
        # Only matches that end in the new text: an earlier one came before stopping was allowed.
        starts = [pending.find(stop, max(old - len(stop) + 1, 0)) for stop in self._stops] if may_stop else []
        if found := [start for start in starts if start >= 0]:
            self._held, self.stopped = "", True
            return pending[: min(found)]
        sure = next(
            (i for i in range(len(pending)) if any(s.startswith(pending[i:]) for s in self._stops)), len(pending)
        )
        self._held = pending[sure:]
        return pending[:sure]

    def finish(self) -> str:
        return self._held
