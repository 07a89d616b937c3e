"""What a worker is told when it starts."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal, NamedTuple

from baton_workers.checkpoint.loading import roundable
from baton_workers.checkpoint.probe import ProbeTensors, probe_model
from baton_workers.checkpoint.quantised import is_fp8
from baton_workers.checkpoint.settings import Settings
from baton_workers.checkpoint.tensors import RandomTensors, RoundedTensors, StoredTensors, Tensors
from baton_workers.errors import SetupError
from baton_workers.models.batch import MAX_DRAFTS
from baton_workers.models.decoder import Model
from baton_workers.models.families import build_model

_AUTO_DRAFTS = 3


@dataclass(frozen=True)
class Speculation:
    drafter: Literal["mtp", "ngram"] | None = None
    drafts: int = 0  # A step; if `adaptive`, the most that a step may have.
    adaptive: bool = False

    @classmethod
    def parse(cls, text: str) -> "Speculation":
        drafter, _, count = text.partition(":")
        if text == "off":
            return cls()
        if text == "auto":
            return cls("mtp", _AUTO_DRAFTS, adaptive=True)
        if drafter in ("mtp", "ngram") and count in map(str, range(MAX_DRAFTS + 1)):
            return cls("mtp" if drafter == "mtp" else "ngram", int(count))
        raise SetupError(f"--speculate must be auto, off, mtp:K or ngram:K with K from 0 to {MAX_DRAFTS}, not {text!r}")


class Peers(NamedTuple):
    """How a rank that is a process of its own finds the worker's other ranks."""

    number: int
    host: str  # At which they reach this one.
    exchange: Callable[[Any], list[Any]]  # Each rank gives a value that JSON can hold, and gets them all, by rank.


@dataclass(frozen=True)
class EngineConfig:
    folder: Path
    backend: str = "cpu"
    dtype: str = "float32"
    random_weights: bool = False
    speculation: Speculation = Speculation()
    max_context: int | None = None  # Unless given, as much of the model's as memory holds.
    max_requests: int = 256
    memory_bytes: int | None = None  # For weights, state and workspace. Unless given, an even share of the device.
    device_sharers: int = 1  # Workers on this device, this one included.
    page_tokens: int = 64
    prefill_tokens: int | None = None  # A step. Unless given, the back end's choice.
    plain_operators: bool = False  # Leave the back end's own kernels aside.
    probe: bool = False  # Load a cut-down model with made-up weights, to try kernels on.
    mixed_weights: bool = False  # Take snapshots from other weights of the same shape.
    sparse_pages: int | None = None  # Decode by whole pages, at most this many, rather than by tokens.
    saves_states: bool | None = None  # How verify steps commit. Unless given, the back end's choice.
    quantize: Literal["fp8"] | None = None
    tensor_parallel: int = 1
    peers: Peers | None = None

    def open(self) -> tuple[Model, Tensors, Speculation]:
        """The model as it will run, where its weights come from, and how it will draft."""
        stored = None if self.random_weights else StoredTensors(self.folder)
        settings = Settings.read(self.folder / "config.json")
        model = build_model(settings, stored.names if stored else None)
        if self.sparse_pages is not None:
            model = model.with_page_budget(self.sparse_pages)
            if self.backend == "mlx":
                raise SetupError("--sparse-pages cannot work on the mlx back end, which keeps no pages")
        if self.probe:
            model = probe_model(model)
        if self.max_context and self.max_context > model.max_context:
            raise SetupError(f"--max-context {self.max_context} is more than the model's {model.max_context} positions")

        speculation = self.speculation
        if speculation.drafter == "mtp" and not model.head:
            if not speculation.adaptive:
                raise SetupError("--speculate mtp needs an MTP head, and this model has none; try ngram:3")
            speculation = Speculation()
        if speculation.drafter != "mtp":
            model = replace(model, head=None)
        return model, self._tensors(model, settings, None if self.probe else stored), speculation

    def _tensors(self, model: Model, settings: Settings, stored: StoredTensors | None) -> Tensors:
        """Weights that are made up for an FP8 checkpoint are FP8 too."""
        tensors = stored or (ProbeTensors() if self.probe else RandomTensors())
        rounds = stored is None if is_fp8(settings) else self.quantize
        if not rounds:
            return tensors
        if "quantization" in settings:
            raise SetupError("--quantize fp8 needs unquantised weights, and MLX has quantised these")
        if not (names := roundable(model)) and self.quantize and not self.probe:
            raise SetupError("--quantize fp8 rounds blocks of 128 by 128, and this model has no matrix that large")
        return RoundedTensors(tensors, names)
