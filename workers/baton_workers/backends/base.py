"""How every back end's runner starts: open the model, divide the memory, load the weights."""

from collections.abc import Callable, Sequence
from typing import Any

from baton_store.snapshot.schema import Schema
from baton_workers.checkpoint.loading import Loader, Place, PlaceQuantised, check_tensors, fingerprint
from baton_workers.config import EngineConfig
from baton_workers.engine.capacity import fit
from baton_workers.host import usable_memory_bytes
from baton_workers.models.batch import Array
from baton_workers.models.rope import ROPE_TABLE
from baton_workers.models.sharding import Rank

Progress = Callable[[str, float], None]
"""Told what is being done, and how much of the start-up is over (0 to 1)."""

LOADING_SHARE = 0.7  # Of the progress bar; warming up fills the rest.
HOST_PREFILL_TOKENS = 512  # Long enough for efficient products, short enough not to hold up running streams.
CUDA_PREFILL_TOKENS, XLA_PREFILL_TOKENS = 8192, 2048
CUDA_RUNTIME_BYTES = 3 << 29  # A process's CUDA context, kernels, graphs and cuBLAS workspaces.
XLA_SHARE = 0.85  # Of its allocator's limit. The rest is for XLA's temporaries, and gaps between arrays.
DEVICE_SHARE = 0.92  # Of a GPU's memory, for all its workers together, whatever their back ends.
_HOST_SHARE = 0.7  # Of the host's memory, for all its workers together. The store and Ray need the rest.


def host_budget(config: EngineConfig) -> int:
    return config.memory_bytes or int(usable_memory_bytes() * _HOST_SHARE / config.device_sharers)


class LoadedModel:
    """Its `model`, `schema` and `capacity` are those of one rank."""

    has_kernels = False
    shares_pages = True

    def __init__(
        self,
        config: EngineConfig,
        budget: int,
        prefill_tokens: int,
        places: Sequence[Place],
        progress: Progress,
        *,
        keeps_fp8: bool = False,
        place_quantised: PlaceQuantised | None = None,
    ) -> None:
        """`places` has one for each rank that this process holds."""
        self.whole_model, tensors, self.speculation = config.open()
        check_tensors(self.whole_model, tensors)
        first, exchange = (config.peers.number, config.peers.exchange) if config.peers else (0, _alone)
        shards = [self.whole_model.shard(Rank(first + index, config.tensor_parallel)) for index in range(len(places))]
        self.model, self.vocab_size = shards[0], self.whole_model.vocab_size
        self.folder, self.mixed_weights = config.folder, config.mixed_weights
        self.schema: Schema = self.model.schema(config.dtype)
        loader = Loader(tensors, config.dtype, keeps_fp8, place_quantised)
        step = config.prefill_tokens or prefill_tokens, 1 + self.speculation.drafts
        self.capacity, _ = fit(self.whole_model, config, loader, min(exchange(budget)), *step, self._token_padding())

        def show(share: float) -> None:
            progress("loading weights", LOADING_SHARE * (len(by_rank) + share) / len(places))

        by_rank: list[dict[str, Array]] = []
        own_digests: dict[str, str] = {}
        for shard, place in zip(shards, places, strict=True):
            weights, digests = loader.load(shard, place, show)
            if shard.rope:
                weights[ROPE_TABLE] = place([shard.rope.table(self.capacity.positions)], "float32")
            by_rank.append(weights)
            own_digests |= digests
        self.weights = self._combine(by_rank)
        digests = {name: digest for each in exchange(own_digests) for name, digest in each.items()}
        self.fingerprint = fingerprint(self.whole_model, tensors, config.dtype, digests)

    def _combine(self, by_rank: list[dict[str, Array]]) -> dict[str, Array]:
        return by_rank[0]

    def _token_padding(self) -> int:
        """The bytes that a token's paged state takes on the device beyond what the schema declares."""
        return 0


def _alone(value: Any) -> list[Any]:
    return [value]
