"""Runs plans on an NVIDIA GPU without waiting for them: prefill launch by launch, decoding from graphs."""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor

from baton_store.snapshot.schema import StateSpec
from baton_workers.backends.base import (
    CUDA_PREFILL_TOKENS,
    CUDA_RUNTIME_BYTES,
    DEVICE_SHARE,
    HOST_PREFILL_TOKENS,
    LOADING_SHARE,
    Progress,
)
from baton_workers.backends.cuda.graphs import DecodeGraphs
from baton_workers.backends.cuda.ops import TritonOps
from baton_workers.backends.reference.collectives import TorchCollectives, connect
from baton_workers.backends.reference.ops import ReferenceOps
from baton_workers.backends.reference.runner import TorchRunner, all_emitted, load_on_host
from baton_workers.backends.reference.storage import Storage, to_numpy
from baton_workers.config import EngineConfig
from baton_workers.engine.plan import Outcome, Place, Plan, Row
from baton_workers.engine.step import Sampled
from baton_workers.engine.warm_up import warm_up
from baton_workers.errors import SetupError
from baton_workers.models.ops import Logprobs


class CudaRunner(TorchRunner):
    asynchronous = True

    def __init__(
        self, config: EngineConfig, ops: ReferenceOps, collectives: TorchCollectives | None, progress: Progress
    ) -> None:
        super().__init__(config, ops, collectives, torch.device("cuda"), _budget(config), CUDA_PREFILL_TOKENS, progress)
        self._transfer = threading.local()
        drafts = self.speculation.drafts
        progress("compiling kernels", LOADING_SHARE)
        self._graphs = DecodeGraphs(
            self.steps,
            self.storage,
            self.capacity.slots,
            range(drafts + 1) if self.speculation.adaptive else [drafts],
            lambda share: progress("capturing graphs", LOADING_SHARE + 0.2 * share),
        )
        torch.cuda.empty_cache()
        progress("warming up", LOADING_SHARE + 0.2)
        # The largest step, then the most rows, then sizes at which cuBLAS loads other kernels.
        tokens, slots = self.capacity.prefill_tokens, self.capacity.slots
        warm_up(self, [(1, tokens), (min(slots, tokens), max(tokens // slots, 1)), (1, 1), (1, 100), (3, 300)])

    def submit(self, plan: Plan) -> Callable[[], Outcome]:
        started, decode_ended, ended = (torch.cuda.Event(enable_timing=True) for _ in range(3))
        masked = self._prepare(plan)
        started.record()
        decoded = _download(self._graphs(plan.decodes, plan.drafts), plan.decodes) if plan.decodes else None
        decode_ended.record()
        prefilled, scores = None, []
        if plan.prefills:
            sampled, blocks = self._prefill(plan.prefills, plan.drafts)
            prefilled, scores = _download(sampled, plan.prefills), [Logprobs(*map(_to_host, each)) for each in blocks]
        drafts = dict(zip(masked, _to_host(self.storage.drafts(masked)), strict=True)) if masked else {}
        ended.record()

        def wait() -> Outcome:
            ended.synchronize()
            seconds = started.elapsed_time(decode_ended) / 1000
            return Outcome(all_emitted(plan, decoded, prefilled, scores, drafts), seconds)

        return wait

    def read(self, spec: StateSpec, place: Place, span: range) -> np.ndarray:
        with self._beside_steps():
            return to_numpy(_to_host(torch.cat(self.storage.wire_views(spec, place, span))))

    def write(self, spec: StateSpec, place: Place, span: range, rows: np.ndarray) -> None:
        with self._beside_steps():
            super().write(spec, place, span, rows)

    def read_drafts(self, slot: int) -> list[int]:
        with self._beside_steps():
            return super().read_drafts(slot)

    def _allocate(self, device: torch.device) -> Storage:
        torch.cuda.empty_cache()  # What loading used for joining and converting tensors.
        try:
            return super()._allocate(device)
        except torch.OutOfMemoryError:
            raise SetupError("another program holds part of this worker's GPU memory; lower --worker-memory") from None

    @contextmanager
    def _beside_steps(self) -> Iterator[None]:
        """On this thread's own stream, so that a copy neither waits for queued steps nor holds them up."""
        if not hasattr(self._transfer, "stream"):
            self._transfer.stream = torch.cuda.Stream()
        with torch.cuda.stream(self._transfer.stream):
            yield
        self._transfer.stream.synchronize()


def _download(sampled: Sampled, rows: Sequence[Row]) -> Sampled:
    """Queues copies to the host, which are complete when the step is."""
    logprobs = sampled.logprobs
    if any(row.logprobs is not None for row in rows):
        logprobs = Logprobs(*map(_to_host, logprobs))
    counts = [None if part is None else _to_host(part) for part in (sampled.kept, sampled.drafted)]
    return Sampled(_to_host(sampled.tokens), logprobs, *counts)


def _to_host(tensor: Tensor) -> Tensor:
    return tensor.to("cpu", non_blocking=True)


def _ops(config: EngineConfig, has_fp8: bool = True) -> ReferenceOps:
    saves_states = bool(config.saves_states)
    return ReferenceOps(saves_states) if config.plain_operators else TritonOps(saves_states, has_fp8)


def _budget(config: EngineConfig) -> int:
    torch.cuda.empty_cache()
    free, total = torch.cuda.mem_get_info()
    share = config.memory_bytes or int(total * DEVICE_SHARE / config.device_sharers)
    if config.memory_bytes and share > free:
        raise SetupError(f"--worker-memory is {share / 2**30:.1f} GiB, but the GPU has {free / 2**30:.1f} GiB free")
    return min(share, free) - CUDA_RUNTIME_BYTES


def load_cuda(config: EngineConfig, progress: Progress) -> TorchRunner:
    if not torch.cuda.is_available():
        cause = "PyTorch finds no NVIDIA GPU" if torch.version.cuda else "this build of PyTorch has no CUDA support"
        raise SetupError(f"the cuda back end cannot run: {cause}")
    if torch.cuda.get_device_capability() < (8, 0):
        raise SetupError(f"the cuda back end needs an Ampere or newer GPU, not the {torch.cuda.get_device_name()}")
    torch.set_num_threads(1)  # The host only copies, and idle threads that spin would slow the step loop.
    device, ops = torch.device("cuda"), _ops(config, has_fp8=torch.cuda.get_device_capability() >= (8, 9))
    collectives = connect(config, device)
    # Plain operators read lengths back from the device, and gloo goes through the host, so no graph can hold either.
    if config.plain_operators or (collectives and not collectives.on_device):
        runner = TorchRunner(config, ops, collectives, device, _budget(config), HOST_PREFILL_TOKENS, progress)
        warm_up(runner, [(1, 2)])
        return runner
    return CudaRunner(config, ops, collectives, progress)


def load_simulated(config: EngineConfig, progress: Progress) -> TorchRunner:
    if config.dtype != "float32":
        raise SetupError("the cuda-sim back end needs --dtype float32: Triton's interpreter cannot multiply bfloat16")
    return load_on_host(config, _ops(config), progress)
