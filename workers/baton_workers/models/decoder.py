"""A decoder-only language model. Families differ only in the blocks that they give it."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from baton_store.snapshot.schema import StateSpec
from baton_workers.models.batch import Array
from baton_workers.models.block import Block
from baton_workers.models.mtp import MtpHead
from baton_workers.models.parts import Norm, Pass, Weight
from baton_workers.models.rope import Rope

EMBEDDINGS = "model.embed_tokens.weight"
LM_HEAD = "lm_head.weight"


@dataclass(frozen=True)
class Model:
    vocab_size: int
    max_context: int
    tied: bool
    blocks: Sequence[Block]
    norm: Norm
    rope: Rope
    head: MtpHead | None = None

    def weights(self) -> dict[str, Weight]:
        tables = [EMBEDDINGS] if self.tied else [EMBEDDINGS, LM_HEAD]
        weights = {name: Weight({name: (self.vocab_size, self.norm.width)}) for name in tables}
        for block in self.blocks:
            weights |= block.weights()
        return weights | self.norm.weights() | (self.head.weights() if self.head else {})

    def weight_bytes(self, dtype: str) -> int:
        return sum(weight.size_bytes(dtype) for weight in self.weights().values())

    def schema(self, dtype: str) -> list[StateSpec]:
        layers = Counter(spec for block in self.blocks for spec in block.mixer.state(dtype))
        schema = [replace(spec, layers=count) for spec, count in layers.items()]
        return schema + (self.head.state(dtype) if self.head else [])

    def identity(self) -> dict[str, Any]:
        """The settings that change its answers but not its tensors. Stored fingerprints rest on these exact keys."""
        rope = self.rope
        return {
            "norm": [self.norm.eps, float(self.norm.offset)],
            "rope": [rope.dims, rope.theta, float(rope.factor), rope.ramp, rope.original_context],
        }

    def embed(self, run: Pass, ids: Array) -> Array:
        return run.ops.embed(run.weights[EMBEDDINGS], ids)

    def __call__(self, run: Pass, ids: Array) -> Array:
        """Each token's hidden state, after the final norm."""
        x, residual = self.embed(run, ids), None
        for block in self.blocks:
            x, residual = block(run, x, residual)
        return self.norm(run, x, residual)[0]

    def logits(self, run: Pass, hidden: Array) -> Array:
        return run.ops.linear(hidden, run.weights[EMBEDDINGS if self.tied else LM_HEAD])
