"""The tensors of safetensors files, with a matrix for each expert however they are stored.

Each is mapped by itself and only while it is used, so a worker reads what it takes, and keeps no file in its memory.
"""

import json
import re
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
from safetensors import SafetensorError, safe_open

from baton_store.snapshot.schema import DTYPES
from baton_workers.checkpoint.fp8 import FP8_BLOCK
from baton_workers.errors import SetupError

FP8 = "F8_E4M3"
FLOATS = ("BF16", "F16", "F32", "F64")

_FP8_SCALES = "_scale_inv"  # Despite the name, they multiply.
_NUMPY_CODES = {"F16": "<f2", "F32": "<f4", "F64": "<f8", "U32": "<u4", FP8: "u1"}
_NUMPY_DTYPES = {"BF16": DTYPES["bfloat16"]} | {name: np.dtype(code) for name, code in _NUMPY_CODES.items()}

# All of a layer's experts in one tensor, as transformers and as mlx-lm write them.
_FUSED = re.compile(r"(?P<module>.*)\.experts\.(?P<projection>gate_up_proj|down_proj)")
_STACKED = re.compile(r"(?P<module>.*)\.switch_mlp\.(?P<tensor>\w+\.\w+)")


class Stored(NamedTuple):
    shape: tuple[int, ...]
    dtype: str  # As safetensors names it.
    map: Callable[[], np.ndarray]
    scales: "Stored | None" = None  # Of an FP8 matrix.


def open_shard(path: Path) -> dict[str, Stored]:
    try:
        safe_open(path, framework="numpy")  # Only to check the file: it cannot give FP8 to NumPy.
        with path.open("rb") as file:
            header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
            base = file.tell()
    except (SafetensorError, OSError) as error:
        raise SetupError(f"cannot read {path}: {error}") from None
    header.pop("__metadata__", None)
    tensors: dict[str, Stored] = {}
    for name, entry in header.items():
        shape, dtype = tuple(entry["shape"]), entry["dtype"]
        mapped = partial(_map, path, base + entry["data_offsets"][0], shape, dtype)
        if len(shape) == 3 and dtype != FP8 and (experts := dict(_experts(name, shape))):
            for part, (expert, rows) in experts.items():
                tensors[part] = Stored(
                    (len(rows), shape[2]), dtype, partial(mapped, expert, slice(rows.start, rows.stop))
                )
        else:
            tensors[name] = Stored(shape, dtype, mapped)
    return tensors


def with_fp8_scales(tensors: Mapping[str, Stored]) -> dict[str, Stored]:
    """A matrix is FP8 if it has scales, whatever the config lists. They may lie in another shard."""
    result = dict(tensors)
    for name, codes in tensors.items():
        if codes.dtype == FP8 and len(codes.shape) == 2 and (scales := result.pop(name + _FP8_SCALES, None)):
            blocks = tuple(-(-size // FP8_BLOCK) for size in codes.shape)
            if scales.shape != blocks or scales.dtype not in FLOATS:
                found = f"{scales.dtype} {list(scales.shape)}"
                raise SetupError(f"tensor {name}{_FP8_SCALES} is {found}, but must be floats of shape {list(blocks)}")
            result[name] = codes._replace(scales=scales)
    return result


def _experts(name: str, shape: tuple[int, ...]) -> Iterator[tuple[str, tuple[int, range]]]:
    """The matrices in a tensor of experts: each one's name, expert and rows. None, for any other tensor."""
    experts, rows, _ = shape
    if match := _STACKED.fullmatch(name):
        parts = {match["tensor"]: range(rows)}
    elif not (match := _FUSED.fullmatch(name)):
        return
    elif match["projection"] == "down_proj":
        parts = {"down_proj.weight": range(rows)}
    else:
        parts = {"gate_proj.weight": range(rows // 2), "up_proj.weight": range(rows // 2, rows)}
    for expert in range(experts):
        yield from ((f"{match['module']}.experts.{expert}.{part}", (expert, span)) for part, span in parts.items())


def _map(path: Path, offset: int, shape: tuple[int, ...], dtype: str, *index: int | slice) -> np.ndarray:
    return np.asarray(np.memmap(path, _NUMPY_DTYPES[dtype], "r", offset, shape))[index]
