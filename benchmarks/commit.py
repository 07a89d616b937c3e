"""The two ways to commit a verify step, for one delta-rule layer of Qwen3.5-9B: `python -m benchmarks.commit cuda`.

Each row verifies four tokens and keeps three. Prints milliseconds for verifying and committing together.
"""

import json
import statistics
import sys
import time
from collections.abc import Callable

import torch

from baton_workers.backends.reference.ops import ReferenceOps
from baton_workers.models.batch import Batch, Phase, pack_layout
from baton_workers.models.ops import DeltaInputs

_KEY_HEADS, _VALUE_HEADS, _DIM, _TOKENS = 16, 32, 128, 4


def milliseconds(work: Callable[[], object], device: str) -> float:
    if device == "cuda":
        from triton.testing import do_bench_cudagraph

        return round(do_bench_cudagraph(work, return_mode="median"), 4)
    seconds = []
    for _ in range(15):
        started = time.perf_counter()
        work()
        seconds.append(time.perf_counter() - started)
    return round(1000 * statistics.median(seconds), 2)


def compare(ops: ReferenceOps, rows: int, device: str) -> dict[str, float]:
    dtype = torch.bfloat16 if device == "cuda" else torch.float32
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


def main(backend: str) -> None:
    if backend == "cuda":
        from baton_workers.backends.cuda.ops import TritonOps

        print(json.dumps({rows: compare(TritonOps(), rows, "cuda") for rows in (1, 16, 256)}))
    else:
        print(json.dumps({rows: compare(ReferenceOps(), rows, "cpu") for rows in (1, 16)}))


if __name__ == "__main__":
    main(sys.argv[1])
