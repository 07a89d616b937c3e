"""Lets a parser be written as if it had the whole text, while the text is still arriving.

A parser is a generator. Each step below suspends it until the text that has arrived settles that step, so the result
cannot depend on how the text was split.
"""

import re
from collections.abc import Callable, Generator
from typing import TypeVar

_Result = TypeVar("_Result")
Reading = Generator[None, None, _Result]
Sink = Callable[[str], object]


def markers(*texts: str) -> re.Pattern[str]:
    """Finds one of `texts`, as group 1, or else the start of one at the very end. None may begin with another."""
    starts = sorted({text[:length] for text in texts for length in range(1, len(text))})
    return re.compile(f"({'|'.join(map(re.escape, texts))})|(?:{'|'.join(map(re.escape, starts)) or '(?!)'})\\Z")


class Reader:
    def __init__(self) -> None:
        self.unread = ""
        self.ended = False  # No more text will come. From then on no step suspends.

    def until(self, ends: re.Pattern[str], sink: Sink) -> Reading[str]:
        """Passes text to `sink` up to one of the `markers`, which it takes and returns; or to the end, returning ""."""
        while True:
            text = self.unread
            found = ends.search(text)
            if found and found[1]:
                self.unread = text[found.end() :]
                sink(text[: found.start()])
                return found[1]
            sure = found.start() if found and not self.ended else len(text)
            self.unread = text[sure:]
            sink(text[:sure])
            if self.ended:
                return ""
            yield

    def collect(self, ends: re.Pattern[str]) -> Reading[tuple[str, str]]:
        """The text up to a marker, and that marker."""
        pieces: list[str] = []
        end = yield from self.until(ends, pieces.append)
        return "".join(pieces), end

    def rest(self, sink: Sink) -> Reading[None]:
        while True:
            sink(self.unread)
            self.unread = ""
            if self.ended:
                return
            yield

    def sees(self, *texts: str) -> Reading[str]:
        """Whichever of `texts` comes next, or ""."""
        while not (seen := next((text for text in texts if self.unread.startswith(text)), "")):
            if self.ended or not any(text.startswith(self.unread) for text in texts):
                break
            yield
        return seen

    def take(self, *texts: str) -> Reading[str]:
        seen = yield from self.sees(*texts)
        self.unread = self.unread[len(seen) :]
        return seen

    def space(self) -> Reading[str]:
        """Takes white space, and so waits for what follows it."""
        while not (rest := self.unread.lstrip()) and not self.ended:
            yield
        space, self.unread = self.unread[: len(self.unread) - len(rest)], rest
        return space
