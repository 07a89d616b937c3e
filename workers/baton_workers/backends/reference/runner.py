"""Runs plans with PyTorch, one operator after another. The `cuda` back end builds on it."""

import time
from collections.abc import Callable, Mapping, Sequence

import numpy as np
import psutil
import torch
from torch import Tensor

from baton_store.snapshot.schema import StateSpec
from baton_workers.backends.base import HOST_PREFILL_TOKENS, LOADING_SHARE, LoadedModel, Progress, host_budget
from baton_workers.backends.reference.collectives import TorchCollectives, connect
from baton_workers.backends.reference.ops import ReferenceOps
from baton_workers.backends.reference.storage import TORCH_DTYPES, Storage, from_numpy, to_numpy
from baton_workers.config import EngineConfig
from baton_workers.engine.admissions import masked_rows
from baton_workers.engine.outcome import emitted_rows, with_next_drafts, with_prompt_logprobs
from baton_workers.engine.plan import Emitted, Outcome, Place, Plan, Row
from baton_workers.engine.scoring import block_tokens, score_blocks, scored_tokens
from baton_workers.engine.step import Sampled, Scored, Steps
from baton_workers.engine.warm_up import warm_up
from baton_workers.host import usable_cores
from baton_workers.models.batch import Array, Layout, Phase, pack_layout
from baton_workers.models.ops import Logprobs


class TorchRunner(LoadedModel):
    asynchronous = False

    def __init__(
        self,
        config: EngineConfig,
        ops: ReferenceOps,
        collectives: TorchCollectives | None,
        device: torch.device,
        budget: int,
        prefill_tokens: int,
        progress: Progress,
    ) -> None:
        def place(arrays: list[np.ndarray], dtype: str) -> Tensor:
            return torch.cat([from_numpy(array).to(device).to(TORCH_DTYPES[dtype]) for array in arrays])

        super().__init__(config, budget, prefill_tokens, [place], progress, keeps_fp8=ops.keeps_fp8)
        self.steps = Steps(self.model, ops, self.weights, collectives)
        self.device_name = torch.cuda.get_device_name() if device.type == "cuda" else "CPU"
        self.has_kernels = type(ops) is not ReferenceOps
        self.storage = self._allocate(device)

    def submit(self, plan: Plan) -> Callable[[], Outcome]:
        masked = self._prepare(plan)
        started = time.perf_counter()
        decoded = self._decode(plan.decodes, plan.drafts) if plan.decodes else None
        seconds = time.perf_counter() - started
        prefilled, scores = self._prefill(plan.prefills, plan.drafts) if plan.prefills else (None, [])
        drafts = dict(zip(masked, self.storage.drafts(masked), strict=True)) if masked else {}
        outcome = Outcome(all_emitted(plan, decoded, prefilled, scores, drafts), seconds)
        return lambda: outcome

    def read(self, spec: StateSpec, place: Place, span: range) -> np.ndarray:
        return to_numpy(torch.cat(self.storage.wire_views(spec, place, span)).cpu())

    def write(self, spec: StateSpec, place: Place, span: range, rows: np.ndarray) -> None:
        views = self.storage.wire_views(spec, place, span)
        for view, part in zip(views, self.storage.upload(rows).split([len(view) for view in views]), strict=True):
            view.copy_(part)

    def read_drafts(self, slot: int) -> list[int]:
        table = self.storage.memory.table
        return table.tokens[slot, int(table.known[slot]) :][: int(table.drafts[slot])].tolist()

    def _allocate(self, device: torch.device) -> Storage:
        return Storage(self.schema, self.capacity, self.vocab_size, device)

    def _prepare(self, plan: Plan) -> list[int]:
        """Returns the slots of the masked rows."""
        self.storage.copy(plan.slot_copies, plan.page_copies)
        if plan.admissions:
            self.storage.admit(plan.admissions)
        if plan.grants:
            self.storage.grant(plan.grants)
        self._draft(plan.redrafts, plan.drafts)
        if masks := masked_rows((*plan.decodes, *plan.prefills)):
            self.storage.mask(masks)
        return list(masks)

    def _decode(self, rows: Sequence[Row], drafts: int) -> Sampled:
        slots = [row.slot for row in rows]
        layout = self._layout(Phase.VERIFY if drafts else Phase.DECODE, slots, [row.tokens for row in rows], 1 + drafts)
        sampled = self.steps.decode(self.storage.memory, layout)
        self._draft(slots, drafts)
        return sampled

    def _prefill(self, rows: Sequence[Row], drafts: int) -> tuple[Sampled, list[Logprobs]]:
        layout = self._layout(Phase.PREFILL, [row.slot for row in rows], [row.tokens for row in rows])
        sampled = self.steps.prefill(self.storage.memory, layout)
        self._draft([row.slot for row in rows if row.samples], drafts)
        return sampled, self._score(rows, sampled.hidden) if any(map(scored_tokens, rows)) else []

    def _score(self, rows: Sequence[Row], hidden: Array) -> list[Logprobs]:
        table, blocks = self.storage.memory.table, self.storage.upload(score_blocks(rows, block_tokens(self.capacity)))
        return [self.steps.score(table, hidden[tokens], Scored(*block)) for tokens, *block in blocks]

    def _draft(self, slots: Sequence[int], count: int) -> None:
        if slots and count:
            self.steps.draft(self.storage.memory, self._layout(Phase.DECODE, slots, [1] * len(slots)), count)

    def _layout(self, phase: Phase, slots: Sequence[int], counts: Sequence[int], width: int | None = None) -> Layout:
        packed = pack_layout(phase, slots, counts, width=width)
        return packed.on(self.storage.upload(packed.buffer))


def all_emitted(
    plan: Plan,
    decoded: Sampled | None,
    prefilled: Sampled | None,
    scores: Sequence[Logprobs],
    drafts: Mapping[int, Tensor],
) -> list[Emitted]:
    prefills = with_prompt_logprobs(plan.prefills, emitted_rows(plan, None, prefilled), scores)
    return with_next_drafts(plan, emitted_rows(plan, decoded, None) + prefills, drafts)


def load_on_host(config: EngineConfig, ops: ReferenceOps, progress: Progress) -> TorchRunner:
    cores = min(psutil.cpu_count(logical=False) or 1, usable_cores())
    torch.set_num_threads(max(cores // config.device_sharers, 1))
    host = torch.device("cpu")
    return TorchRunner(config, ops, connect(config, host), host, host_budget(config), HOST_PREFILL_TOKENS, progress)


def load_cpu(config: EngineConfig, progress: Progress) -> TorchRunner:
    runner = load_on_host(config, ReferenceOps(bool(config.saves_states)), progress)
    progress("warming up", LOADING_SHARE)
    warm_up(runner, [(1, 2)])
    return runner
