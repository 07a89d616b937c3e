"""What a worker makes of its jobs: whether one is sound, and how much work they are together."""

from collections.abc import Iterable
from itertools import pairwise

from baton_protos.v1.worker_pb2 import Job, WorkerDescription
from baton_workers.engine.request import Request, Stage
from baton_workers.models.batch import MAX_TOP_LOGPROBS


def find_fault(job: Job, vocab_size: int, max_context: int) -> str:
    """What is wrong with the job, or an empty string. The gateway has checked, but one bad index ends every stream."""
    sampler = job.sampler
    max_length = job.prompt_length + sampler.max_tokens
    if not 0 < job.prompt_length <= len(job.tokens) < max_length:
        return "the job has no prompt, or no tokens left to generate"
    if max_length > max_context:
        return f"the job may reach {max_length} tokens, and this worker's context holds {max_context}"
    ids = [*job.tokens, *sampler.stop_token_ids, *sampler.logit_bias]
    if min(ids) < 0 or max(ids) >= vocab_size:
        return f"the job has a token outside the vocabulary of {vocab_size}"
    if not all(earlier < later for earlier, later in pairwise([0, *job.caching.checkpoints, len(job.tokens)])):
        return "the job's checkpoints are out of order, or outside its tokens"
    if not all(0 <= count <= MAX_TOP_LOGPROBS for count in (sampler.logprobs, sampler.prompt_logprobs)):
        return f"the job asks for more than {MAX_TOP_LOGPROBS} log-probabilities a token"
    return ""


def describe_load(requests: Iterable[Request]) -> WorkerDescription:
    description = WorkerDescription()
    status = description.status
    for request in requests:
        waits = request.stage in (Stage.PREPARING, Stage.WAITING, Stage.PREEMPTED)
        unread = 0 if request.arrival else len(request.tokens) if waits else request.unread
        status.active_requests += 1
        status.waiting_requests += waits
        status.unread_tokens += unread
        description.loads[request.gateway].requests += 1
        description.loads[request.gateway].unread_tokens += unread
    return description
