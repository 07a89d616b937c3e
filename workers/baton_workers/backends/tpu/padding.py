"""The room that a TPU's vectors add to paged state. It needs no JAX, so that `baton plan` can count it."""

import math

from baton_store.snapshot.schema import DTYPES, Kind, Schema, StateSpec, row_bytes

SUBLANES, LANES = 8, 128  # The shape of a TPU's vectors.


def page_columns(spec: StateSpec) -> int:
    """A kernel can copy a page only if its rows are whole vectors, so a row that is one latent or key is padded."""
    size = math.prod(spec.shape)
    return size + -size % LANES if len(spec.shape) == 1 else size


def token_padding(schema: Schema) -> int:
    """In bytes."""
    paged = [spec for spec in schema if spec.kind is Kind.PAGED]
    padded = sum(spec.layers * page_columns(spec) * DTYPES[spec.dtype].itemsize for spec in paged)
    return padded - row_bytes(paged, Kind.PAGED)
