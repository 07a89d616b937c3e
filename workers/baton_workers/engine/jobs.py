"""A worker's own check of a job. The gateway has checked it already, but one bad index would end every stream here."""

from baton_protos.v1.worker_pb2 import Job
from baton_workers.models.batch import MAX_TOP_LOGPROBS


def find_fault(job: Job, vocab_size: int, max_context: int) -> str:
    """What is wrong with the job, or an empty string."""
    sampler = job.sampler
    max_length = job.prompt_length + sampler.max_tokens
    if not 0 < job.prompt_length <= len(job.tokens) < max_length:
        return "the job has no prompt, or no tokens left to generate"
    if max_length > max_context:
        return f"the job may reach {max_length} tokens, and this worker's context holds {max_context}"
    ids = [*job.tokens, *sampler.stop_token_ids, *sampler.logit_bias]
    if min(ids) < 0 or max(ids) >= vocab_size:
        return f"the job has a token outside the vocabulary of {vocab_size}"
    if not 0 <= sampler.logprobs <= MAX_TOP_LOGPROBS:
        return f"the job asks for more than {MAX_TOP_LOGPROBS} log-probabilities a token"
    return ""
