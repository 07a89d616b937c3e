"""One request on this machine, beside the back end's peer: `python -m benchmarks.host mlx|cpu MODEL`.

Both run in float32 and take turns, so that a busy machine slows them alike. The figures are output tokens a second.
"""

import argparse
import json
import queue
import statistics
import time
import uuid
from collections.abc import Callable
from pathlib import Path

from baton_protos.v1.snapshot_pb2 import Sampler
from baton_protos.v1.worker_pb2 import Job, Progress
from baton_workers.backends import load_runner
from baton_workers.checkpoint.locate import locate
from baton_workers.config import EngineConfig
from baton_workers.engine.loop import Engine
from baton_workers.models.families import build_model
from benchmarks.workloads import Workload

Generate = Callable[[list[int], int], list[int]]
"""That many greedy tokens after a prompt, with no early stop."""


class Baton:
    def __init__(self, folder: Path, backend: str) -> None:
        self._reports: queue.SimpleQueue[list[Progress]] = queue.SimpleQueue()
        self.engine = Engine(load_runner(EngineConfig(folder, backend, "float32")), None, self._reports.put)

    def __call__(self, prompt: list[int], count: int) -> list[int]:
        sampler = Sampler(max_tokens=count, top_p=1, repetition_penalty=1)
        self.engine.start(Job(id=uuid.uuid4().hex, tokens=prompt, prompt_length=len(prompt), sampler=sampler))
        tokens: list[int] = []
        while len(tokens) < count:
            for progress in self._reports.get():
                if progress.error:
                    raise RuntimeError(progress.error)
                tokens += progress.token_ids
        return tokens


def mlx_lm_peer(folder: Path) -> Generate:
    import mlx.core as mx
    from mlx_lm.generate import generate_step
    from mlx_lm.utils import load_model

    model, _ = load_model(folder)
    model.set_dtype(mx.float32)
    mx.eval(model.parameters())
    return lambda prompt, count: [int(token) for token, _ in generate_step(mx.array(prompt), model, max_tokens=count)]


def transformers_peer(folder: Path) -> Generate:
    import torch
    import transformers

    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).eval()
    model.generation_config = transformers.GenerationConfig()  # With no stop token and no penalty.

    def generate(prompt: list[int], count: int) -> list[int]:
        ids = torch.tensor([prompt])
        out = model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=count, do_sample=False)
        return out[0, len(prompt) :].tolist()

    return generate


PEERS = {"mlx": ("mlx-lm", mlx_lm_peer), "cpu": ("transformers", transformers_peer)}


def compare(backend: str, folder: Path, workload: Workload, repeats: int) -> dict[str, object]:
    peer, load_peer = PEERS[backend]
    baton = Baton(folder, backend)
    contenders: dict[str, Generate] = {"baton": baton, peer: load_peer(folder)}
    figures: dict[str, list[float]] = {name: [] for name in contenders}
    same_tokens = True
    for generate in contenders.values():
        generate([0] * 16, 4)  # To warm up.
    for seed in range(repeats):
        (prompt,) = workload.prompts(seed)
        prompt, answers = [token % baton.engine.runner.vocab_size for token in prompt], []
        for name, generate in contenders.items():
            started = time.perf_counter()
            answers.append(generate(prompt, workload.tokens_out))
            figures[name].append(len(answers[-1]) / (time.perf_counter() - started))
        same_tokens &= answers[0] == answers[1]
    baton.engine.close()
    medians = {name: statistics.median(runs) for name, runs in figures.items()}
    return {
        **{name: round(median, 2) for name, median in medians.items()},
        "ratio": round(medians["baton"] / medians[peer], 2),
        "same_tokens": same_tokens,
        "runs": {name: [round(figure, 2) for figure in runs] for name, runs in figures.items()},
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("backend", choices=PEERS)
    parser.add_argument("model", help="a Hugging Face name or a folder")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--tokens-in", type=int, default=128)
    parser.add_argument("--tokens-out", type=int, default=128)
    arguments = parser.parse_args()

    folder = locate(arguments.model, weights=True, check=build_model)
    workload = Workload(1, arguments.tokens_in, arguments.tokens_out)
    print(json.dumps(compare(arguments.backend, folder, workload, arguments.repeats)))


if __name__ == "__main__":
    main()
