"""Plans and rows of state as the messages that pass between ranks."""

from collections.abc import Iterable, Sequence
from itertools import chain
from typing import Any

import numpy as np

from baton_protos.v1.rank_pb2 import StepPlan
from baton_store.snapshot.schema import DTYPES, StateSpec
from baton_workers.engine.plan import Admission, Copy, PageGrant, Plan, Row


def encode_plan(plan: Plan) -> StepPlan:
    def row(row: Row) -> StepPlan.Row:
        masks = () if row.masks is None else [mask.tobytes() for mask in row.masks]
        fields: dict[str, Any] = row._asdict() | {"masks": masks}
        return StepPlan.Row(**fields)

    return StepPlan(
        admissions=[StepPlan.Admission(**admission._asdict()) for admission in plan.admissions],
        grants=chain(*plan.grants),
        redrafts=plan.redrafts,
        decodes=map(row, plan.decodes),
        prefills=map(row, plan.prefills),
        drafts=plan.drafts,
        vacated=plan.vacated,
        slot_copies=chain(*plan.slot_copies),
        page_copies=chain(*plan.page_copies),
    )


def decode_plan(plan: StepPlan) -> Plan:
    def row(row: StepPlan.Row) -> Row:
        masks = np.stack([np.frombuffer(mask, "<u4") for mask in row.masks]) if row.masks else None
        logprobs = row.logprobs if row.HasField("logprobs") else None
        prompt_logprobs = row.prompt_logprobs if row.HasField("prompt_logprobs") else None
        return Row(row.slot, row.tokens, row.samples, logprobs, masks, prompt_logprobs)

    return Plan(
        [Admission(a.slot, [*a.tokens], a.prompt_length, a.consumed, [*a.drafts], a.sampler) for a in plan.admissions],
        _tuples(PageGrant, plan.grants),
        list(plan.redrafts),
        list(map(row, plan.decodes)),
        list(map(row, plan.prefills)),
        plan.drafts,
        list(plan.vacated),
        _tuples(Copy, plan.slot_copies),
        _tuples(Copy, plan.page_copies),
    )


def decode_rows(spec: StateSpec, span: range, data: bytes) -> np.ndarray:
    return np.frombuffer(data, DTYPES[spec.dtype]).reshape([size for _, size in spec.wire_axes(len(span))])


def _tuples(kind: Any, numbers: Iterable[int]) -> Sequence[Any]:
    return [kind(*fields) for fields in zip(*[iter(numbers)] * len(kind._fields), strict=True)]
