"""State on its way in or out, as NumPy arrays that any thread may use without queueing behind steps."""

import threading
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import mlx.core as mx
import numpy as np

from baton_store.snapshot.schema import DTYPES, Kind, StateSpec
from baton_workers.backends.mlx.storage import Group, swap_wire_axes
from baton_workers.engine.plan import Place, Plan


class Departure:
    """One request's state, read where it lies: the host and the device share their memory."""

    def __init__(self, group: Group) -> None:
        """On the runner's thread."""
        (tenant,) = group.tenants
        state = group.pools | {
            name: [array for cache in caches for array in cache.parts] for name, caches in tenant.caches.items()
        }
        # NumPy's buffers have no bfloat16.
        self._state = {name: [array.view(mx.uint8) for array in arrays] for name, arrays in state.items()}
        self._table = [array.view(mx.uint32) for array in (group.table.tokens, group.table.known, group.table.drafts)]
        self._lock = threading.Lock()  # Waiting for an array changes it.
        mx.async_eval(self._state, self._table)

    def read(self, spec: StateSpec, span: range) -> np.ndarray:
        layers = [array[0].view(DTYPES[spec.dtype]) for array in self._on_host(self._state[spec.name])]
        if spec.kind is Kind.SLOT:
            return np.ascontiguousarray(swap_wire_axes(np.stack(layers[span.start : span.stop]), spec))
        rows = np.stack([layer[:, span.start : span.stop].swapaxes(0, 1) for layer in layers], axis=1)
        return np.ascontiguousarray(rows.reshape(len(span), spec.layers, *spec.shape))

    def drafts(self) -> list[int]:
        tokens, known, count = (array[0] for array in self._on_host(self._table))
        return tokens[known : known + count].tolist()

    def _on_host(self, arrays: list[mx.array]) -> list[np.ndarray]:
        with self._lock:
            mx.eval(arrays)
            return [np.asarray(array) for array in arrays]


@dataclass
class _Claim:
    pages: list[int]
    imported: dict[str, np.ndarray] = field(default_factory=dict)  # By state name, in the wire layout.
    tokens: int = 0  # That its imported pages cover.


class Settled(NamedTuple):
    ended: Sequence[int]  # Slots whose requests have ended since the last plan.
    imports: list[Mapping[str, np.ndarray]]  # For each admission.
    early: dict[int, tuple[int, Mapping[str, np.ndarray]]]  # By slot, (tokens, state): copied before it is admitted.


class Claims:
    """Which slot holds which of the scheduler's pages, and what has been imported for it but not yet admitted.

    Pages name no memory here, but they are the budget. A runner is not told when a request ends: it learns that when
    the request's slot or one of its pages goes to another, and must free the request's memory then.
    """

    def __init__(self, page_tokens: int) -> None:
        self._page_tokens = page_tokens
        self._lock = threading.Lock()
        self._claims: dict[int, _Claim] = {}  # By slot.
        self._holders: dict[int, int] = {}  # Slots, by page.
        self._ended: set[int] = set()

    def write(self, spec: StateSpec, place: Place, span: range, rows: np.ndarray) -> None:
        with self._lock:
            claim = self._claims.get(place.slot)
            if not claim or claim.pages != list(place.pages):
                claim = self._begin(place.slot)
                self._grant(place.slot, place.pages)
            if spec.name not in claim.imported:
                count = len(place.pages) * self._page_tokens if spec.kind is Kind.PAGED else spec.layers
                claim.imported[spec.name] = np.zeros((count, *rows.shape[1:]), rows.dtype)
            whole = claim.imported[spec.name]
            if spec.kind is Kind.PAGED:
                claim.tokens = max(claim.tokens, span.stop)
        whole[span.start : span.stop] = rows

    def settle(self, plan: Plan) -> Settled:
        with self._lock:
            for slot in plan.vacated:
                self._end(slot)
            early: dict[int, tuple[int, Mapping[str, np.ndarray]]] = {}
            for copy in plan.slot_copies:  # Filling a slot frees what it held, and what is there then has not ended.
                if (claim := self._claims.get(copy.source)) and claim.imported:
                    early[copy.source], claim.imported = (claim.tokens, claim.imported), {}
                    self._ended.discard(copy.source)
                self._begin(copy.target)
                self._ended.remove(copy.target)
            imports: list[Mapping[str, np.ndarray]] = []
            for admission in plan.admissions:
                claim = self._claims.get(admission.slot)
                imports.append(claim.imported if claim else {})
                if not admission.consumed or imports[-1]:  # Or it goes on from the state that is in its slot.
                    self._begin(admission.slot)
            for grant in plan.grants:
                self._grant(grant.slot, [grant.page])
            ended, self._ended = self._ended, set()
        return Settled(list(ended), imports, early)

    def _begin(self, slot: int) -> _Claim:
        self._end(slot)
        self._claims[slot] = _Claim([])
        return self._claims[slot]

    def _grant(self, slot: int, pages: Iterable[int]) -> None:
        for page in pages:
            if self._holders.get(page, slot) != slot:
                self._end(self._holders[page])
            self._holders[page] = slot
            self._claims[slot].pages.append(page)

    def _end(self, slot: int) -> None:
        self._ended.add(slot)
        for page in self._claims.pop(slot, _Claim([])).pages:
            self._holders.pop(page, None)
