"""A decoder-only language model. Families differ only in the blocks that they give it."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from baton_store.snapshot.schema import StateSpec
from baton_workers.errors import SetupError
from baton_workers.models.batch import Array
from baton_workers.models.block import Block
from baton_workers.models.latent_attention import LatentAttention
from baton_workers.models.mtp import MtpHead
from baton_workers.models.parts import Norm, Pass, Weight
from baton_workers.models.rope import Rope
from baton_workers.models.sharding import Cut, Rank

LM_HEAD = "lm_head.weight"
MAX_PAGE_BUDGET = 4096  # Twice the most that a top k of 2,048 can touch.


@dataclass(frozen=True)
class Model:
    vocab_size: int
    max_context: int
    tied: bool
    blocks: Sequence[Block]
    norm: Norm
    rope: Rope | None = None
    head: MtpHead | None = None
    head_prefix: str = "mtp."  # Of the head's tensors, which a checkpoint may hold whether or not the head runs.
    embeddings: str = "model.embed_tokens.weight"
    settings: Mapping[str, Any] = field(default_factory=dict)  # The family's own part of `identity`.
    scratch_bytes: int = 0  # What its operators need besides their activations.
    page_budget: int | None = None  # As in `Pass`.
    rank: Rank = field(default_factory=Rank)

    def weights(self) -> dict[str, Weight]:
        tables = [self.embeddings] if self.tied else [self.embeddings, LM_HEAD]
        weights = {name: Weight({name: (self.vocab_size, self.norm.width)}).divided(self.rank) for name in tables}
        for block in self.blocks:
            weights |= block.weights()
        return weights | self.norm.weights() | (self.head.weights() if self.head else {})

    def weight_bytes(self, dtype: str) -> int:
        return sum(weight.size_bytes(dtype) for weight in self.weights().values())

    def shard(self, rank: Rank) -> "Model":
        """What one rank runs. Raises SetupError if the model cannot be divided among that many."""
        if rank.degree == 1:
            return self
        blocks = [block.shard(rank) for block in self.blocks]
        return replace(self, blocks=blocks, head=self.head and self.head.shard(rank), rank=rank)

    def state_cuts(self) -> dict[str, Cut]:
        if self.rank.degree == 1:
            return {}
        blocks = [*self.blocks, *([self.head.block] if self.head else [])]
        return {name: cut for block in blocks for name, cut in block.mixer.state_cuts().items()}

    def with_page_budget(self, pages: int) -> "Model":
        if not any(isinstance(block.mixer, LatentAttention) and block.mixer.indexer for block in self.blocks):
            raise SetupError("--sparse-pages needs a model with sparse attention, such as GLM-5 or DeepSeek-V3.2")
        if not 1 <= pages <= MAX_PAGE_BUDGET:
            raise SetupError(f"--sparse-pages must be from 1 to {MAX_PAGE_BUDGET}, not {pages}")
        return replace(self, page_budget=pages)

    def table_bytes(self, positions: int) -> int:
        return 4 * positions * self.rope.dims if self.rope else 0

    def widest_activation(self) -> int:
        """The most values that any one operator of a block makes for a token."""
        return max(weight.outputs or weight.shape[0] for block in self.blocks for weight in block.weights().values())

    def schema(self, dtype: str) -> list[StateSpec]:
        layers = Counter(spec for block in self.blocks for spec in block.mixer.state(dtype))
        schema = [replace(spec, layers=count) for spec, count in layers.items()]
        return schema + (self.head.state(dtype) if self.head else [])

    def identity(self) -> dict[str, Any]:
        """The settings that change its answers but not its tensors. Stored fingerprints rest on these exact keys."""
        rope = self.rope.identity() if self.rope else {}
        approximation = {"page_budget": self.page_budget} if self.page_budget else {}
        return {"norm": [self.norm.eps, float(self.norm.offset)], **rope, **approximation, **self.settings}

    def embed(self, run: Pass, ids: Array) -> Array:
        return (run.ranks if self.rank.degree > 1 else run.ops).embed(run.weights[self.embeddings], ids)

    def __call__(self, run: Pass, ids: Array) -> Array:
        """Each token's hidden state, after the final norm."""
        run = replace(run, page_budget=self.page_budget)
        x, residual = self.embed(run, ids), None
        for block in self.blocks:
            x, residual = block(run, x, residual)
        return self.norm(run, x, residual)[0]

    def logits(self, run: Pass, hidden: Array) -> Array:
        """All of them, on every rank. So every rank samples the same tokens, and none need be sent."""
        logits = run.ops.linear(hidden, run.weights[self.embeddings if self.tied else LM_HEAD])
        return run.ranks.join(logits, self.vocab_size) if self.rank.degree > 1 else logits
