"""The multi-token prediction head: one more layer, which guesses the token after next.

Its row t reads the model's output at t and the token at t + 1, and predicts the token at t + 2. Fed its own output and
that guess, it goes on to the next. It has its own paged cache.
"""

from copy import copy
from dataclasses import replace
from typing import NamedTuple, Self

from baton_store.snapshot.schema import Kind, StateSpec
from baton_workers.models.batch import Array
from baton_workers.models.block import Block
from baton_workers.models.parts import Linear, Norm, Pass, Weight
from baton_workers.models.sharding import Rank

MTP_CACHE = "mtp.kv"
MTP_HIDDEN = "mtp.hidden"  # The head's output at the last consumed token, from which drafting starts.


class HeadNames(NamedTuple):
    """Of the tensors around its layer."""

    module: str
    embedding_norm: str
    hidden_norm: str
    merge: str
    norm: str


_QWEN_NAMES = HeadNames("mtp", "pre_fc_norm_embedding", "pre_fc_norm_hidden", "fc", "norm")


class MtpHead:
    def __init__(self, block: Block, like: Norm, names: HeadNames = _QWEN_NAMES) -> None:
        self.block = block
        self.embedding_norm = like.named(f"{names.module}.{names.embedding_norm}")
        self.hidden_norm = like.named(f"{names.module}.{names.hidden_norm}")
        self.merge = Linear(names.module, 2 * like.width, {names.merge: like.width})
        self.norm = like.named(f"{names.module}.{names.norm}")

    def weights(self) -> dict[str, Weight]:
        norms = self.embedding_norm.weights() | self.hidden_norm.weights() | self.norm.weights()
        return norms | self.merge.weights() | self.block.weights()

    def state(self, dtype: str) -> list[StateSpec]:
        hidden = StateSpec(MTP_HIDDEN, Kind.SLOT, (("dim", self.norm.width),), dtype)
        return [replace(spec, speculative=True) for spec in (*self.block.mixer.state(dtype), hidden)]

    def shard(self, rank: Rank) -> Self:
        own = copy(self)
        own.block = self.block.shard(rank)
        return own

    def __call__(self, run: Pass, next_embeddings: Array, hidden: Array) -> Array:
        next_embeddings, _ = self.embedding_norm(run, next_embeddings)
        hidden, _ = self.hidden_norm(run, hidden)
        x, residual = self.block(run, self.merge(run, run.ops.join(next_embeddings, hidden)), None)
        return self.norm(run, x, residual)[0]
