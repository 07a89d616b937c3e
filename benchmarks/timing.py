"""Times PyTorch's operators: the Triton kernels on `cuda`, and the reference on `cpu`."""

import statistics
import time
from collections.abc import Callable

import torch

from baton_workers.backends.reference.ops import ReferenceOps

DTYPES = {"cuda": torch.bfloat16, "cpu": torch.float32}


def ops_for(device: str) -> ReferenceOps:
    if device == "cuda":
        from baton_workers.backends.cuda.ops import TritonOps

        return TritonOps()
    return ReferenceOps()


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
