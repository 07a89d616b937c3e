"""Each back end's operators behind one interface, so that one test holds them all to the reference.

A target makes batches in torch, laid out as its back end lays them out, and calls an operator with torch's arrays.
"""

from dataclasses import fields, is_dataclass, replace

import numpy as np
import pytest
import torch

from baton_workers.backends.reference.ops import ReferenceOps
from baton_workers.backends.reference.storage import from_numpy, to_numpy
from baton_workers.config import EngineConfig
from baton_workers.models.batch import TILE_TOKENS, Batch, Phase, pack_layout

PAGE = 16
SLOTS = 9
reference = ReferenceOps()


def converted(tree, convert, leaf=torch.is_tensor):
    if leaf(tree):
        return convert(tree)
    if is_dataclass(tree):
        return replace(tree, **{f.name: converted(getattr(tree, f.name), convert, leaf) for f in fields(tree)})
    if isinstance(tree, tuple):
        parts = [converted(part, convert, leaf) for part in tree]
        return tree._make(parts) if hasattr(tree, "_make") else tuple(parts)
    return tree


class Torch:
    """Triton runs on a GPU if there is one, else in its interpreter."""

    def __init__(self, name):
        self.ops, self._device = reference, "cpu"
        if name == "triton":
            from tests.support import kernels

            self.ops, self._device = kernels.fast, kernels.DEVICE

    def batch(self, phase, counts, consumed=None, page=PAGE):
        """Rows are in shuffled slots, with shuffled pages, and a padding row follows them."""
        slots = (torch.randperm(SLOTS - 1)[: len(counts)] + 1).tolist()
        layout = self._layout(phase, slots, counts)
        lengths = torch.zeros(SLOTS, dtype=torch.int64)
        lengths[slots] = torch.tensor(consumed or [0] * len(counts))
        pages = (torch.randperm(SLOTS * ((int(lengths.max()) + max(counts)) // page + 1)) + 1).view(SLOTS, -1).int()
        pages[0] = 0
        return Batch(layout, lengths[layout.token_slots] + layout.offsets, pages)

    def live(self, batch):
        return batch.layout.token_slots != 0

    def call(self, name, *arguments):
        """On copies, with the strides that the originals have."""

        def copy(x):
            return torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device=self._device).copy_(x)

        return converted(getattr(self.ops, name)(*converted(arguments, copy)), torch.Tensor.cpu)

    def _layout(self, phase, slots, counts):
        packed = pack_layout(phase, slots, counts, rows=len(slots) + 1, width=max(counts))
        return packed.on(torch.from_numpy(packed.buffer))


class Jax(Torch):
    def __init__(self, name):
        from baton_workers.backends.tpu.devices import host_mesh
        from baton_workers.backends.tpu.kernels.ops import PallasOps, XlaOps

        host_mesh(EngineConfig(".", "jax"))
        self.ops = PallasOps(interpret=True) if name == "pallas" else XlaOps()

    def call(self, name, *arguments):
        import jax

        result = getattr(self.ops, name)(*converted(arguments, lambda x: jax.numpy.array(to_numpy(x))))
        return jax.tree.map(lambda x: from_numpy(np.array(x)), result)

    def _layout(self, phase, slots, counts):
        import jax

        from baton_workers.backends.tpu.tiles import Bucket

        rows, tiles = len(slots) + 1, sum(-(-count // TILE_TOKENS) for count in counts) + 1
        bucket = Bucket.prefill(rows, tiles) if phase is Phase.PREFILL else Bucket(phase, rows, rows, max(counts))
        layout = jax.jit(bucket.layout)(bucket.pack(slots, counts))
        return jax.tree.map(lambda x: torch.tensor(np.array(x)).long(), layout)


class Mlx:
    """Its rows all have one width, and row i has slot i. Operators on recurrent state take that transposed."""

    def __init__(self, name):
        self._mx = pytest.importorskip("mlx.core", reason="MLX is not published for this platform")
        from baton_workers.backends.mlx.delta_rule import PlainRecurrence
        from baton_workers.backends.mlx.ops import MlxOps
        from baton_workers.backends.mlx.sampling import Needs

        self.ops = MlxOps(PlainRecurrence(), False, Needs())

    def batch(self, phase, counts, consumed=None, page=PAGE):
        packed = pack_layout(phase, range(len(counts)), [max(counts)] * len(counts))
        layout = packed.on(torch.from_numpy(packed.buffer))
        return Batch(layout, torch.tensor(consumed or [0] * len(counts))[layout.token_slots] + layout.offsets, None)

    def live(self, batch):
        return torch.ones(len(batch.positions), dtype=torch.bool)

    def call(self, name, *arguments):
        from baton_workers.backends.mlx.arrays import from_numpy as to_mlx

        def send(x):
            return to_mlx(to_numpy(x.mT if x.ndim == 4 else x))

        def fetch(x):
            x = torch.from_numpy(np.array(x.astype(self._mx.float32)))
            return x.mT if x.ndim == 4 else x

        result = getattr(self.ops, name)(*converted(arguments, send))
        return converted(result, fetch, lambda x: isinstance(x, self._mx.array))


TARGETS = {"cpu": Torch, "triton": Torch, "xla": Jax, "pallas": Jax, "mlx": Mlx}


def targets(*names):
    """Gives a test `target`, each of these in turn."""
    return pytest.mark.parametrize("target", names, indirect=True)


def assert_close(actual, expected, dtype=torch.float32):
    """By the norm of each token's or slot's error, so that one wrong row cannot hide among many."""
    actual, expected = actual.double().flatten(1), expected.double().flatten(1)
    errors = (actual - expected).norm(dim=1) / expected.norm(dim=1).clamp(min=1e-20)
    assert errors.max() < (2e-5 if dtype == torch.float32 else 1e-2)  # NaN fails too.
