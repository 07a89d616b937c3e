"""The two ways to commit a verify step, for one delta-rule layer of Qwen3.5-9B: `python -m benchmarks.commit cuda`.

Each row verifies four tokens and keeps three. Prints milliseconds for verifying and committing together.
"""

import json
import sys

import torch

from baton_workers.backends.reference.ops import ReferenceOps
from baton_workers.models.batch import Batch, Phase, pack_layout
from baton_workers.models.ops import DeltaInputs
from benchmarks.timing import DTYPES, milliseconds, ops_for

_KEY_HEADS, _VALUE_HEADS, _DIM, _TOKENS = 16, 32, 128, 4


def compare(ops: ReferenceOps, rows: int, device: str) -> dict[str, float]:
    dtype = DTYPES[device]
    packed = pack_layout(Phase.VERIFY, range(1, rows + 1), [_TOKENS] * rows)
    batch = Batch(packed.on(torch.from_numpy(packed.buffer).to(device)), positions=None, pages=None)
    with torch.device(device):
        qkv = torch.randn(rows * _TOKENS, 2 * _KEY_HEADS + _VALUE_HEADS, _DIM, dtype=dtype)
        a, b = torch.randn(2, rows * _TOKENS, _VALUE_HEADS, dtype=dtype)
        q, k, v = qkv.split([_KEY_HEADS, _KEY_HEADS, _VALUE_HEADS], dim=1)
        inputs = DeltaInputs(q, k, v, a, b, torch.randn(_VALUE_HEADS), torch.randn(_VALUE_HEADS))
        states, kept = torch.randn(rows + 1, _VALUE_HEADS, _DIM, _DIM), torch.full([rows], _TOKENS - 1)

    def by_saved_states() -> None:
        ops.accept_state(ops.verify_with_states(inputs, states, batch)[1], states, batch.layout, kept)

    def by_replay() -> None:
        ops.delta_rule(inputs, states, batch)
        ops.replay(inputs, states, batch, kept)

    return {"saved": milliseconds(by_saved_states, device), "replay": milliseconds(by_replay, device)}


def main(device: str) -> None:
    sizes = (1, 16, 256) if device == "cuda" else (1, 16)
    print(json.dumps({rows: compare(ops_for(device), rows, device) for rows in sizes}))


if __name__ == "__main__":
    main(sys.argv[1])
