"""The chunked form of gated linear attention, with 16 heads of width 128: `python -m benchmarks.gla cuda`.

Prints milliseconds for one prompt, with initial and final state. On a GPU that has flash-linear-attention, also its
`chunk_gla`, which is given its log-decays ready made.
"""

import argparse
import json
from importlib.util import find_spec

import torch
import torch.nn.functional as F

from baton_workers.models.batch import Batch, Phase, pack_layout
from baton_workers.models.ops import GlaInputs, GlaRule
from benchmarks.timing import DTYPES, milliseconds, ops_for

_HEADS, _DIM = 16, 128


def measure(device: str, tokens: int) -> dict[str, float]:
    ops, packed, rule = ops_for(device), pack_layout(Phase.PREFILL, [1], [tokens]), GlaRule(_DIM**-0.5, softness=16)
    batch = Batch(packed.on(torch.from_numpy(packed.buffer).to(device)), positions=None, pages=None)
    q, k, v, forget = torch.randn(4, tokens, _HEADS, _DIM, dtype=DTYPES[device], device=device)
    states = torch.randn(2, _HEADS, _DIM, _DIM, device=device)
    figures = {"baton": milliseconds(lambda: ops.gla(GlaInputs(q, k, v, forget), rule, states, batch), device)}
    if device == "cuda" and find_spec("fla"):
        from fla.ops.gla import chunk_gla

        terms = q[None], k[None], v[None], F.logsigmoid(forget[None]) / rule.softness
        figures["flash-linear-attention"] = milliseconds(
            lambda: chunk_gla(*terms, initial_state=states[1:], output_final_state=True), device
        )
    return figures


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("device", choices=DTYPES)
    parser.add_argument("--tokens", type=int, default=8192)
    arguments = parser.parse_args()
    print(json.dumps(measure(arguments.device, arguments.tokens)))
