"""A cut-down model for trying kernels: a real model's widths, but one layer of each kind and made-up weights."""

import sys
from copy import copy
from dataclasses import replace

import numpy as np

from baton_workers.checkpoint.tensors import RandomTensors, Shape
from baton_workers.models.block import Block
from baton_workers.models.decoder import LM_HEAD, Model
from baton_workers.models.experts import Experts
from baton_workers.models.latent_attention import LatentAttention

_VOCAB_SIZE = 8192
_EXPERTS = 16  # A real layer's would take gigabytes.
_TOP_K = 64  # Just below the check's longer prompt, so that the indexer must choose.


def probe_model(model: Model) -> Model:
    firsts = {type(block.mixer): block for block in reversed(model.blocks)}.values()
    blocks = [_cut_down(block) for block in model.blocks if block in firsts]
    # Pools count their layers from 0, so the first mixers must stay. Experts may begin only in a later layer.
    if sparse := next((block for block in model.blocks if isinstance(block.feed_forward, Experts)), None):
        blocks[-1].feed_forward = _cut_down(sparse).feed_forward
    head = copy(model.head)
    if head:
        head.block = _cut_down(head.block)
    vocab_size = min(model.vocab_size, _VOCAB_SIZE)
    return replace(model, blocks=blocks, head=head, tied=False, max_context=sys.maxsize, vocab_size=vocab_size)


def _cut_down(block: Block) -> Block:
    block = copy(block)
    if isinstance(block.mixer, LatentAttention) and (indexer := block.mixer.indexer):
        block.mixer = copy(block.mixer)
        block.mixer.indexer = replace(indexer, top_k=min(indexer.top_k, _TOP_K))
    if isinstance(block.feed_forward, Experts):
        routing = block.feed_forward.routing
        group = max(-(-_EXPERTS // routing.groups), -(-routing.chosen // routing.chosen_groups), 2)
        routing = routing._replace(experts=min(routing.experts, group * routing.groups))
        block.feed_forward = replace(block.feed_forward, routing=routing)
    return block


class ProbeTensors(RandomTensors):
    """Scaled so that every operator shows in the result, with logits too flat for rounding to change a draw."""

    def _whole(self, name: str, shape: Shape) -> np.ndarray:
        values = super()._whole(name, shape)
        if name == LM_HEAD:
            return values.astype(np.float32) / 64
        if name.endswith("A_log"):
            return values.astype(np.float32) - 3  # A memory of some tens of tokens.
        if name.endswith("e_score_correction_bias"):
            return values.astype(np.float32) * 512  # So far apart that rounding seldom changes a choice of experts.
        if len(shape) == 1:
            return values.astype(np.float32) * 8 + 1
        return values.astype(np.float32) * 16 if len(shape) == 3 else values
