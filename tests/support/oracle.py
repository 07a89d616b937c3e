"""transformers, as the judge of what a model must say."""

import functools
import warnings

import torch
import transformers

from baton_workers.backends.reference.sampling import gumbel_noise

NEAR_TIE = 1e-4


class Oracle:
    def __init__(self, folder, dtype=torch.float32, device="cpu"):
        self.model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=dtype).to(device).eval()

    @torch.no_grad()
    def logits(self, prompt, answer):
        """[answer token, vocab]: what each token was chosen from."""
        ids = torch.tensor([[*prompt, *answer[:-1]]], device=self.model.device)
        return self.model(ids, use_cache=False, logits_to_keep=len(answer)).logits[0].float().cpu()

    def generate(self, prompt, count):
        ids = torch.tensor([prompt], device=self.model.device)
        out = self.model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=count, do_sample=False)
        return out[0, len(prompt) :].tolist()

    def check(self, prompt, answer, sampler=None):
        """Every token is the one that transformers' logits give, or in a near-tie with it. Greedy, with no sampler."""
        assert answer, "there is no answer to check"
        for index, (logits, token) in enumerate(zip(self.logits(prompt, answer), answer, strict=True)):
            scores = final_scores(logits, prompt, answer[:index], sampler) if sampler else logits
            gap = float(scores.max() - scores[token])
            assert gap < NEAR_TIE, f"token {index} is {token}, which is {gap:.2g} behind {int(scores.argmax())}"
            if token != scores.argmax():
                warnings.warn(f"a near-tie of {gap:.1g} at token {index}", stacklevel=2)  # pytest counts these.


@functools.cache
def oracle_for(folder):
    return Oracle(folder)


def final_scores(logits, prompt, generated, sampler):
    """The sampled token has the highest of these. The filters and the repetition penalty are transformers' own."""
    ids, scores = torch.tensor([[*prompt, *generated]]), logits.float().clone()[None]
    for token, bias in sampler.logit_bias.items():
        scores[0, token] += bias
    scores = transformers.RepetitionPenaltyLogitsProcessor(float(sampler.repetition_penalty))(ids, scores)
    counts = torch.bincount(ids[0, len(prompt) :], minlength=len(logits))
    scores -= sampler.presence_penalty * (counts > 0) + sampler.frequency_penalty * counts
    if len(generated) < sampler.min_tokens:
        scores[0, list(sampler.stop_token_ids)] = -torch.inf
    if not sampler.temperature:
        return scores[0]
    scores = scores / sampler.temperature
    if sampler.top_k:
        scores = transformers.TopKLogitsWarper(sampler.top_k)(ids, scores)
    if sampler.top_p < 1:
        scores = transformers.TopPLogitsWarper(sampler.top_p)(ids, scores)
    if sampler.min_p:
        scores = transformers.MinPLogitsWarper(sampler.min_p)(ids, scores)
    return scores[0] + gumbel_noise(sampler.seed, ids.shape[1], torch.arange(len(logits)))


def check_with_logprobs(oracle, answer):
    """A whole answer that asked for 3 log-probabilities."""
    assert len(answer.whole) == answer.job.sampler.max_tokens, answer.error
    oracle.check(answer.prompt, answer.whole, answer.job.sampler)
    expected = oracle.logits(answer.prompt, answer.whole).log_softmax(1).topk(3).values[-len(answer.tokens) :]
    actual = torch.tensor([list(entry.top_logprobs) for entry in answer.logprobs])
    torch.testing.assert_close(actual, expected, atol=3e-4, rtol=0)
