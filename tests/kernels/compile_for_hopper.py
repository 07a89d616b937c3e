"""Compiles, without a GPU, every kernel that a model's steps launch. Run as a program, since Triton must not interpret.

Usage: python -m tests.kernels.compile_for_hopper FOLDER DTYPE SPECULATE [SPARSE_PAGES]
Prints each kernel's name and shared memory.
"""

import sys
from dataclasses import replace
from pathlib import Path

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

from baton_workers.backends.cuda.ops import TritonOps
from baton_workers.backends.reference.storage import TORCH_DTYPES, Storage
from baton_workers.config import EngineConfig, Speculation
from baton_workers.engine.capacity import Capacity
from baton_workers.engine.step import Steps
from baton_workers.models.batch import Phase, pack_layout
from baton_workers.models.ops import Fp8Weight
from baton_workers.models.rope import ROPE_TABLE


class AbsentHopper:
    def get_current_target(self):
        return GPUTarget("cuda", 90, 32)

    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return 0


def compile_steps(folder, dtype, speculate, sparse_pages=None):
    """On PyTorch's meta device, whose tensors have shapes and strides but no memory."""
    kernels, launch = {}, JITFunction.run

    def compile_only(function, *args, grid, warmup, **kwargs):
        kernel = launch(function, *args, grid=grid, warmup=True, **kwargs)
        kernels[kernel.hash] = kernel

    torch.Tensor.is_cuda = True  # Launches are then shaped as they are for a GPU, not for the interpreter.
    triton.runtime.driver.set_active(AbsentHopper())
    JITFunction.run = compile_only

    config = EngineConfig(folder, dtype=dtype, random_weights=True, speculation=Speculation.parse(speculate))
    model, tensors, speculation = replace(config, sparse_pages=sparse_pages and int(sparse_pages)).open()
    weights = {ROPE_TABLE: torch.empty(8, model.rope.dims, device="meta")} if model.rope else {}
    for name, weight in model.weights().items():
        weights[name] = torch.empty(weight.shape, dtype=TORCH_DTYPES[weight.dtype or dtype], device="meta")
        if weight.product and tensors.is_fp8(next(iter(weight.sources))):
            scales = torch.empty(weight.shape[0], weight.shape[1] // 128, device="meta")
            weights[name] = Fp8Weight(weights[name].to(torch.uint8), scales, 128, None)
    memory = Storage(model.schema(dtype), Capacity(256, 8, 64, 512, 512), model.vocab_size, torch.device("meta")).memory

    def layout(phase, rows, tokens):
        packed = pack_layout(phase, range(rows), [tokens] * rows)
        return packed.on(torch.from_numpy(packed.buffer).to("meta"))

    for saves_states in (False, True):
        steps = Steps(model, TritonOps(saves_states), weights)
        steps.prefill(memory, layout(Phase.PREFILL, 2, 300))
        for rows in (1, 256):
            steps.decode(memory, layout(Phase.DECODE, rows, 1))
            if speculation.drafts:
                steps.decode(memory, layout(Phase.VERIFY, rows, 1 + speculation.drafts))
                steps.draft(memory, layout(Phase.DECODE, rows, 1), speculation.drafts)
    return list(kernels.values())


if __name__ == "__main__":
    for kernel in compile_steps(Path(sys.argv[1]), *sys.argv[2:]):
        print(kernel.name, kernel.metadata.shared)
