"""A PyTorch worker's lasting memory: the state pools and the request table, on whichever device."""

import warnings
from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from baton_store.snapshot.schema import DTYPES, Kind, Schema, StateSpec
from baton_workers.engine import admissions as fields
from baton_workers.engine.capacity import Capacity
from baton_workers.engine.plan import Admission, Copy, PageGrant, Place
from baton_workers.engine.step import Memory
from baton_workers.models.batch import MAX_DRAFTS, PADDING_SLOT, Table, mask_words

TORCH_DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "uint8": torch.uint8}

# Blobs arrive as immutable bytes, which are only ever copied from.
warnings.filterwarnings("ignore", "The given NumPy array is not writable", module=__name__)


def from_numpy(array: np.ndarray) -> Tensor:
    if array.dtype == DTYPES["bfloat16"]:
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


def to_numpy(tensor: Tensor) -> np.ndarray:
    if tensor.dtype == torch.bfloat16:
        return tensor.view(torch.int16).numpy().view(DTYPES["bfloat16"])
    return tensor.numpy()


class Storage:
    def __init__(self, schema: Schema, capacity: Capacity, vocab_size: int, device: torch.device) -> None:
        self.device = device
        self._capacity, self._vocab_size = capacity, vocab_size
        slots = capacity.slots + 1
        pool_rows = {Kind.PAGED: (capacity.pages + 1, capacity.page_tokens), Kind.SLOT: (slots + capacity.spare_slots,)}

        # Left uninitialised, so that a host commits only the memory that requests come to use.
        self._pools: dict[str, Tensor] = {}
        for spec in schema:
            rows = pool_rows[spec.kind]
            pool = torch.empty(spec.layers, *rows, *spec.shape, dtype=TORCH_DTYPES[spec.dtype], device=device)
            pool[:, PADDING_SLOT] = 0
            self._pools[spec.name] = pool
        self._slot_pools = [self._pools[spec.name] for spec in schema if spec.kind is Kind.SLOT]
        self._paged_pools = [self._pools[spec.name] for spec in schema if spec.kind is Kind.PAGED]

        # The table's small fields are rows of two matrices, so that admitting requests takes two writes.
        self._integers = torch.zeros(len(fields.INTEGER_FIELDS), slots, dtype=torch.int64, device=device)
        self._floats = torch.zeros(len(fields.FLOAT_FIELDS), slots, device=device)
        table = Table(
            self._lazy_zeros(slots, capacity.positions),
            self._lazy_zeros(slots, capacity.pages_for(capacity.positions)),
            torch.empty(slots, vocab_size, dtype=torch.int32, device=device),
            torch.empty(slots, vocab_size, device=device),
            self._lazy_zeros(slots, 1 + MAX_DRAFTS, mask_words(vocab_size)),
            *self._integers,
            *self._floats,
        )
        table.logprobs[PADDING_SLOT] = -1
        self.memory = Memory(table, {name: list(pool) for name, pool in self._pools.items()})

    def upload(self, array: np.ndarray) -> Tensor:
        """Without waiting for the steps that are queued on the device."""
        tensor = from_numpy(array)
        return tensor if self.device.type == "cpu" else tensor.pin_memory().to(self.device, non_blocking=True)

    def admit(self, admissions: Sequence[Admission]) -> None:
        table = self.memory.table
        slots = self.upload(np.array([admission.slot for admission in admissions]))
        self._integers[:, slots] = self.upload(fields.integer_fields(admissions))
        self._floats[:, slots] = self.upload(fields.float_fields(admissions))
        table.pages.index_fill_(0, slots, 0)  # The slot's last pages may be shared by now, so none is left in reach.
        for admission in admissions:
            tokens = fields.token_row(admission)
            table.tokens[admission.slot, : len(tokens)] = self.upload(tokens)
            if fields.is_adjusted(admission):
                marks, bias = fields.marks_and_bias(admission, self._vocab_size)
                table.marks[admission.slot], table.bias[admission.slot] = self.upload(marks), self.upload(bias)
        if fresh := [admission.slot for admission in admissions if not admission.consumed]:
            fresh_slots = self.upload(np.array(fresh))
            for pool in self._slot_pools:
                pool.index_fill_(1, fresh_slots, 0)

    def grant(self, grants: Sequence[PageGrant]) -> None:
        slots, places, pages = self.upload(np.array(grants, np.int32)).T
        self.memory.table.pages[slots, places] = pages

    def copy(self, slots: Sequence[Copy], pages: Sequence[Copy]) -> None:
        for pools, copies in ((self._slot_pools, slots), (self._paged_pools, pages)):
            for source, target in copies:
                for pool in pools:
                    pool[:, target] = pool[:, source]

    def mask(self, masks: Mapping[int, np.ndarray]) -> None:
        """For these slots' next step."""
        table = self.memory.table
        places = [(slot, index, len(rows)) for slot, rows in masks.items() for index in range(len(rows))]
        slots, indices, counts = self.upload(np.array(places)).T
        table.masks[slots, indices] = self.upload(np.concatenate(list(masks.values())))
        table.masked[slots] = counts

    def drafts(self, slots: Sequence[int]) -> Tensor:
        """[slot, MAX_DRAFTS], with -1 past each one's last."""
        table, rows = self.memory.table, self.upload(np.array(slots))[:, None]
        index = torch.arange(MAX_DRAFTS, device=self.device)
        return table.tokens[rows, table.known[rows] + index].masked_fill(index >= table.drafts[rows], -1)

    def wire_views(self, spec: StateSpec, place: Place, span: range) -> list[Tensor]:
        """Views of a pool that, joined along their first axis, are a blob's rows."""
        pool, size = self._pools[spec.name], self._capacity.page_tokens
        if spec.kind is Kind.SLOT:
            return [pool[span.start : span.stop, place.slot]]
        return [
            pool[:, place.pages[first // size], max(span.start - first, 0) : span.stop - first].transpose(0, 1)
            for first in range(span.start - span.start % size, span.stop, size)
        ]

    def _lazy_zeros(self, *shape: int) -> Tensor:
        if self.device.type == "cpu":  # NumPy takes zeroed pages from the system without touching them.
            return torch.from_numpy(np.zeros(shape, np.int32))
        return torch.zeros(shape, dtype=torch.int32, device=self.device)
