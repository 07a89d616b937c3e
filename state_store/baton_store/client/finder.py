"""Asks the prefix index. A request is waiting, so whatever does not answer at once is left out."""

import itertools
import time
from collections.abc import Sequence
from contextlib import suppress

from baton_protos.v1.store_pb2 import PrefixQuery
from baton_store.client.link import Link
from baton_store.client.prefixes import Found
from baton_store.errors import RefusedError, StoreError, UnreachableError

FIND_SECONDS = 0.3
SKIP_SECONDS = 2.0  # For a shard that was too slow.


class Finder:
    """One shard is asked to answer for all, which it can through Redis. Those that it cannot are asked themselves."""

    def __init__(self, links: Sequence[Link]) -> None:
        self._links = links
        self._turns = itertools.count()
        self._skipped_until = dict.fromkeys(links, 0.0)
        self._in_redis: set[Link] = set()  # As of the last answer.

    def find(self, anchors: Sequence[bytes]) -> list[Found]:
        now = time.monotonic()
        links = [link for link in self._links if not link.failure and self._skipped_until[link] <= now]
        if not links or not anchors:
            return []
        deadline, found = now + FIND_SECONDS, dict[str, Found]()
        delegate = links.pop(next(self._turns) % len(links))
        expected = [link for link in links if link in self._in_redis]
        direct = {link: () for link in links if link not in expected}
        covered = self._ask({delegate: [link.address for link in links], **direct}, anchors, deadline, found)
        self._in_redis = {link for link in links if link.address in covered} | ({delegate} if covered else set())
        self._ask({link: () for link in expected if link.address not in covered}, anchors, deadline, found)
        return list(found.values())

    def _ask(
        self, peers: dict[Link, Sequence[str]], anchors: Sequence[bytes], deadline: float, found: dict[str, Found]
    ) -> set[str]:
        """Adds to `found`, by key. Returns the addresses of the peers that were answered for."""
        seconds, answers, covered = deadline - time.monotonic(), {}, set[str]()
        if seconds < FIND_SECONDS / 10:
            return covered
        for link, addresses in peers.items():
            with suppress(UnreachableError):
                answers[link] = link.start("Find", PrefixQuery(anchors=anchors, peers=addresses), seconds)
        for link, answer in answers.items():
            try:
                reply = answer()
            except RefusedError:
                raise
            except StoreError:
                self._skipped_until[link] = time.monotonic() + SKIP_SECONDS
                continue
            covered.update(reply.peers)
            for entry in reply.entries:
                found[entry.key] = Found(entry.key, entry.anchor, entry.name, entry.tokens, entry.size_bytes)
        return covered
