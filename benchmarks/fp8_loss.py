"""The demo model's loss on its held-out files, with and without `--quantize fp8`: `python -m benchmarks.fp8_loss`."""

import json
import statistics
import sysconfig
from dataclasses import replace
from pathlib import Path

from tokenizers import Tokenizer

from baton_protos.v1.snapshot_pb2 import Sampler
from baton_workers.backends import load_runner
from baton_workers.checkpoint.locate import DEMO_FOLDER
from baton_workers.config import EngineConfig
from baton_workers.engine.plan import Admission, PageGrant, Plan, Row

WINDOW = 512


def held_out_windows() -> list[list[int]]:
    """From this Python's standard library, whose files differ a little between releases."""
    names = json.loads((DEMO_FOLDER / "training.json").read_text())["held_out_files"]
    paths = [Path(sysconfig.get_path("stdlib")) / name for name in names]
    text = "".join(path.read_text() for path in paths if path.exists())
    ids = Tokenizer.from_file(str(DEMO_FOLDER / "tokenizer.json")).encode(text).ids
    return [ids[start : start + WINDOW] for start in range(0, len(ids) - WINDOW, WINDOW)]


def loss(config: EngineConfig, windows: list[list[int]]) -> float:
    """In nats a token."""
    runner, sampler = load_runner(config), Sampler(top_p=1, repetition_penalty=1)
    grants = [PageGrant(1, index, 1 + index) for index in range(runner.capacity.pages_for(WINDOW))]
    chunk = Row(1, WINDOW, prompt_logprobs=0)
    plans = (Plan([Admission(1, tokens, WINDOW, 0, (), sampler)], grants, prefills=[chunk]) for tokens in windows)
    return -statistics.fmean(entry.logprob for plan in plans for entry in runner.submit(plan)().rows[0].prompt_logprobs)


def main() -> None:
    config, windows = EngineConfig(DEMO_FOLDER, max_requests=1), held_out_windows()
    losses = {"stored": loss(config, windows), "fp8": loss(replace(config, quantize="fp8"), windows)}
    print(json.dumps({"tokens": len(windows) * (WINDOW - 1)} | {name: round(each, 4) for name, each in losses.items()}))


if __name__ == "__main__":
    main()
