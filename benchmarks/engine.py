"""One worker doing both phases on a GPU, with no network: `python -m benchmarks.engine 9B+mtp3 solo decode256`."""

import argparse
import json
import queue
import tempfile
import time
import uuid
from pathlib import Path

import torch
from torch import Tensor

from baton_protos.v1.snapshot_pb2 import Sampler
from baton_protos.v1.worker_pb2 import Job, Progress
from baton_workers.backends.cuda.ops import TritonOps
from baton_workers.backends.cuda.runner import CudaRunner
from baton_workers.config import EngineConfig, Speculation
from baton_workers.engine.loop import Engine
from baton_workers.models.batch import Layout, Table
from baton_workers.planning import DEVICES, forecast
from benchmarks.shapes import SHAPES, write_config
from benchmarks.workloads import MAX_CONTEXT, WORKLOADS, measure

MODELS = [*SHAPES, *(f"{size}+mtp3" for size in SHAPES)]


class ForcedAcceptance(TritonOps):
    """Random weights accept no drafts, so this keeps three tokens a step. All the drafting and verifying still runs."""

    @staticmethod
    def count_kept(table: Table, layout: Layout, sampled: Tensor) -> Tensor:
        TritonOps.count_kept(table, layout, sampled)
        return layout.counts.clamp(max=3)


class Bench:
    def __init__(self, model: str, saves_states: bool = False, fp8: bool = False) -> None:
        size, _, drafting = model.partition("+")
        started = time.perf_counter()
        with tempfile.TemporaryDirectory() as folder:
            config = EngineConfig(
                write_config(size, Path(folder)),
                backend="cuda",
                dtype="bfloat16",
                random_weights=True,
                speculation=Speculation.parse("mtp:3" if drafting else "off"),
                max_context=MAX_CONTEXT,
                saves_states=saves_states,
                quantize="fp8" if fp8 else None,
            )
            torch.set_num_threads(1)
            runner = CudaRunner(config, ForcedAcceptance(saves_states), None, lambda activity, share: None)
            self.start_up_seconds = time.perf_counter() - started
            self.planned = forecast(config, DEVICES["h100"]._replace(memory_bytes=torch.cuda.mem_get_info()[1]), 1)
        self._reports: queue.SimpleQueue[list[Progress]] = queue.SimpleQueue()
        self.engine = Engine(runner, None, self._reports.put)

    def run(self, prompts: list[list[int]], tokens_out: int) -> float:
        started = time.perf_counter()
        sampler = Sampler(max_tokens=tokens_out, top_p=1, repetition_penalty=1)
        self.engine.start(*(Job(id=uuid.uuid4().hex, tokens=p, prompt_length=len(p), sampler=sampler) for p in prompts))
        awaited = len(prompts) * tokens_out
        while awaited:
            for progress in self._reports.get():
                if progress.error:
                    raise RuntimeError(progress.error)
                awaited -= len(progress.token_ids)
        return time.perf_counter() - started


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", choices=MODELS)
    parser.add_argument("workloads", nargs="*", default=list(WORKLOADS), help=f"any of {', '.join(WORKLOADS)}")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--saved-states", action="store_true", help="commit by saved states, not by replay")
    parser.add_argument("--fp8", action="store_true", help="as with --quantize fp8")
    arguments = parser.parse_args()

    bench = Bench(arguments.model, arguments.saved_states, arguments.fp8)
    figures = {name: measure(WORKLOADS[name], bench.run, arguments.repeats) for name in arguments.workloads}
    bench.engine.close()
    memory = {"planned_bytes": sum(bench.planned[:3]), "peak_bytes": torch.cuda.max_memory_reserved()}
    print(json.dumps(figures | memory | {"start_up_seconds": round(bench.start_up_seconds, 1)}))


if __name__ == "__main__":
    main()
