"""A JAX worker's lasting memory, and the small programs that change it between steps.

Each program has one shape, and donates what it changes, so none compiles twice and none copies a pool.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from baton_store.snapshot.schema import WIRE_PAGE_TOKENS, Kind, Schema, StateSpec
from baton_workers.backends.tpu.padding import LANES, SUBLANES, page_columns
from baton_workers.backends.tpu.physical import fold, pool_dtype, put, take_rows
from baton_workers.backends.tpu.programs import Programs
from baton_workers.engine import admissions as fields
from baton_workers.engine.capacity import Capacity
from baton_workers.engine.plan import Admission, Copy, PageGrant, Place
from baton_workers.engine.step import Memory
from baton_workers.errors import SetupError
from baton_workers.models.batch import MAX_DRAFTS, PADDING_SLOT, Table, mask_words
from baton_workers.models.mtp import MTP_HIDDEN

jax.tree_util.register_dataclass(Memory, data_fields=["table", "pools"], meta_fields=[])

_GRANTS_AT_ONCE = 256
_SEED = fields.INTEGER_FIELDS.index("seed")


def empty_memory(schema: Schema, capacity: Capacity, vocab_size: int, platform: str) -> Memory:
    slots, pools = capacity.slots + 1, {}
    for spec in schema:
        paged = capacity.pages + 1, capacity.page_tokens, page_columns(spec)
        shape = paged if spec.kind is Kind.PAGED else (slots + capacity.spare_slots, *spec.shape)
        # A step reads that one small pool itself, not through an operator.
        dtype = spec.dtype if spec.name == MTP_HIDDEN else pool_dtype(spec.dtype, platform)
        pools[spec.name] = [jnp.zeros(shape, dtype) for _ in range(spec.layers)]
    # In whole vectors, or XLA stores the masks transposed and turns all of them for every lookup.
    mask_rows = -(-mask_words(vocab_size) // (SUBLANES * LANES)) * SUBLANES
    table = Table(
        jnp.zeros((slots, capacity.positions), jnp.int32),
        jnp.zeros((slots, capacity.pages_for(capacity.positions)), jnp.int32),
        jnp.zeros((slots, -(-vocab_size // LANES), LANES), jnp.int32),
        jnp.zeros((slots, -(-vocab_size // LANES), LANES), jnp.float32),
        jnp.zeros((slots, 1 + MAX_DRAFTS, mask_rows, LANES), jnp.int32),
        *(jnp.zeros(slots, jnp.int32) for _ in fields.INTEGER_FIELDS),
        *(jnp.zeros(slots, jnp.float32) for _ in fields.FLOAT_FIELDS),
    )
    return Memory(table._replace(seed=jnp.zeros((slots, 2), jnp.uint32), logprobs=table.logprobs - 1), pools)


class Storage:
    """For one thread at a time: a donated array is dead from the moment of the call."""

    def __init__(self, schema: Schema, capacity: Capacity, vocab_size: int, programs: Programs) -> None:
        self._capacity, self._vocab_size, self._mesh = capacity, vocab_size, programs.mesh
        allocate = partial(empty_memory, schema, capacity, vocab_size, self._mesh.platform)
        try:
            self.memory = memory = jax.block_until_ready(programs.add(allocate)())
        except jax.errors.JaxRuntimeError as error:
            if "RESOURCE_EXHAUSTED" not in str(error):
                raise
            raise SetupError("the device has no room for this worker's state; lower --worker-memory") from None

        def integers(*shape: int) -> np.ndarray:
            return np.zeros(shape, np.int32)

        slot, table, by_token = integers(), memory.table, fold(integers(vocab_size))
        admit = partial(_admit, [spec.name for spec in schema if spec.kind is Kind.SLOT])
        small = integers(len(fields.INTEGER_FIELDS)), np.zeros(2, np.uint32), np.zeros(len(fields.FLOAT_FIELDS), "f4")
        self._admit = programs.add(admit, memory, slot, integers(capacity.positions), *small, donates=True)
        self._adjust = programs.add(_adjust, table, slot, by_token, by_token.astype(np.float32), donates=True)
        self._grant = programs.add(_grant, table.pages, integers(_GRANTS_AT_ONCE, 3), donates=True)
        self._mask = programs.add(_mask, table, slot, integers(*table.masks.shape[1:]), integers(), donates=True)
        self._copiers = {
            kind: programs.add(partial(copy_row, names), memory, integers(2, 1), donates=True)
            for kind in Kind
            if (names := [spec.name for spec in schema if spec.kind is kind])
        }
        self._drafts = programs.add(_drafts, table, slot)
        self._readers: dict[str, Callable[..., Array]] = {}
        self._writers: dict[str, Callable[..., list[Array]]] = {}
        for spec in schema:
            layers, at, rows = memory.pools[spec.name][:1], integers(1, 1), (1, 1, *spec.shape)
            if spec.kind is Kind.PAGED:
                layers, at = memory.pools[spec.name], integers(2, WIRE_PAGE_TOKENS)
                rows = WIRE_PAGE_TOKENS, spec.layers, math.prod(spec.shape)
            self._readers[spec.name] = programs.add(partial(_read, rows[-1]), layers, at)
            self._writers[spec.name] = programs.add(
                _write, layers, at, self._mesh.shaped(rows, layers[0].dtype), donates=True
            )

    def admit(self, admission: Admission) -> None:
        slot, tokens = np.int32(admission.slot), fields.token_row(admission)
        tokens = np.pad(tokens, (0, self._capacity.positions - len(tokens)))
        integers, floats = fields.integer_fields([admission])[:, 0], fields.float_fields([admission])[:, 0]
        seed = np.array([integers[_SEED]], "<i8").view("<u4")
        self.memory = self._admit(self.memory, slot, tokens, integers.astype(np.int32), seed, floats)
        if fields.is_adjusted(admission):
            marks, bias = fields.marks_and_bias(admission, self._vocab_size)
            self.memory.table = self._adjust(self.memory.table, slot, fold(marks), fold(bias))

    def grant(self, grants: Sequence[PageGrant]) -> None:
        for first in range(0, len(grants), _GRANTS_AT_ONCE):
            part = np.array(grants[first : first + _GRANTS_AT_ONCE], np.int32)
            pages = self._grant(self.memory.table.pages, np.pad(part, ((0, _GRANTS_AT_ONCE - len(part)), (0, 0))))
            self.memory.table = self.memory.table._replace(pages=pages)

    def copy(self, kind: Kind, copies: Sequence[Copy]) -> None:
        for copy in copies if kind in self._copiers else ():
            self.memory = self._copiers[kind](self.memory, np.array(copy, np.int32)[:, None])

    def mask(self, slot: int, masks: np.ndarray) -> None:
        """For the slot's next step."""
        padded = np.zeros(self.memory.table.masks.shape[1:], np.int32)
        padded.reshape(len(padded), -1)[: len(masks), : masks.shape[1]] = masks
        self.memory.table = self._mask(self.memory.table, np.int32(slot), padded, np.int32(len(masks)))

    def drafts(self, slot: int) -> Array:
        """Followed by -1."""
        return self._mesh.own(self._drafts(self.memory.table, np.int32(slot)))

    def read(self, spec: StateSpec, place: Place, span: range) -> list[Array]:
        """A rank's parts of these, joined along their first axis, begin with the bytes of its share of the rows."""
        pool = self.memory.pools[spec.name]
        return [self._readers[spec.name](pool[layers], at) for layers, at in self._pieces(spec, place, span)]

    def write(self, spec: StateSpec, place: Place, span: range, by_rank: np.ndarray) -> None:
        """`by_rank` is [rank, *wire axes]."""
        pool, pieces = self.memory.pools[spec.name], list(self._pieces(spec, place, span))
        if spec.kind is Kind.PAGED:
            padding = (0, 0), (0, -len(span) % WIRE_PAGE_TOKENS), (0, 0), (0, 0)
            rows = np.pad(by_rank.reshape(*by_rank.shape[:3], -1), padding)
        else:
            rows = by_rank[:, :, None]
        for (layers, at), part in zip(pieces, np.split(rows, len(pieces), axis=1), strict=True):
            joined = part.reshape(-1, *part.shape[2:]).view(pool[0].dtype)
            pool[layers] = self._writers[spec.name](pool[layers], at, joined)

    def _pieces(self, spec: StateSpec, place: Place, span: range) -> Iterator[tuple[slice, np.ndarray]]:
        """Which layers, and the indices in each: a slot, or the pages and offsets of a wire page's tokens."""
        if spec.kind is Kind.SLOT:
            yield from ((slice(layer, layer + 1), np.array([[place.slot]], np.int32)) for layer in span)
            return
        size = self._capacity.page_tokens
        for first in span[::WIRE_PAGE_TOKENS]:
            tokens = range(first, min(first + WIRE_PAGE_TOKENS, span.stop))
            at = np.zeros((2, WIRE_PAGE_TOKENS), np.int32)  # The rest falls on the padding page.
            at[:, : len(tokens)] = [place.pages[token // size] for token in tokens], [token % size for token in tokens]
            yield slice(None), at


def _admit(
    slot_pools: list[str], memory: Memory, slot: Array, tokens: Array, integers: Array, seed: Array, floats: Array
) -> Memory:
    # Until granted, its pages are the padding page: drafting may reach further than the scheduler has reckoned.
    row = dict(zip(fields.INTEGER_FIELDS + fields.FLOAT_FIELDS, [*integers, *floats], strict=True))
    row |= {"tokens": tokens, "pages": jnp.int32(0), "seed": seed}
    table = memory.table._replace(**{name: getattr(memory.table, name).at[slot].set(row[name]) for name in row})
    cleared = jnp.where(row["consumed"] == 0, slot, PADDING_SLOT)
    pools = {name: [pool.at[cleared].set(0) for pool in memory.pools[name]] for name in slot_pools}
    return Memory(table, memory.pools | pools)


def _adjust(table: Table, slot: Array, marks: Array, bias: Array) -> Table:
    return table._replace(marks=table.marks.at[slot].set(marks), bias=table.bias.at[slot].set(bias))


def _mask(table: Table, slot: Array, masks: Array, count: Array) -> Table:
    return table._replace(masks=table.masks.at[slot].set(masks), masked=table.masked.at[slot].set(count))


def copy_row(names: list[str], memory: Memory, copy: Array) -> Memory:
    """One slot or page of each of these pools, to another."""
    source, target = copy
    pools = {name: [put(pool, (target,), take_rows(pool, source)) for pool in memory.pools[name]] for name in names}
    return Memory(memory.table, memory.pools | pools)


def _grant(pages: Array, grants: Array) -> Array:
    return pages.at[grants[:, 0], grants[:, 1]].set(grants[:, 2])


def _drafts(table: Table, slot: Array) -> Array:
    index = jnp.arange(MAX_DRAFTS)
    return jnp.where(index < table.drafts[slot], table.tokens[slot, table.known[slot] + index], -1)


def _read(columns: int, layers: list[Array], at: Array) -> Array:
    return jnp.stack([pool[tuple(at)] for pool in layers], axis=1)[..., :columns]


def _write(layers: list[Array], at: Array, rows: Array) -> list[Array]:
    rows = jnp.pad(rows, [(0, 0)] * (rows.ndim - 1) + [(0, layers[0].shape[-1] - rows.shape[-1])])
    return [pool.at[tuple(at)].set(rows[:, layer]) for layer, pool in enumerate(layers)]
