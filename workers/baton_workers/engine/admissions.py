"""What a back end writes to its request table when it admits requests or masks their tokens, as NumPy arrays."""

from collections.abc import Sequence

import numpy as np

from baton_workers.engine.plan import Admission, Row
from baton_workers.models.batch import COUNT_SHIFT, IN_PROMPT, STOPS, Table

_FIELDS = Table._fields
INTEGER_FIELDS = _FIELDS[_FIELDS.index("consumed") : _FIELDS.index("temperature")]
FLOAT_FIELDS = _FIELDS[_FIELDS.index("temperature") :]


def is_adjusted(admission: Admission) -> bool:
    sampler = admission.sampler
    penalised = sampler.repetition_penalty != 1 or sampler.presence_penalty or sampler.frequency_penalty
    return bool(penalised or sampler.logit_bias or sampler.min_tokens)


def integer_fields(admissions: Sequence[Admission]) -> np.ndarray:
    """int64 [INTEGER_FIELDS, admission]"""
    rows = [
        {
            "consumed": admission.consumed,
            "known": len(admission.tokens),
            "drafts": len(admission.drafts),
            "masked": 0,
            "adjusted": is_adjusted(admission),
            "min_length": admission.prompt_length + admission.sampler.min_tokens,
            "top_k": admission.sampler.top_k,
            "seed": admission.sampler.seed,
            "logprobs": admission.sampler.logprobs if admission.sampler.HasField("logprobs") else -1,
        }
        for admission in admissions
    ]
    return np.array([[row[name] for row in rows] for name in INTEGER_FIELDS], np.int64)


def float_fields(admissions: Sequence[Admission]) -> np.ndarray:
    """float32 [FLOAT_FIELDS, admission]"""
    return np.array(
        [[getattr(admission.sampler, name) for admission in admissions] for name in FLOAT_FIELDS], np.float32
    )


def token_row(admission: Admission) -> np.ndarray:
    return np.array([*admission.tokens, *admission.drafts], np.int32)


def marks_and_bias(admission: Admission, vocab_size: int) -> tuple[np.ndarray, np.ndarray]:
    """Needed only if the request `is_adjusted`."""
    prompt, answer = np.split(np.array(admission.tokens), [admission.prompt_length])
    marks = np.bincount(answer, minlength=vocab_size).astype(np.int32) << COUNT_SHIFT
    marks[prompt] |= IN_PROMPT
    marks[list(admission.sampler.stop_token_ids)] |= STOPS
    bias = np.zeros(vocab_size, np.float32)
    for token, value in admission.sampler.logit_bias.items():
        bias[token] = value
    return marks, bias


def masked_rows(rows: Sequence[Row]) -> dict[int, np.ndarray]:
    """int32 [sampled token, word], by slot."""
    return {row.slot: row.masks.view(np.int32) for row in rows if row.masks is not None}
