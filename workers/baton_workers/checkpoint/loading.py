"""Reads a rank's weights into a back end, and fingerprints them on the way."""

import json
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from itertools import takewhile

import numpy as np
from blake3 import blake3

from baton_store.snapshot.schema import DTYPES
from baton_workers.checkpoint.fp8 import FP8_BLOCK, Fp8, scale_group
from baton_workers.checkpoint.quantised import Quantised
from baton_workers.checkpoint.tensors import Tensors, Values
from baton_workers.models.batch import Array
from baton_workers.models.decoder import Model
from baton_workers.models.ops import MOST_WIDENED, Fp8Weight
from baton_workers.models.parts import Weight

Place = Callable[[list[np.ndarray], str], Array]
"""Puts arrays on the device in a dtype, joined along their first axis."""

PlaceQuantised = Callable[[list[np.ndarray | Quantised], str], Array]
"""The same for matrices of which MLX has quantised some."""

_LEAST_GROUP = 32  # Of columns that share a scale, for a kernel's tiles to be of use.


def check_tensors(model: Model, tensors: Tensors) -> None:
    wanted = {name: shape for weight in model.weights().values() for name, shape in weight.sources.items()}
    # DeepSeek stores copies of the embeddings and of the output matrix with its head.
    unused = ["embed_tokens.", "shared_head.head."] if model.head else [""]
    tensors.check(wanted, unused=[model.head_prefix + name for name in unused])


def roundable(model: Model) -> set[str]:
    """The matrices that `--quantize fp8` rounds. As in published checkpoints, gates, routers and embeddings are not."""
    return {
        name
        for weight in model.weights().values()
        if weight.product
        for name, shape in weight.sources.items()
        if min(shape) >= FP8_BLOCK
    }


def fingerprint(model: Model, tensors: Tensors, dtype: str, digests: Mapping[str, str]) -> bytes:
    """What this model's snapshots carry. `digests` are those of all its ranks."""
    identity: dict[str, object] = {"dtype": dtype, "settings": model.identity(), "tensors": digests}
    if tensors.offsets_added:  # The same bytes then mean other weights.
        identity["offsets_added"] = True
    return blake3(json.dumps(identity, sort_keys=True).encode()).digest()


@dataclass(frozen=True)
class Loader:
    """Quantised matrices are widened, unless the back end takes them as they are."""

    tensors: Tensors
    dtype: str
    keeps_fp8: bool = False
    place_quantised: PlaceQuantised | None = None

    def bytes_saved(self, model: Model) -> int:
        """By the matrices that stay quantised, less the room that FP8 needs for widening a part of one."""
        weights, item = model.weights().values(), DTYPES[self.dtype].itemsize
        widened = max((math.prod(weight.shape) for weight in weights if self._kept_in_fp8(weight)), default=0)
        return sum(map(self._bytes_saved, weights)) - min(widened, MOST_WIDENED) * item

    def load(
        self, model: Model, place: Place, progress: Callable[[float], None]
    ) -> tuple[dict[str, Array], dict[str, str]]:
        """The weights by name, and digests of whole tensors. Ranks take those in turn, since none holds them."""
        weights: dict[str, Array] = {}
        digests: dict[str, str] = {}
        loaded_bytes, total_bytes, turn = 0, model.weight_bytes(self.dtype), 0
        for name, weight in model.weights().items():
            weights[name] = self._load(weight, place)
            # The head changes drafts, never answers, so workers with and without it exchange snapshots.
            for source, shape in () if name.startswith(model.head_prefix) else weight.sources.items():
                if (turn := turn + 1) % model.rank.degree == model.rank.number:
                    digests[source] = self.tensors.identify(source, shape).hex()
            loaded_bytes += weight.size_bytes(self.dtype)
            progress(loaded_bytes / total_bytes)
        return weights, digests

    def _load(self, weight: Weight, place: Place) -> Array:
        dtype, kept = weight.dtype or self.dtype, self._kept_in_fp8(weight)
        fp8: list[Fp8] = []
        parts: list[np.ndarray | Quantised] = []
        for source, shape in weight.sources.items():
            values = self.tensors.read(source, shape, weight.cuts.get(source))
            if isinstance(values, Fp8) and len(fp8) < len(kept):
                fp8.append(values)
            elif isinstance(values, Quantised) and self.place_quantised and weight.may_stay_quantised:
                parts.append(values)
            else:
                parts.append(_widened(values, dtype))

        arrays = [part for part in parts if isinstance(part, np.ndarray)]
        if self.place_quantised and len(arrays) < len(parts):
            return self.place_quantised(parts, dtype)
        if fp8:
            codes, scales = place([part.codes for part in fp8], "uint8"), place([p.scales for p in fp8], "float32")
            return Fp8Weight(codes, scales, fp8[0].group, place(arrays, dtype) if arrays else None)
        if weight.offset and not self.tensors.offsets_added:
            arrays = [array.astype(np.float32) + weight.offset for array in arrays]
        if weight.derived:
            arrays = [np.ascontiguousarray(weight.derived.compute(np.concatenate(arrays))).reshape(weight.shape)]
        return place(arrays, dtype)

    def _kept_in_fp8(self, weight: Weight) -> list[str]:
        """Its leading sources, as `Fp8Weight` holds them."""
        kept = list(takewhile(self.tensors.is_fp8, weight.sources)) if self.keeps_fp8 and weight.product else []
        if not kept or scale_group(weight.cuts.get(kept[0])) < _LEAST_GROUP:
            return []
        return kept if weight.product == "dense" or len(kept) == len(weight.sources) else []

    def _bytes_saved(self, weight: Weight) -> int:
        item, saved = DTYPES[self.dtype].itemsize, 0
        for source in self._kept_in_fp8(weight):
            rows, columns = weight.part_shape(source)
            saved += rows * (columns * (item - 1) - 4 * -(-columns // scale_group(weight.cuts.get(source))))
        for source, shape in weight.sources.items() if self.place_quantised and weight.may_stay_quantised else ():
            if packing := self.tensors.packing(source, shape):
                saved += math.prod(shape) * item - packing.size_bytes(shape, item)
        return saved


def _widened(values: Values, dtype: str) -> np.ndarray:
    """Straight to the dtype, so that a layer's experts never all lie in float32."""
    return values if isinstance(values, np.ndarray) else values.dequantise().astype(DTYPES[dtype], copy=False)
