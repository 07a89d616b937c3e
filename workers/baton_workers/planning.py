"""What `baton plan` works out from a config alone, by the arithmetic with which a worker divides its memory."""

from dataclasses import replace
from typing import NamedTuple

from baton_store.snapshot.schema import Kind, row_bytes
from baton_workers.backends import base
from baton_workers.backends.tpu.padding import token_padding
from baton_workers.checkpoint.loading import Loader
from baton_workers.config import EngineConfig
from baton_workers.engine.capacity import fit
from baton_workers.errors import SetupError

_GIB = 1 << 30


class Device(NamedTuple):
    backend: str
    memory_bytes: int | None = None  # As its driver reports it.
    keeps_fp8: bool = False


DEVICES = {
    "h100": Device("cuda", int(79.2 * _GIB), keeps_fp8=True),
    "h200": Device("cuda", int(139.7 * _GIB), keeps_fp8=True),
    "a100": Device("cuda", int(79.2 * _GIB)),
    "v5e": Device("tpu", int(15.75 * _GIB)),
    "v6e": Device("tpu", int(31.25 * _GIB)),
    "cpu": Device("cpu"),
}


class Forecast(NamedTuple):
    """Memory is that of each rank."""

    weight_bytes: int
    state_bytes: int  # Pages and slots, with each slot's share of a step.
    step_bytes: int  # The activations of the largest prefill.
    max_context: int
    requests: int  # That fit at once, each of the length asked about.
    snapshot_bytes: int  # Of one such request, whatever the degree.


def forecast(config: EngineConfig, device: Device, tokens: int) -> Forecast:
    """Raises SetupError if the model does not fit."""
    model, tensors, speculation = replace(config, random_weights=True).open()
    budget, prefill_tokens = _budget(config, device)
    padding = token_padding(model.schema(config.dtype)) if device.backend == "tpu" else 0
    loader = Loader(tensors, config.dtype, device.keeps_fp8)
    capacity, costs = fit(model, config, loader, budget, prefill_tokens, 1 + speculation.drafts, padding)
    schema, tokens = model.schema(config.dtype), min(tokens, capacity.max_context)
    return Forecast(
        costs.weights,
        costs.pools(capacity),
        costs.step,
        capacity.max_context,
        min(capacity.slots, capacity.pages // capacity.pages_for(tokens)),
        row_bytes(schema, Kind.SLOT) + tokens * row_bytes(schema, Kind.PAGED),
    )


def _budget(config: EngineConfig, device: Device) -> tuple[int, int]:
    """In bytes, and the tokens of a prefill step."""
    asked, total = config.memory_bytes, device.memory_bytes
    if not total:
        if not asked:
            raise SetupError("a plan for the cpu needs --worker-memory")
        return asked, base.HOST_PREFILL_TOKENS
    if asked and asked > total:
        raise SetupError(f"--worker-memory is {asked / _GIB:.1f} GiB, but the device has {total / _GIB:.1f} GiB")
    if device.backend == "tpu":
        return int((asked or total) * base.XLA_SHARE), base.XLA_PREFILL_TOKENS
    return (asked or int(total * base.DEVICE_SHARE)) - base.CUDA_RUNTIME_BYTES, base.CUDA_PREFILL_TOKENS
