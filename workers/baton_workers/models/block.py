"""One pre-norm layer."""

from copy import copy
from typing import Self

from baton_workers.models.batch import Array
from baton_workers.models.parts import FeedForward, Mixer, Norm, Pass, Weight
from baton_workers.models.sharding import Rank


class Block:
    def __init__(
        self,
        module: str,
        mixer: Mixer,
        feed_forward: FeedForward,
        like: Norm,
        norms: tuple[str, str] = ("input_layernorm", "post_attention_layernorm"),
    ) -> None:
        """Its two norms have the width, epsilon and offset of `like`."""
        self.mixer, self.feed_forward = mixer, feed_forward
        self.mixer_norm, self.feed_forward_norm = (like.named(f"{module}.{name}") for name in norms)

    def weights(self) -> dict[str, Weight]:
        norms = self.mixer_norm.weights() | self.feed_forward_norm.weights()
        return norms | self.mixer.weights() | self.feed_forward.weights()

    def shard(self, rank: Rank) -> Self:
        own = copy(self)
        own.mixer, own.feed_forward = self.mixer.shard(rank), self.feed_forward.shard(rank)
        return own

    def __call__(self, run: Pass, x: Array, residual: Array | None) -> tuple[Array, Array]:
        """The stream is x + residual. Each sum is left to the next norm, which does both in one pass."""
        x, residual = self.mixer_norm(run, x, residual)
        x, residual = self.feed_forward_norm(run, self.mixer(run, x), residual)
        return self.feed_forward(run, x), residual
