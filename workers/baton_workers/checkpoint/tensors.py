"""Where a model's tensors come from: safetensors files, or a seeded generator."""

import math
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Protocol

import numpy as np
from blake3 import blake3

from baton_store.snapshot.schema import DTYPES
from baton_workers.checkpoint.fp8 import Fp8
from baton_workers.checkpoint.quantised import Packing, Quantised
from baton_workers.checkpoint.settings import Settings
from baton_workers.checkpoint.shards import FLOATS, Stored, open_shard, with_fp8_scales
from baton_workers.errors import SetupError
from baton_workers.models.sharding import Cut

INDEX_FILE = "model.safetensors.index.json"

Shape = tuple[int, ...]
Values = np.ndarray | Quantised | Fp8

# Models name their tensors as text-only checkpoints do. Multimodal ones nest them one level deeper, and
# mlx-lm puts the whole language model, with its output matrix, under a root of its own.
_TEXT_PREFIX = "model."
_MLX_ROOT = "language_model."
_MLX_PREFIX = _MLX_ROOT + _TEXT_PREFIX
_NESTED_PREFIXES = ("model.language_model.", _MLX_PREFIX)
_VISION_PREFIXES = ("model.visual.", "visual.", "vision_tower.")
_CONV_SUFFIX = ".conv1d.weight"
_STORED_ROPE_SUFFIX = ".rotary_emb.inv_freq"  # Old Llama checkpoints store what the config already says.


class Tensors(Protocol):
    offsets_added: bool
    """Whether the weights of norms already hold their `Weight.offset`."""

    def check(self, wanted: Mapping[str, Shape], unused: Collection[str]) -> None:
        """Raises SetupError unless it holds all of `wanted`, and nothing else but names with an `unused` prefix."""

    def packing(self, name: str, shape: Shape) -> Packing | None:
        """How MLX has quantised a matrix, if it has."""

    def is_fp8(self, name: str) -> bool: ...

    def read(self, name: str, shape: Shape, cut: Cut | None = None) -> Values: ...

    def identify(self, name: str, shape: Shape) -> bytes:
        """A digest of the whole tensor."""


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
        tensors: dict[str, Stored] = {}
        for shard in shard_names(folder):
            if not (folder / shard).exists():
                raise SetupError(f"{folder} has no {shard}; Baton reads safetensors weights only")
            tensors |= open_shard(folder / shard)
        self._stored = with_fp8_scales(tensors)  # By stored name.
        self._prefix = next((p for p in _NESTED_PREFIXES if any(n.startswith(p) for n in self._stored)), _TEXT_PREFIX)
        # mlx-lm adds the norms' offsets as it turns convolution weights from [channel, 1, tap] to [channel, tap, 1].
        self.offsets_added = any(n.endswith(_CONV_SUFFIX) and self._shape(n)[-1:] == (1,) for n in self._stored)

    @property
    def names(self) -> Collection[str]:
        if self._prefix != _MLX_PREFIX:
            return self._stored.keys()
        # mlx-lm drops the MTP head. Other converters keep it, but do not say whether its norms have their offsets.
        names = (name.removeprefix(_MLX_ROOT) for name in self._stored)
        return {name for name in names if not name.startswith("mtp.")}

    def check(self, wanted: Mapping[str, Shape], unused: Collection[str]) -> None:
        stored: dict[str, Shape] = {}
        packed = set()
        for name, shape in wanted.items():
            stored_name = self._stored_name(name)
            if packing := self.packing(name, shape):
                stored |= zip(_quantised_names(stored_name), packing.shapes(shape), strict=True)
                packed.add(stored_name)
            elif self.offsets_added and name.endswith(_CONV_SUFFIX):
                stored[stored_name] = (shape[0], shape[2], 1)
            else:
                stored[stored_name] = shape
        _refuse_any("the checkpoint lacks tensor", [name for name in stored if name not in self._stored])
        passed_over = (*unused, *map(self._stored_name, unused), *_VISION_PREFIXES)
        extra = [
            n
            for n in self._stored.keys() - stored
            if not (n.startswith(passed_over) or n.endswith(_STORED_ROPE_SUFFIX))
        ]
        _refuse_any("the checkpoint has unexpected tensor", sorted(extra))
        for name, shape in stored.items():
            if (found := self._shape(name)) != shape:
                raise SetupError(f"tensor {name} has shape {list(found)}, but config.json implies {list(shape)}")
            dtype = self._stored[name].dtype
            if dtype not in (("U32",) if name in packed else FLOATS) and not self._stored[name].scales:
                raise SetupError(f"tensor {name} has dtype {dtype}; weights quantised in this way are not supported")

    def packing(self, name: str, shape: Shape) -> Packing | None:
        words, scales, _ = _quantised_names(self._stored_name(name))
        if len(shape) != 2 or words not in self._stored or scales not in self._stored:
            return None
        return Packing.infer(words, shape, self._shape(words), self._shape(scales))

    def is_fp8(self, name: str) -> bool:
        return self._stored[self._stored_name(name)].scales is not None

    def read(self, name: str, shape: Shape, cut: Cut | None = None) -> Values:
        stored, taken = self._stored[self._stored_name(name)], cut or Cut(0, (range(shape[0]),))
        if packing := self.packing(name, shape):
            words, scales, biases = (part.map() for part in self._packed_parts(name))
            return Quantised(words, scales, biases, packing).take(taken)
        if stored.scales:
            return Fp8.from_blocks(stored.map(), stored.scales.map(), taken)
        return taken.take(stored.map().reshape(shape))

    def identify(self, name: str, shape: Shape) -> bytes:
        stored = self._stored[self._stored_name(name)]
        if self.packing(name, shape):
            parts = [part.map() for part in self._packed_parts(name)]
            return blake3(b"".join(map(_digest, parts)) + f"{parts[1].dtype} {parts[2].dtype}".encode()).digest()
        if stored.scales:
            return blake3(b"fp8" + _digest(stored.map()) + _digest(stored.scales.map().astype(np.float32))).digest()
        return _digest(stored.map())

    def _packed_parts(self, name: str) -> list[Stored]:
        return [self._stored[part] for part in _quantised_names(self._stored_name(name))]

    def _stored_name(self, name: str) -> str:
        if name.startswith(_TEXT_PREFIX):
            return self._prefix + name.removeprefix(_TEXT_PREFIX)
        return _MLX_ROOT + name if self._prefix == _MLX_PREFIX else name

    def _shape(self, stored_name: str) -> Shape:
        return self._stored[stored_name].shape


class RandomTensors:
    """The same weights on every worker and back end, made at the speed of a copy.

    Each tensor repeats one ring of normal values from a place that its name picks. The ring's length is prime, so no
    two rows of a matrix are equal.
    """

    offsets_added = False

    _RING = 4_194_301
    _DEVIATION = 0.02

    def __init__(self) -> None:
        # RandomState, unlike Generator, gives the same stream in every NumPy release.
        self._ring = np.random.RandomState(0).normal(0, self._DEVIATION, self._RING).astype(DTYPES["bfloat16"])

    def check(self, wanted: Mapping[str, Shape], unused: Collection[str]) -> None:
        """Whatever is wanted can be made."""

    def packing(self, name: str, shape: Shape) -> None:
        return None

    def is_fp8(self, name: str) -> bool:
        return False

    def read(self, name: str, shape: Shape, cut: Cut | None = None) -> np.ndarray:
        return cut.take(self._whole(name, shape)) if cut else self._whole(name, shape)

    def identify(self, name: str, shape: Shape) -> bytes:
        return blake3(f"random {name} {shape}".encode()).digest()

    def _whole(self, name: str, shape: Shape) -> np.ndarray:
        start = int.from_bytes(blake3(name.encode()).digest(8), "little") % self._RING
        values = np.empty(math.prod(shape), np.uint16)
        ring = self._ring.view(np.uint16)
        for first in range(-start, values.size, ring.size):
            part = values[max(first, 0) : first + ring.size]
            part[:] = ring[max(-first, 0) :][: part.size]
        return values.view(self._ring.dtype).reshape(shape)


class RoundedTensors:
    """Other tensors, of which these matrices become FP8 as they are read."""

    def __init__(self, source: Tensors, names: Collection[str]) -> None:
        self._source, self._names = source, names
        self.offsets_added, self.check, self.packing = source.offsets_added, source.check, source.packing

    def is_fp8(self, name: str) -> bool:
        return name in self._names

    def read(self, name: str, shape: Shape, cut: Cut | None = None) -> Values:
        if name not in self._names:
            return self._source.read(name, shape, cut)

        def read(blocks: Cut) -> np.ndarray:
            values = self._source.read(name, shape, blocks)
            return values if isinstance(values, np.ndarray) else values.dequantise()

        return Fp8.rounded(read, cut or Cut(0, (range(shape[0]),)))

    def identify(self, name: str, shape: Shape) -> bytes:
        digest = self._source.identify(name, shape)
        return blake3(b"rounded to fp8" + digest).digest() if name in self._names else digest


def _digest(values: np.ndarray) -> bytes:
    return blake3(values.reshape(-1).view(np.uint8).data, max_threads=blake3.AUTO).digest()


def _quantised_names(name: str) -> tuple[str, str, str]:
    module = name.removesuffix(".weight")
    return name, f"{module}.scales", f"{module}.biases"


def _refuse_any(complaint: str, names: list[str]) -> None:
    if names:
        raise SetupError(f"{complaint} {names[0]}" + (f" (and {len(names) - 1} more)" if len(names) > 1 else ""))
