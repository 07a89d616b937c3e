"""Checks a back end's kernels against its own plain operators, on the hardware at hand.

Both run the same few steps of a cut-down model. The check knows runners only by their interface, so it serves every
back end, and sees the kernels just as serving will call them.
"""

import gc
import logging
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from baton_protos.v1.snapshot_pb2 import Sampler
from baton_workers.backends import find_backend, load_runner
from baton_workers.backends.base import Progress
from baton_workers.config import EngineConfig
from baton_workers.engine.plan import Admission, PageGrant, Place, Plan, Row, Runner
from baton_workers.errors import SetupError
from baton_workers.models.batch import mask_of

log = logging.getLogger(__name__)

# Of the relative error. Rounding stays five times below these, and a wrong index or mask lands far above.
TOLERANCES = {"float32": 1e-3, "bfloat16": 0.1}

_PROMPTS = {1: 70, 2: 3}  # Tokens, by slot: one past a tile, and one shorter than the convolution.
_CONTEXT = 128
_ALTERNATIVES = 8

Trace = dict[str, np.ndarray]


class Verdict(NamedTuple):
    kernels: str  # "checked", "plain" (they failed, and are not used) or "none" (there are none).
    warning: str = ""
    errors: tuple[tuple[str, float], ...] = ()


def load_checked(config: EngineConfig, progress: Progress) -> tuple[Runner, Verdict]:
    """Loads the model with the back end's kernels if they pass, and with its plain operators if not."""
    progress("checking kernels", 0)
    if config.peers:  # Each checks by itself, since one that failed in mid-step would leave the others waiting.
        own = check_kernels(replace(config, tensor_parallel=1, peers=None))
        warning = max(config.peers.exchange(own.warning))
        verdict = own._replace(kernels="plain", warning=warning) if warning else own
    else:
        verdict = check_kernels(config)
    gc.collect()  # The probes' memory belongs to the real model.
    if verdict.warning:
        log.warning("%s", verdict.warning)
    return load_runner(replace(config, plain_operators=verdict.kernels == "plain"), progress), verdict


def probe_config(
    config: EngineConfig, plain: bool, tokens: int = _CONTEXT, requests: int = len(_PROMPTS)
) -> EngineConfig:
    _, _, speculation = config.open()
    return replace(
        config,
        probe=True,
        plain_operators=plain,
        speculation=replace(speculation, adaptive=False),
        max_context=tokens,
        prefill_tokens=tokens,
        max_requests=requests,
    )


def check_kernels(config: EngineConfig) -> Verdict:
    if not find_backend(config.backend).may_have_kernels:
        return Verdict("none")
    try:
        actual = _trace(probe_config(config, plain=False))
    except SetupError:
        raise
    except Exception as error:  # Such as a compiler that refuses a kernel.
        log.debug("the kernels failed", exc_info=True)
        return _fallback(f"failed ({type(error).__name__}: {str(error).strip()[-300:]})")
    if actual is None or (expected := _trace(probe_config(config, plain=True))) is None:
        return Verdict("none")

    errors = tuple((name, _relative_error(actual[name], expected[name])) for name in expected)
    wrong = [name for name, error in errors if not error <= (0 if name == "tokens" else TOLERANCES[config.dtype])]
    return (
        _fallback(f"gave wrong {', '.join(wrong)}")._replace(errors=errors) if wrong else Verdict("checked", "", errors)
    )


def _fallback(fault: str) -> Verdict:
    return Verdict("plain", f"the kernels {fault} in their check, so the slower plain operators run instead")


def _trace(config: EngineConfig) -> Trace | None:
    """None if there are no kernels for this device."""
    runner = load_runner(config)
    return _run_steps(runner) if runner.has_kernels or config.plain_operators else None


def _run_steps(runner: Runner) -> Trace:
    capacity, drafts = runner.capacity, runner.speculation.drafts
    pages = capacity.pages_for(capacity.positions)
    places = {slot: Place(slot, range(slot * pages, (slot - 1) * pages, -1)) for slot in _PROMPTS}
    grants = [PageGrant(slot, *page) for slot, place in places.items() for page in enumerate(place.pages)]
    favoured = range(1, runner.vocab_size, max(runner.vocab_size // 16, 2))
    sampler = Sampler(
        temperature=100, top_k=len(favoured), top_p=1, seed=-(2**40), repetition_penalty=1, frequency_penalty=0.5,
        logit_bias=dict.fromkeys(favoured, 100), logprobs=_ALTERNATIVES,
    )  # fmt: skip
    random = np.random.RandomState(0)
    tokens = {slot: random.randint(runner.vocab_size, size=n).tolist() for slot, n in _PROMPTS.items()}
    sampled: list[int] = []
    logprobs: list[float] = []

    def submit(plan: Plan) -> None:
        for row, emitted in zip([*plan.decodes, *plan.prefills], runner.submit(plan)().rows, strict=True):
            tokens[row.slot] += emitted.tokens
            sampled.extend(emitted.tokens)
            logprobs.extend(value for entry in emitted.logprobs for value in (entry.logprob, *entry.top_logprobs))

    admissions = [Admission(slot, tuple(prompt), len(prompt), 0, (), sampler) for slot, prompt in tokens.items()]
    prefills = [Row(slot, len(prompt), logprobs=_ALTERNATIVES) for slot, prompt in tokens.items()]
    submit(Plan(admissions, grants, prefills=prefills, drafts=drafts))
    # One row keeps its own drafts. The other is given some that cannot be sampled, so its commit must drop them.
    refused = admissions[0]._replace(tokens=tuple(tokens[1]), consumed=len(tokens[1]) - 1, drafts=[0] * drafts)
    decodes = [Row(slot, 1 + drafts, logprobs=_ALTERNATIVES) for slot in tokens]
    masks = [mask_of(list(favoured[index % 2 :: 2]), runner.vocab_size) for index in range(1 + drafts)]
    decodes[0] = decodes[0]._replace(masks=np.stack(masks))
    submit(Plan([refused], grants, decodes=decodes, drafts=drafts))

    trace = {"tokens": np.array(sampled), "logits": np.array(logprobs) + np.log(runner.vocab_size)}
    for spec in runner.schema:
        parts = [runner.read(spec, places[s], span) for s in tokens for span in spec.wire_spans(len(tokens[s]) - 1)]
        trace[spec.name] = np.concatenate(parts)
    return trace


def _relative_error(actual: np.ndarray, expected: np.ndarray) -> float:
    if actual.shape != expected.shape:
        return float("inf")
    actual, expected = actual.astype(np.float64), expected.astype(np.float64)
    return float(np.linalg.norm(actual - expected) / np.linalg.norm(expected))
