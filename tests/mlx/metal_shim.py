"""A stand-in for `mx.fast.metal_kernel` that compiles the kernel's source as C++ and runs it on the CPU."""

import ctypes
import functools
import math
import subprocess
import tempfile
from pathlib import Path

import mlx.core as mx
import numpy as np

from tests.support.programs import require

C_TYPES = {mx.float32: "float", mx.int32: "int32_t", mx.bool_: "bool"}
MARGIN = 64  # Floats on each side of an output, which the kernel must leave alone.
PROGRAM = """
#include "metal_shim.h"
template <{template_parameters}>
void kernel_body({parameters}, uint3 thread_position_in_grid, uint3 thread_position_in_threadgroup,
                 uint thread_index_in_simdgroup) {{
{source}
}}
static void** buffers;
extern "C" bool launch(void** arguments, uint3* sizes) {{
    buffers = arguments;
    return shim::dispatch(sizes[0], sizes[1], {uses_simd}, [](Thread thread) {{
        kernel_body<{template_values}>({arguments}, thread.in_grid, thread.in_threadgroup, thread.lane);
    }});
}}
"""


def metal_kernel(name, input_names, output_names, source):
    def call(*, inputs, template, grid, threadgroup, output_shapes, output_dtypes):
        assert math.prod(threadgroup) <= 1024 and set(output_dtypes) == {mx.float32}
        buffers, parameters, arguments = [], [], []

        def bind(name, c_type, buffer):
            """MLX passes a scalar by reference, and any other array as a pointer."""
            parameters.append(f"{c_type}{'*' if buffer.ndim else '&'} {name}")
            arguments.append(f"{'' if buffer.ndim else '*'}({c_type}*)buffers[{len(buffers)}]")
            buffers.append(buffer)

        for input_name, array in zip(input_names, map(mx.array, inputs), strict=True):
            bind(input_name, f"const {C_TYPES[array.dtype]}", np.array(array, order="C"))
            if f"{input_name}_shape" in source:
                bind(f"{input_name}_shape", "const int", np.array(array.shape, np.int32))
        # NaN shows an element that the kernel did not write.
        outputs = [np.full(math.prod(shape) + 2 * MARGIN, np.nan, np.float32) for shape in output_shapes]
        for output_name, output in zip(output_names, outputs, strict=True):
            bind(output_name, "float", output[MARGIN:-MARGIN])

        kinds = {bool: "bool", int: "int", mx.Dtype: "typename"}
        values = [C_TYPES[value] if isinstance(value, mx.Dtype) else str(int(value)) for _, value in template]
        launch = _compile(
            PROGRAM.format(
                template_parameters=", ".join(f"{kinds[type(value)]} {key}" for key, value in template),
                template_values=", ".join(values),
                parameters=", ".join(parameters),
                arguments=", ".join(arguments),
                source=source,
                uses_simd=int("simd_" in source),
            )
        )
        pointers = (ctypes.c_void_p * len(buffers))(*(buffer.ctypes.data for buffer in buffers))
        assert launch(pointers, (ctypes.c_uint * 6)(*grid, *threadgroup)), f"the lanes of {name} diverged"
        for output in outputs:
            assert np.isnan(output[:MARGIN]).all() and np.isnan(output[-MARGIN:]).all(), f"{name} wrote out of bounds"
        return [mx.array(out[MARGIN:-MARGIN].reshape(shape)) for out, shape in zip(outputs, output_shapes, strict=True)]

    return call


def compiler():
    return require("g++", "`apt-get install g++`")


@functools.cache
def _compile(program):
    with tempfile.TemporaryDirectory() as folder:
        library = f"{folder}/kernel.so"
        # Metal's language is C++14, and has no double.
        flags = ["-std=c++14", "-Werror=double-promotion", "-shared", "-fPIC", "-I", Path(__file__).parent]
        subprocess.run([compiler(), *flags, "-x", "c++", "-", "-o", library], input=program.encode(), check=True)
        launch = ctypes.CDLL(library).launch
    launch.restype = ctypes.c_bool
    return launch
