"""An MLX worker's lasting memory. Only the runner's own thread touches it.

MLX updates an array in place only if no queued operation reads it, so a pool that all requests shared would be copied
whole in most steps. There is none. Each request has attention caches of its own, as long as its tokens. Its other state
is a row of a group, and the group that decodes stays as it is until a request joins or leaves.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import groupby

import mlx.core as mx
import numpy as np

from baton_protos.v1.snapshot_pb2 import Sampler
from baton_store.snapshot.schema import Kind, Schema, StateSpec
from baton_workers.backends.mlx.arrays import MLX_DTYPES, from_numpy, widen
from baton_workers.backends.mlx.attention import Cache
from baton_workers.backends.mlx.sampling import Needs
from baton_workers.engine import admissions as fields
from baton_workers.engine.capacity import Capacity
from baton_workers.engine.plan import Admission, Copy
from baton_workers.engine.step import Memory
from baton_workers.models.batch import Pools, Table


@dataclass(eq=False)
class Tenant:
    """The request that holds a slot, or last held it."""

    needs: Needs
    caches: dict[str, list[Cache]]  # By state name and layer.
    positions: int  # That the caches have room for.
    fed: int  # Tokens consumed, or given to a step.
    rejected: int = 0  # Of those, drafts known to have been rejected. Counted by the thread that waits for steps.


@dataclass
class Group:
    """Row i of each array belongs to tenant i. The table's wide fields are as wide as some row needs them."""

    tenants: list[Tenant]
    table: Table
    pools: Pools = field(repr=False)  # Slot state only.

    @property
    def needs(self) -> Needs:
        return Needs(*map(any, zip(*(tenant.needs for tenant in self.tenants), strict=True)))

    def memory(self) -> Memory:
        """It shares all with the group but the table, which a step replaces."""
        paged = {
            name: [list(layer) for layer in zip(*(tenant.caches[name] for tenant in self.tenants), strict=True)]
            for name in self.tenants[0].caches
        }
        return Memory(self.table, self.pools | paged)

    def arrays(self) -> Iterator[mx.array]:
        yield from self.table
        for layers in self.pools.values():
            yield from layers
        for tenant in self.tenants:
            for caches in tenant.caches.values():
                for cache in caches:
                    yield from cache.parts

    def take(self, tenants: list[Tenant]) -> "Group":
        """A copy: a view of one row would keep them all alive."""
        rows = mx.array([self.tenants.index(tenant) for tenant in tenants])
        pools = {name: [layer[rows] for layer in layers] for name, layers in self.pools.items()}
        return Group(tenants, Table(*(array[rows] for array in self.table)), pools)

    @classmethod
    def join(cls, groups: Sequence["Group"]) -> "Group":
        table = Table(*map(_stack, zip(*(group.table for group in groups), strict=True)))
        pools = {
            name: [_stack(layer) for layer in zip(*(group.pools[name] for group in groups), strict=True)]
            for name in groups[0].pools
        }
        return cls([tenant for group in groups for tenant in group.tenants], table, pools)


class Storage:
    def __init__(self, schema: Schema, capacity: Capacity, vocab_size: int) -> None:
        self._schema, self._capacity, self._vocab_size = schema, capacity, vocab_size
        self._tenants: dict[int, Tenant] = {}  # By slot.
        self._alone: dict[Tenant, Group] = {}  # Those that are not in the batch.
        self._batch: Group | None = None

    def admit(self, admission: Admission, imported: Mapping[str, np.ndarray]) -> None:
        """`imported` has the state in the wire layout. With none, what was consumed is what the slot holds."""
        consumed = admission.consumed
        if consumed and not imported:
            group = self.alone(admission.slot)
            group.table, group.tenants[0].needs = self._table_row(admission), Needs.of(admission)
            group.tenants[0].fed, group.tenants[0].rejected = consumed, 0
            return
        caches: dict[str, list[Cache]] = {}
        pools: Pools = {}
        for spec in self._schema:
            if spec.kind is Kind.PAGED:
                shape = (0, spec.layers, *spec.shape)
                rows = imported[spec.name][:consumed] if consumed else np.zeros(shape, np.float32)
                rows = rows if len(spec.shape) > 1 else rows[:, :, None, None]  # One part, of one head.
                layers = rows.transpose(1, 2, 3, 0, 4)[:, :, None]
                caches[spec.name] = [Cache(tuple(_upload(part, spec) for part in parts)) for parts in layers]
            elif consumed:
                pools[spec.name] = [_upload(layer[None], spec) for layer in swap_wire_axes(imported[spec.name], spec)]
            else:
                shape = swap_wire_axes(np.broadcast_to(0, (1, *spec.shape)), spec).shape
                pools[spec.name] = [mx.zeros(shape, MLX_DTYPES[spec.dtype]) for _ in range(spec.layers)]
        self._tenants[admission.slot] = tenant = Tenant(Needs.of(admission), caches, consumed, consumed)
        self._alone[tenant] = Group([tenant], self._table_row(admission), pools)

    def load(self, slot: int, tokens: int, imported: Mapping[str, np.ndarray]) -> None:
        """An import whose request is yet to be admitted. `tokens` is 0 if it has no paged state."""
        self.evict([slot])
        self.admit(Admission(slot, [0], 1, max(tokens, 1), (), Sampler(repetition_penalty=1)), imported)

    def copy(self, copy: Copy) -> None:
        """The whole state. The two share their caches' arrays until a step writes to one, which then copies them."""
        source = self._tenants[copy.source]
        group = self._alone.get(source) or self._batch
        assert group
        row = group.take([source])
        caches = {name: [replace(cache) for cache in layers] for name, layers in source.caches.items()}
        self.evict([copy.target])
        self._tenants[copy.target] = tenant = replace(source, caches=caches)
        self._alone[tenant] = Group([tenant], row.table, row.pools)
        mx.async_eval(list(self._alone[tenant].arrays()))

    def evict(self, slots: Sequence[int]) -> None:
        """Frees whatever these slots hold."""
        gone = [self._tenants.pop(slot) for slot in slots if slot in self._tenants]
        self._set_aside(gone)
        for tenant in gone:
            del self._alone[tenant]
            tenant.caches = {}

    def alone(self, slot: int) -> Group:
        tenant = self._tenants[slot]
        self._set_aside([tenant])
        return self._alone[tenant]

    def batch(self, slots: Sequence[int]) -> Group:
        tenants = [self._tenants[slot] for slot in slots]
        if not self._batch or self._batch.tenants != tenants:
            self._regroup(tenants)
        assert self._batch
        return self._batch

    def make_room(self, group: Group, tokens: int) -> None:
        """For each row to write that many positions past the most that it may have consumed."""
        for tenant in group.tenants:
            size = self._capacity.pages_for(tenant.fed - tenant.rejected + tokens) * self._capacity.page_tokens
            if size > tenant.positions:
                tenant.positions = size
                for caches in tenant.caches.values():
                    for cache in caches:
                        cache.parts = tuple(widen(part, size, axis=2) for part in cache.parts)
        size = 1 + max(tenant.positions for tenant in group.tenants)
        group.table = group.table._replace(tokens=widen(group.table.tokens, size, axis=1))

    def _set_aside(self, tenants: list[Tenant]) -> None:
        if self._batch and any(tenant not in self._alone for tenant in tenants):
            self._regroup([tenant for tenant in self._batch.tenants if tenant not in tenants])

    def _regroup(self, tenants: list[Tenant]) -> None:
        old, parts = self._batch, []
        for staying, run in groupby(tenants, lambda tenant: tenant not in self._alone):
            rows = list(run)
            parts += [old.take(rows)] if old and staying else [self._alone.pop(tenant) for tenant in rows]
        self._batch = Group.join(parts) if parts else None
        leaving = {tenant: old.take([tenant]) for tenant in old.tenants if tenant not in tenants} if old else {}
        self._alone |= leaving
        del old, parts  # So that each old array is freed as soon as it has been copied.
        # Until they are evaluated, the new arrays keep the old ones alive.
        mx.async_eval([list(group.arrays()) for group in (*leaving.values(), self._batch) if group])

    def _table_row(self, admission: Admission) -> Table:
        integers = dict(zip(fields.INTEGER_FIELDS, fields.integer_fields([admission]), strict=True))
        seed = integers.pop("seed").view(np.uint32)[None]
        # Several of Metal's operators do not take 64-bit integers.
        row = {name: np.minimum(value, 2**31 - 1).astype(np.int32) for name, value in integers.items()}
        row |= zip(fields.FLOAT_FIELDS, fields.float_fields([admission]), strict=True)
        marks, bias = np.zeros(1, np.int32), np.zeros(1, np.float32)
        if fields.is_adjusted(admission):
            marks, bias = fields.marks_and_bias(admission, self._vocab_size)
        # MLX checks no index, and even a chunk that does not end the prompt writes a token just past it.
        tokens = np.pad(fields.token_row(admission), (0, 1))
        row |= {"tokens": tokens[None], "marks": marks[None], "bias": bias[None], "seed": seed}
        return Table(pages=mx.array([0]), masks=mx.array([0]), **{name: mx.array(value) for name, value in row.items()})


def swap_wire_axes(rows: np.ndarray, spec: StateSpec) -> np.ndarray:
    """Slot state from the wire layout to the device's, or back. They differ for recurrent matrices."""
    return rows.swapaxes(-1, -2) if [name for name, _ in spec.axes[-2:]] == ["key", "value"] else rows


def _upload(array: np.ndarray, spec: StateSpec) -> mx.array:
    return from_numpy(array).astype(MLX_DTYPES[spec.dtype])


def _stack(arrays: Sequence[mx.array]) -> mx.array:
    if arrays[0].ndim == 2:
        width = max(array.shape[1] for array in arrays)
        arrays = [widen(array, width, axis=1) for array in arrays]
    return mx.concatenate(list(arrays))
