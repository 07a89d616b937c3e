"""Where a model's tensors come from: safetensors files, or a seeded generator."""

import math
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any, Protocol

import numpy as np
from blake3 import blake3
from safetensors import SafetensorError, safe_open

from baton_store.snapshot.schema import DTYPES
from baton_workers.checkpoint.settings import Settings
from baton_workers.errors import SetupError

INDEX_FILE = "model.safetensors.index.json"

Shape = tuple[int, ...]

# Models name their tensors as text-only checkpoints do. Multimodal ones nest them one level deeper.
_TEXT_PREFIX = "model."
_NESTED_PREFIX = "model.language_model."
_VISION_PREFIXES = ("model.visual.", "visual.")
_STORED_ROPE_SUFFIX = ".rotary_emb.inv_freq"  # Old Llama checkpoints store what the config already says.
_FLOAT_DTYPES = ("BF16", "F16", "F32", "F64")


class Tensors(Protocol):
    def check(self, wanted: Mapping[str, Shape], unused: Collection[str]) -> None:
        """Raises SetupError unless it holds all of `wanted`, and nothing else but names with an `unused` prefix."""

    def read(self, name: str, shape: Shape) -> np.ndarray: ...

    def identify(self, name: str, values: np.ndarray) -> bytes:
        """A digest that differs if the values that `read` gave do."""


def shard_names(folder: Path) -> list[str]:
    if not (folder / INDEX_FILE).exists():
        return ["model.safetensors"]
    shards = Settings.read(folder / INDEX_FILE).section("weight_map").values.values()
    for shard in shards:
        if not isinstance(shard, str) or Path(shard).name != shard:
            raise SetupError(f"{INDEX_FILE} names {shard!r}, which is not a file beside it")
    return sorted(set(shards))


class StoredTensors:
    def __init__(self, folder: Path) -> None:
        self._files: dict[str, Any] = {}  # By stored name.
        for shard in shard_names(folder):
            if not (folder / shard).exists():
                raise SetupError(f"{folder} has no {shard}; Baton reads safetensors weights only")
            try:
                file = safe_open(folder / shard, framework="numpy")
            except (SafetensorError, OSError) as error:
                raise SetupError(f"cannot read {folder / shard}: {error}") from None
            self._files |= dict.fromkeys(file.keys(), file)
        if any(name.startswith("language_model.model.") for name in self._files):
            raise SetupError(f"{folder} holds MLX-converted weights, which are not supported; use the original ones")
        self._nested = any(name.startswith(_NESTED_PREFIX) for name in self._files)

    @property
    def names(self) -> Collection[str]:
        return self._files.keys()

    def check(self, wanted: Mapping[str, Shape], unused: Collection[str]) -> None:
        stored = {self._stored_name(name): shape for name, shape in wanted.items()}
        _refuse_any("the checkpoint lacks tensor", [name for name in stored if name not in self._files])
        passed_over = (*unused, *_VISION_PREFIXES)
        extra = [
            n for n in self._files.keys() - stored if not (n.startswith(passed_over) or n.endswith(_STORED_ROPE_SUFFIX))
        ]
        _refuse_any("the checkpoint has unexpected tensor", sorted(extra))
        for name, shape in stored.items():
            header = self._files[name].get_slice(name)
            if tuple(header.get_shape()) != shape:
                raise SetupError(f"tensor {name} has shape {header.get_shape()}, but config.json implies {list(shape)}")
            if header.get_dtype() not in _FLOAT_DTYPES:
                raise SetupError(f"tensor {name} has dtype {header.get_dtype()}; quantised weights are not supported")

    def read(self, name: str, shape: Shape) -> np.ndarray:
        stored = self._stored_name(name)
        return self._files[stored].get_tensor(stored)

    def identify(self, name: str, values: np.ndarray) -> bytes:
        return blake3(values.reshape(-1).view(np.uint8).data, max_threads=blake3.AUTO).digest()

    def _stored_name(self, name: str) -> str:
        nest = self._nested and name.startswith(_TEXT_PREFIX)
        return _NESTED_PREFIX + name.removeprefix(_TEXT_PREFIX) if nest else name


class RandomTensors:
    """The same weights on every worker and back end, made at the speed of a copy.

    Each tensor repeats one ring of normal values from a place that its name picks. The ring's length is prime, so no
    two rows of a matrix are equal.
    """

    _RING = 4_194_301
    _DEVIATION = 0.02

    def __init__(self) -> None:
        # RandomState, unlike Generator, gives the same stream in every NumPy release.
        self._ring = np.random.RandomState(0).normal(0, self._DEVIATION, self._RING).astype(DTYPES["bfloat16"])

    def check(self, wanted: Mapping[str, Shape], unused: Collection[str]) -> None:
        """Whatever is wanted can be made."""

    def read(self, name: str, shape: Shape) -> np.ndarray:
        start = int.from_bytes(blake3(name.encode()).digest(8), "little") % self._RING
        values = np.empty(math.prod(shape), np.uint16)
        ring = self._ring.view(np.uint16)
        for first in range(-start, values.size, ring.size):
            part = values[max(first, 0) : first + ring.size]
            part[:] = ring[max(-first, 0) :][: part.size]
        return values.view(self._ring.dtype).reshape(shape)

    def identify(self, name: str, values: np.ndarray) -> bytes:
        return blake3(f"random {name} {values.shape}".encode()).digest()


def _refuse_any(complaint: str, names: list[str]) -> None:
    if names:
        raise SetupError(f"{complaint} {names[0]}" + (f" (and {len(names) - 1} more)" if len(names) > 1 else ""))
