"""Reads a model's weights into a back end, and fingerprints them on the way."""

import json
from collections.abc import Callable

import numpy as np
from blake3 import blake3

from baton_workers.checkpoint.tensors import Tensors
from baton_workers.models.batch import Array
from baton_workers.models.decoder import Model
from baton_workers.models.mtp import MTP_PREFIX

Place = Callable[[list[np.ndarray], str], Array]
"""Puts arrays on the device in a dtype, joined along their first axis."""


def check_tensors(model: Model, tensors: Tensors) -> None:
    wanted = {name: shape for weight in model.weights().values() for name, shape in weight.sources.items()}
    tensors.check(wanted, unused=[] if model.head else [MTP_PREFIX])


def load_weights(
    model: Model, tensors: Tensors, dtype: str, place: Place, progress: Callable[[float], None]
) -> tuple[dict[str, Array], bytes]:
    """The weights by name, and the fingerprint that this model's snapshots carry."""
    check_tensors(model, tensors)
    weights: dict[str, Array] = {}
    digests: dict[str, str] = {}
    loaded_bytes, total_bytes = 0, model.weight_bytes(dtype)
    for name, weight in model.weights().items():
        parts = {source: tensors.read(source, shape) for source, shape in weight.sources.items()}
        # The head changes drafts, never answers, so workers with and without it exchange snapshots.
        if not name.startswith(MTP_PREFIX):
            digests |= {source: tensors.identify(source, values).hex() for source, values in parts.items()}
        arrays = [part.astype(np.float32) + weight.offset if weight.offset else part for part in parts.values()]
        weights[name] = place(arrays, weight.dtype or dtype)
        loaded_bytes += weight.size_bytes(dtype)
        progress(loaded_bytes / total_bytes)
    identity = {"dtype": dtype, "settings": model.identity(), "tensors": digests}
    return weights, blake3(json.dumps(identity, sort_keys=True).encode()).digest()
