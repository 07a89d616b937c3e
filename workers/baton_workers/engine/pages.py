"""Which pages are free, and who shares the others.

Requests use pages and checkpoints keep them. A page is free when it has neither. Only the request that was first given
a page writes to it, and never below a checkpoint's length.
"""

from collections.abc import Iterable


class Pages:
    def __init__(self, count: int) -> None:
        self.used = 0  # By at least one request.
        self._count = count
        self._free = list(range(count, 0, -1))  # A stack, so that memory already touched is used again first.
        self._users, self._keepers = [0] * (count + 1), [0] * (count + 1)
        self._named: dict[bytes, int] = {}  # Full pages, by the name of the prefix that they end.
        self._names: dict[int, bytes] = {}

    @property
    def free(self) -> int:
        return len(self._free)

    @property
    def only_kept(self) -> int:
        return self._count - self.used - self.free

    def count_unused(self, pages: Iterable[int]) -> int:
        return sum(not self._users[page] for page in pages)

    def take(self, count: int) -> list[int]:
        pages = [self._free.pop() for _ in range(count)]
        self.use(pages)
        return pages

    def use(self, pages: Iterable[int]) -> None:
        for page in pages:
            self.used += not self._users[page]
            self._users[page] += 1

    def stop_using(self, pages: list[int]) -> None:
        for page in reversed(pages):
            self._users[page] -= 1
            self.used -= not self._users[page]
            self._free_if_unwanted(page)

    def keep(self, pages: Iterable[int]) -> None:
        for page in pages:
            self._keepers[page] += 1

    def stop_keeping(self, pages: list[int]) -> None:
        for page in reversed(pages):
            self._keepers[page] -= 1
            self._free_if_unwanted(page)

    def named(self, name: bytes) -> int | None:
        return self._named.get(name)

    def name(self, page: int, name: bytes) -> int:
        """Returns the page that has this name now: an earlier one with the same rows, if there is one."""
        if name not in self._named:
            self._named[name], self._names[page] = page, name
        return self._named[name]

    def _free_if_unwanted(self, page: int) -> None:
        if not self._users[page] and not self._keepers[page]:
            self._free.append(page)
            if name := self._names.pop(page, None):
                del self._named[name]
