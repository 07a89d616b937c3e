"""Reads a model's weights into a back end, and fingerprints them on the way."""

import json
import math
from collections.abc import Callable

import numpy as np
from blake3 import blake3

from baton_store.snapshot.schema import DTYPES
from baton_workers.checkpoint.quantised import Quantised
from baton_workers.checkpoint.tensors import Tensors
from baton_workers.models.batch import Array
from baton_workers.models.decoder import Model

Place = Callable[[list[np.ndarray], str], Array]
"""Puts arrays on the device in a dtype, joined along their first axis."""

PlaceQuantised = Callable[[list[np.ndarray | Quantised], str], Array]
"""The same for matrices of which some are quantised, and stay so. A back end with none gets them dequantised."""


def check_tensors(model: Model, tensors: Tensors) -> None:
    wanted = {name: shape for weight in model.weights().values() for name, shape in weight.sources.items()}
    # DeepSeek stores copies of the embeddings and of the output matrix with its head.
    unused = ["embed_tokens.", "shared_head.head."] if model.head else [""]
    tensors.check(wanted, unused=[model.head_prefix + name for name in unused])


def bytes_saved(model: Model, tensors: Tensors, dtype: str) -> int:
    """By keeping quantised matrices as they are, with their scales and biases in `dtype`."""
    check_tensors(model, tensors)
    item = DTYPES[dtype].itemsize
    return sum(
        math.prod(shape) * item - packing.size_bytes(shape, item)
        for weight in model.weights().values()
        if weight.may_stay_quantised
        for name, shape in weight.sources.items()
        if (packing := tensors.packing(name, shape))
    )


def load_weights(
    model: Model,
    tensors: Tensors,
    dtype: str,
    place: Place,
    progress: Callable[[float], None],
    place_quantised: PlaceQuantised | None = None,
) -> tuple[dict[str, Array], bytes]:
    """The weights by name, and the fingerprint that this model's snapshots carry."""
    check_tensors(model, tensors)
    weights: dict[str, Array] = {}
    digests: dict[str, str] = {}
    loaded_bytes, total_bytes = 0, model.weight_bytes(dtype)
    for name, weight in model.weights().items():
        parts = {source: tensors.read(source, shape) for source, shape in weight.sources.items()}
        # The head changes drafts, never answers, so workers with and without it exchange snapshots.
        if not name.startswith(model.head_prefix):
            digests |= {source: tensors.identify(source, values).hex() for source, values in parts.items()}
        if (
            place_quantised
            and weight.may_stay_quantised
            and any(isinstance(part, Quantised) for part in parts.values())
        ):
            weights[name] = place_quantised(list(parts.values()), dtype)
        else:
            arrays = [part.dequantise() if isinstance(part, Quantised) else part for part in parts.values()]
            if weight.offset and not tensors.offsets_added:
                arrays = [array.astype(np.float32) + weight.offset for array in arrays]
            if weight.derived:
                arrays = [np.ascontiguousarray(weight.derived.compute(np.concatenate(arrays))).reshape(weight.shape)]
            weights[name] = place(arrays, weight.dtype or dtype)
        loaded_bytes += weight.size_bytes(dtype)
        progress(loaded_bytes / total_bytes)
    identity: dict[str, object] = {"dtype": dtype, "settings": model.identity(), "tensors": digests}
    if tensors.offsets_added:  # The same bytes then mean other weights.
        identity["offsets_added"] = True
    return weights, blake3(json.dumps(identity, sort_keys=True).encode()).digest()
