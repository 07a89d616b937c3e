"""What the kernels share."""

from typing import Any

from jax.experimental.pallas import tpu as pltpu

Ref = Any
"""A block in VMEM, a table in SMEM, or a whole array in HBM."""


def largest_divisor(count: int, limit: int) -> int:
    return max(size for size in range(1, max(min(count, limit), 1) + 1) if count % size == 0)


def call_options(interpret: bool, *dimension_semantics: Any) -> dict[str, Any]:
    return {
        "compiler_params": pltpu.CompilerParams(dimension_semantics=dimension_semantics),
        "interpret": pltpu.InterpretParams() if interpret else False,
    }
