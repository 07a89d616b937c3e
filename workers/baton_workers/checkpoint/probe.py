"""A cut-down model for trying kernels: a real model's widths, but one layer of each kind and made-up weights."""

import sys
from dataclasses import replace

import numpy as np

from baton_workers.checkpoint.tensors import RandomTensors, Shape
from baton_workers.models.decoder import LM_HEAD, Model

_VOCAB_SIZE = 8192


def probe_model(model: Model) -> Model:
    firsts = {type(block.mixer): block for block in reversed(model.blocks)}.values()
    blocks = [block for block in model.blocks if block in firsts]
    return replace(
        model, blocks=blocks, tied=False, max_context=sys.maxsize, vocab_size=min(model.vocab_size, _VOCAB_SIZE)
    )


class ProbeTensors(RandomTensors):
    """Scaled so that every operator shows in the result, with logits too flat for rounding to change a draw."""

    def read(self, name: str, shape: Shape) -> np.ndarray:
        values = super().read(name, shape)
        if name == LM_HEAD:
            return values.astype(np.float32) / 64
        if name.endswith("A_log"):
            return values.astype(np.float32) - 3  # A memory of some tens of tokens.
        if len(shape) == 1:
            return values.astype(np.float32) * 8 + 1
        return values.astype(np.float32) * 16 if len(shape) == 3 else values
