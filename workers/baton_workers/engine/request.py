"""A job, as the scheduler tracks it."""

from collections.abc import Sequence
from enum import Enum

from baton_protos.v1.worker_pb2 import Job, Progress
from baton_workers.engine.plan import Emitted, Place


class Stage(Enum):
    WAITING = "waiting"  # For a slot and pages.
    IMPORTING = "importing"
    RUNNING = "running"
    PREEMPTED = "preempted"  # It waits again once its steps have finished.
    LEAVING = "leaving"  # It is exported once its steps have finished.
    EXPORTING = "exporting"
    ENDED = "ended"


class Request:
    def __init__(self, job: Job) -> None:
        self.id = job.id
        self.tokens = list(job.tokens)  # Those that have come back from the device.
        self.prompt_length = job.prompt_length
        self.sampler = job.sampler
        self.import_key, self.export_key = job.import_key, job.export_key
        self.max_length = job.prompt_length + job.sampler.max_tokens
        self.stop_tokens = frozenset(job.sampler.stop_token_ids)
        self.logprobs = job.sampler.logprobs if job.sampler.HasField("logprobs") else None

        self.stage = Stage.WAITING
        self.slot = 0
        self.pages: list[int] = []
        self.holds = 0  # Unfinished steps and transfers that use its slot and pages.

        # As things will stand when every submitted step has run.
        self.admitted = False  # Whether the device's table knows it.
        self.granted = 0  # Pages that the table knows.
        self.unread = 0  # Known tokens left to prefill.
        self.fewest_coming = 0  # Tokens that its unfinished steps will give.
        self.most_coming = 0
        self.drafts: Sequence[int] = ()  # From its snapshot.

    @property
    def place(self) -> Place:
        return Place(self.slot, tuple(self.pages))

    def take(self, emitted: Emitted) -> Progress:
        """Appends a step's tokens, as far as the first that ends the answer."""
        end, taken = Progress.RUNNING, 0
        for token in emitted.tokens:
            if token < 0:
                error = "no token could be sampled: the model's logits are not finite, or every token is ruled out"
                return Progress(job_id=self.id, end=Progress.FAILED, error=error)
            self.tokens.append(token)
            taken += 1
            if token in self.stop_tokens:
                end = Progress.STOP
                break
            if len(self.tokens) >= self.max_length:
                end = Progress.LENGTH
                break
        return Progress(
            job_id=self.id,
            token_ids=emitted.tokens[:taken],
            logprobs=emitted.logprobs[:taken],
            drafted=emitted.drafted,
            accepted=min(taken, len(emitted.tokens) - 1),
            end=end,
        )
