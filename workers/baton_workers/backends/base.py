"""How every back end's runner starts: open the model, divide the memory, load the weights."""

from collections.abc import Callable

from baton_store.snapshot.schema import Schema
from baton_workers.checkpoint.loading import Place, PlaceQuantised, bytes_saved, load_weights
from baton_workers.config import EngineConfig
from baton_workers.engine.capacity import divide_memory
from baton_workers.host import usable_memory_bytes
from baton_workers.models.rope import ROPE_TABLE

Progress = Callable[[str, float], None]
"""Told what is being done, and how much of the start-up is over (0 to 1)."""

LOADING_SHARE = 0.7  # Of the progress bar; warming up fills the rest.
HOST_PREFILL_TOKENS = 512  # Long enough for efficient products, short enough not to hold up running streams.
DEVICE_SHARE = 0.92  # Of a GPU's memory, for all its workers together, whatever their back ends.
_HOST_SHARE = 0.7  # Of the host's memory, for all its workers together. The store and Ray need the rest.


def host_budget(config: EngineConfig) -> int:
    return config.memory_bytes or int(usable_memory_bytes() * _HOST_SHARE / config.device_sharers)


class LoadedModel:
    has_kernels = False
    shares_pages = True

    def __init__(
        self,
        config: EngineConfig,
        budget: int,
        prefill_tokens: int,
        place: Place,
        progress: Progress,
        place_quantised: PlaceQuantised | None = None,
    ) -> None:
        self.model, tensors, self.speculation = config.open()
        self.folder, self.mixed_weights = config.folder, config.mixed_weights
        self.vocab_size = self.model.vocab_size
        self.schema: Schema = self.model.schema(config.dtype)
        prefill_tokens = config.prefill_tokens or prefill_tokens
        saved = bytes_saved(self.model, tensors, config.dtype) if place_quantised else 0
        self.capacity = divide_memory(
            self.model, config, budget, prefill_tokens, 1 + self.speculation.drafts, saved, self._token_padding()
        )
        self.weights, self.fingerprint = load_weights(
            self.model,
            tensors,
            config.dtype,
            place,
            lambda share: progress("loading weights", LOADING_SHARE * share),
            place_quantised,
        )
        if self.model.rope:
            self.weights[ROPE_TABLE] = place([self.model.rope.table(self.capacity.positions)], "float32")

    def _token_padding(self) -> int:
        """The bytes that a token's paged state takes on the device beyond what the schema declares."""
        return 0
