"""Workers' engines inside the test's own process, with no gateway or Ray."""

import functools
import os
import queue
import random
import uuid
from dataclasses import dataclass, field

import pytest
import torch

from baton_protos.v1.snapshot_pb2 import Sampler
from baton_protos.v1.worker_pb2 import Job, Progress
from baton_workers.backends import load_runner
from baton_workers.config import EngineConfig, Speculation
from baton_workers.engine.loop import Engine
from tests.support.programs import eventually

BACKENDS = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
TRITON_BACKEND = "cuda" if torch.cuda.is_available() else "cuda-sim"

# Small enough that short prompts span several pages and chunks.
PAGE, CHUNK = 16, 32


def sampler(max_tokens=12, **settings):
    return Sampler(**{"max_tokens": max_tokens, "top_p": 1, "repetition_penalty": 1} | settings)


def prompt_of(length, seed=0, vocab=256):
    return random.Random(f"{length} {seed}").choices(range(vocab), k=length)


@functools.cache
def runner_for(folder, backend="cpu", speculate="off", copy=0, **settings):
    """Tests share runners, and so inherit each other's stale slots and pages. `copy` asks for a separate one."""
    defaults = {"max_requests": 12, "page_tokens": PAGE, "prefill_tokens": CHUNK, "memory_bytes": 3 << 30}
    defaults["device_sharers"] = os.cpu_count()  # One thread: these models are too small for more.
    config = EngineConfig(folder, backend, speculation=Speculation.parse(speculate), **defaults | settings)
    return load_runner(config)


@dataclass
class Answer:
    job: Job
    tokens: list = field(default_factory=list)
    logprobs: list = field(default_factory=list)
    steps: list = field(default_factory=list)  # (drafted, accepted) for each step that gave tokens.
    imported: dict | None = None
    cached_tokens: int = 0
    prompt_logprobs: list = field(default_factory=list)
    pages: list = field(default_factory=list)  # Sent ahead of its snapshot.
    end: int = Progress.RUNNING
    error: str = ""

    @property
    def prompt(self):
        return list(self.job.tokens[: self.job.prompt_length])

    @property
    def whole(self):
        """With the tokens that earlier workers generated."""
        return [*self.job.tokens[self.job.prompt_length :], *self.tokens]


class Worker:
    def __init__(self, runner, store=None, overlap=True):
        # The host's runner finishes a step at once, but the loop can still plan ahead of it as it does on a GPU.
        runner.asynchronous = overlap
        self.store = store
        self._reports = queue.SimpleQueue()
        self._answers = {}
        self.engine = Engine(runner, store, self._reports.put)

    def __enter__(self):
        return self

    def __exit__(self, error_type, *_):
        try:
            if not error_type:
                eventually(self.is_empty)
        finally:
            self.engine.close()

    def is_empty(self):
        status = self.engine.status()
        return not (status.active_requests or status.used_slots or status.used_pages)

    def start(self, prompt, settings, *, generated=(), **keys):
        job = Job(
            id=uuid.uuid4().hex, tokens=[*prompt, *generated], prompt_length=len(prompt), sampler=settings, **keys
        )
        self._answers[job.id] = Answer(job)
        self.engine.start(job)
        return self._answers[job.id]

    def wait(self, answer, tokens=None):
        """Until the answer ends, or has that many tokens."""
        while answer.end == Progress.RUNNING and (tokens is None or len(answer.tokens) < tokens):
            for progress in self._reports.get(timeout=200):
                self._record(progress)
        return answer

    def run(self, prompt, settings, **options):
        return self.wait(self.start(prompt, settings, **options))

    def run_all(self, requests):
        return [self.wait(answer) for answer in [self.start(*request) for request in requests]]

    def lease(self):
        self.store.reserve(key := uuid.uuid4().hex, 1 << 28, 600)
        return key

    def prefill(self, prompt, settings):
        return self.run(prompt, settings, export_key=self.lease())

    def export(self, answer):
        answer.job.export_key = self.lease()
        self.engine.export(answer.job.id, answer.job.export_key)
        return self.wait(answer)

    def resume(self, earlier, **keys):
        assert earlier.end == Progress.EXPORTED
        key = earlier.job.export_key
        return self.start(earlier.prompt, earlier.job.sampler, generated=earlier.whole, import_key=key, **keys)

    def _record(self, progress):
        answer = self._answers[progress.job_id]
        assert answer.end == Progress.RUNNING, "a job was heard from after its end"
        answer.tokens += progress.token_ids
        answer.logprobs += progress.logprobs
        answer.prompt_logprobs += progress.prompt_logprobs
        answer.pages += progress.pages
        answer.cached_tokens += progress.cached_tokens
        answer.end, answer.error = progress.end, progress.error
        if progress.token_ids:
            answer.steps.append((progress.drafted, progress.accepted))
        if progress.HasField("imported"):
            answer.imported = dict(progress.imported.bytes_by_state)


def hand_off(prefill, decode, prompt, settings):
    """The answer, and proof that the decode worker took the snapshot rather than read the prompt itself."""
    answer = decode.wait(decode.resume(prefill.prefill(prompt, settings)))
    assert answer.imported
    return answer
