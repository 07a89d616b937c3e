"""What a worker is told when it starts."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from baton_workers.checkpoint.probe import ProbeTensors, probe_model
from baton_workers.checkpoint.settings import Settings
from baton_workers.checkpoint.tensors import RandomTensors, StoredTensors, Tensors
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

    def open(self) -> tuple[Model, Tensors, Speculation]:
        """The model as it will run, where its weights come from, and how it will draft."""
        stored = None if self.random_weights else StoredTensors(self.folder)
        model = build_model(Settings.read(self.folder / "config.json"), stored.names if stored else None)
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
        return model, ProbeTensors() if self.probe else stored or RandomTensors(), speculation
