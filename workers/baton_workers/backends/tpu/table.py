"""The operators on the request table. A write that must not happen is aimed past the last slot, and dropped."""

import jax.numpy as jnp
from jax import Array

from baton_workers.backends.tpu.padding import LANES
from baton_workers.backends.tpu.physical import put
from baton_workers.backends.tpu.tiles import valid_kept
from baton_workers.models.batch import COUNT_SHIFT, NGRAM_LENGTHS, Layout, Table


def count_kept(table: Table, layout: Layout, sampled: Array) -> Array:
    slots, index = layout.slots[:, None], jnp.arange(layout.width)
    drafted = index < jnp.minimum(table.drafts[slots], layout.counts[:, None] - 1)
    accepted = drafted & (table.tokens[slots, table.known[slots] + index] == sampled.reshape(len(slots), -1))
    return jnp.where(layout.counts > 0, 1 + jnp.where(accepted, layout.width, index).min(1), 0)


def advance(table: Table, layout: Layout, sampled: Array, kept: Array) -> Table:
    slots, kept, nowhere = layout.slots, valid_kept(layout, kept), len(table.known)
    consumed, known = table.consumed[slots] + kept, table.known[slots]
    new = jnp.maximum(sampled, 0).reshape(len(slots), -1)  # One a row after a prefill.
    added = jnp.where(consumed < known, 0, jnp.minimum(kept, new.shape[1]))
    index = jnp.arange(new.shape[1])
    writers = jnp.where(index < added[:, None], slots[:, None], nowhere)
    stepped = jnp.where(kept > 0, slots, nowhere)
    return table._replace(
        tokens=table.tokens.at[writers, known[:, None] + index].set(new, mode="drop"),
        marks=table.marks.at[writers, new // LANES, new % LANES].add(1 << COUNT_SHIFT, mode="drop"),
        consumed=table.consumed.at[slots].set(consumed),
        known=table.known.at[slots].set(known + added),
        drafts=table.drafts.at[stepped].set(0, mode="drop"),
        masked=table.masked.at[stepped].set(0, mode="drop"),
    )


def add_draft(table: Table, slots: Array, index: int, tokens: Array) -> Table:
    return table._replace(
        tokens=put(table.tokens, (slots, table.known[slots] + index), jnp.maximum(tokens, 0)),
        drafts=table.drafts.at[slots].set(index + 1),
    )


def draft_ngrams(table: Table, slots: Array, count: int) -> Table:
    tokens, known, positions = table.tokens[slots], table.known[slots, None], table.tokens.shape[1]
    rows, ends = jnp.arange(len(slots))[:, None], jnp.arange(positions)

    # A match is ranked by its length, then by where it ends.
    matching, ranks = ends < known - 1, jnp.zeros_like(tokens)
    for back in range(max(NGRAM_LENGTHS)):
        matching &= (ends >= back) & (jnp.roll(tokens, back, axis=1) == tokens[rows, known - 1 - back])
        if back + 1 in NGRAM_LENGTHS:
            ranks = jnp.where(matching, (back + 1) * positions + ends, ranks)
    best = ranks.max(1, keepdims=True)

    # If what followed reaches the end, the text is a loop, and goes round again.
    following, index = best % positions + 1, jnp.arange(count)
    drafts = tokens[rows, following + index % jnp.maximum(known - following, 1)]
    writers = jnp.where(best > 0, slots[:, None], len(table.known))
    return table._replace(
        tokens=table.tokens.at[writers, known + index].set(drafts, mode="drop"),
        drafts=table.drafts.at[slots].set(jnp.where(best[:, 0] > 0, count, 0)),
    )
