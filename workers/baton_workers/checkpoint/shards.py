"""The tensors of safetensors files, in one form however they are stored: in floats, and a matrix for each expert."""

import json
import re
from collections.abc import Callable, Iterator, Mapping
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np
from safetensors import SafetensorError, safe_open

from baton_workers.checkpoint.quantised import FP8_BLOCK
from baton_workers.errors import SetupError

_FP8 = "F8_E4M3"
_FP8_SCALES = "_scale_inv"  # Despite the name, they multiply.
_FP8_VALUES = np.arange(256, dtype=np.uint8).view(ml_dtypes.float8_e4m3fn).astype(np.float32)

# All of a layer's experts in one tensor, as transformers and as mlx-lm write them.
_FUSED = re.compile(r"(?P<module>.*)\.experts\.(?P<projection>gate_up_proj|down_proj)")
_STACKED = re.compile(r"(?P<module>.*)\.switch_mlp\.(?P<tensor>\w+\.\w+)")


class Stored(NamedTuple):
    shape: tuple[int, ...]
    dtype: str  # As safetensors names it.
    read: Callable[[], np.ndarray]


def open_shard(path: Path) -> dict[str, Stored]:
    try:
        file = safe_open(path, framework="numpy")
    except (SafetensorError, OSError) as error:
        raise SetupError(f"cannot read {path}: {error}") from None
    header = cache(partial(_header, path))
    tensors: dict[str, Stored] = {}
    for name in file.offset_keys():
        view = file.get_slice(name)
        shape, dtype = tuple(view.get_shape()), view.get_dtype()
        if dtype == _FP8:
            tensors[name] = Stored(shape, dtype, partial(_read_fp8, path, header, name))
        elif len(shape) == 3 and (experts := dict(_experts(name, shape))):
            for part, (expert, rows) in experts.items():
                tensors[part] = Stored((len(rows), shape[2]), dtype, partial(_read_rows, view, expert, rows))
        else:
            tensors[name] = Stored(shape, dtype, partial(file.get_tensor, name))
    return tensors


def with_fp8_scaled(tensors: Mapping[str, Stored]) -> dict[str, Stored]:
    """A matrix is FP8 if it has scales, whatever the config lists. They may lie in another shard."""
    result = dict(tensors)
    for name, codes in tensors.items():
        if codes.dtype == _FP8 and len(codes.shape) == 2 and (scales := result.pop(name + _FP8_SCALES, None)):
            blocks = tuple(-(-size // FP8_BLOCK) for size in codes.shape)
            if scales.shape != blocks or scales.dtype not in ("BF16", "F16", "F32"):
                found = f"{scales.dtype} {list(scales.shape)}"
                raise SetupError(f"tensor {name}{_FP8_SCALES} is {found}, but must be floats of shape {list(blocks)}")
            result[name] = Stored(codes.shape, "F32", partial(_scaled, codes, scales))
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


def _read_rows(view: Any, expert: int, rows: range) -> np.ndarray:
    return view[expert, rows.start : rows.stop]


def _header(path: Path) -> tuple[dict[str, Any], int]:
    """With the place where the tensors begin. `safe_open` has checked both."""
    with path.open("rb") as file:
        size = int.from_bytes(file.read(8), "little")
        return json.loads(file.read(size)), 8 + size


def _read_fp8(path: Path, header: Callable[[], tuple[dict[str, Any], int]], name: str) -> np.ndarray:
    """safetensors cannot give FP8 to NumPy."""
    entries, base = header()
    start, stop = entries[name]["data_offsets"]
    return _FP8_VALUES[np.fromfile(path, np.uint8, stop - start, offset=base + start)].reshape(entries[name]["shape"])


def _scaled(codes: Stored, scales: Stored) -> np.ndarray:
    values = codes.read()
    by_column = scales.read().astype(np.float32).repeat(FP8_BLOCK, axis=1)[:, : values.shape[1]]
    for block, factors in enumerate(by_column):
        values[block * FP8_BLOCK : (block + 1) * FP8_BLOCK] *= factors
    return values
