"""What `baton doctor` finds out about one back end: its device, and whether its kernels are right and fast."""

import statistics
import time
from dataclasses import replace
from typing import NamedTuple

from baton_protos.v1.snapshot_pb2 import Sampler
from baton_workers.backends import load_runner
from baton_workers.backends.self_check import Verdict, check_kernels, probe_config
from baton_workers.config import EngineConfig
from baton_workers.engine.plan import Admission, PageGrant, Plan, Row, Runner


class Diagnosis(NamedTuple):
    device: str
    verdicts: dict[str, Verdict]  # By dtype. Empty if there are no kernels.
    prefill_tokens: int
    milliseconds: dict[str, tuple[float, float]]  # Of a prefill and of a decode step of the cut-down model.


def diagnose(config: EngineConfig) -> Diagnosis:
    interpreted = config.backend.endswith("-sim")
    verdicts = {"float32": check_kernels(replace(config, dtype="float32"))}
    if verdicts["float32"].kernels == "none":
        verdicts = {}
    elif not interpreted:
        verdicts["bfloat16"] = check_kernels(replace(config, dtype="bfloat16"))

    dtype, (tokens, repeats) = [*verdicts][-1] if verdicts else "float32", (16, 1) if interpreted else (512, 5)
    milliseconds = {}
    for plain in (True, False) if verdicts and verdicts[dtype].kernels == "checked" else (True,):
        runner = load_runner(probe_config(replace(config, dtype=dtype), plain, tokens, requests=1))
        runs = [_time_steps(runner, tokens) for _ in range(repeats)]
        prefill, decode = map(statistics.median, zip(*runs, strict=True))
        milliseconds[f"{'plain operators' if plain else 'kernels'} in {dtype}"] = prefill, decode
    return Diagnosis(runner.device_name, verdicts, tokens, milliseconds)


def _time_steps(runner: Runner, tokens: int) -> tuple[float, float]:
    drafts, capacity = runner.speculation.drafts, runner.capacity
    admission = Admission(
        1, [index % runner.vocab_size for index in range(tokens)], tokens, 0, (), Sampler(top_p=1, repetition_penalty=1)
    )
    grants = [PageGrant(1, index, index + 1) for index in range(capacity.pages_for(capacity.positions))]
    started = time.perf_counter()
    runner.submit(Plan([admission], grants, prefills=[Row(1, tokens)], drafts=drafts))()
    prefilled = time.perf_counter()
    runner.submit(Plan(decodes=[Row(1, 1 + drafts)], drafts=drafts))()
    return 1000 * (prefilled - started), 1000 * (time.perf_counter() - prefilled)
