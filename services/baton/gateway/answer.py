"""Turns workers' reports on one request into the messages that its client gets."""

from collections.abc import Sequence

from baton.gateway.detokenizer import Decode, Detokenizer, StopScanner
from baton_protos.v1.inference_pb2 import GenerateRequest, GenerateResponse, Usage
from baton_protos.v1.worker_pb2 import Progress

_FINISH_REASONS = {Progress.STOP: "stop", Progress.LENGTH: "length"}


class Answer:
    def __init__(self, request: GenerateRequest, prompt: Sequence[int], decode: Decode | None) -> None:
        self._request_id, self._min_tokens = request.request_id, request.sampling.min_tokens
        self._detokenizer = Detokenizer(decode, prompt) if decode else None
        self._scanner = StopScanner(list(request.sampling.stop)) if request.sampling.stop else None
        self._usage = Usage(prompt_tokens=len(prompt))

    def add(self, progress: Progress) -> GenerateResponse:
        """The response has a finish_reason if it is the last."""
        tokens, usage, scanner = list(progress.token_ids), self._usage, self._scanner
        reason = _FINISH_REASONS.get(progress.end, "")
        visible = tokens[:-1] if progress.end == Progress.STOP else tokens

        text = ""
        if self._detokenizer and scanner:
            # A token at a time, so that the answer ends on the same token however many a step gives.
            for count, token in enumerate(visible, 1):
                text += scanner.add(self._detokenizer.add([token]), usage.completion_tokens + count > self._min_tokens)
                if scanner.stopped:
                    tokens, reason = tokens[:count], "stop"
                    break
            if reason and not scanner.stopped:
                text += scanner.finish() + self._detokenizer.finish()
        elif self._detokenizer:
            text = self._detokenizer.add(visible) + (self._detokenizer.finish() if reason else "")

        usage.completion_tokens += len(tokens)
        if progress.drafted:
            usage.drafted_tokens += progress.drafted
            usage.accepted_tokens += min(progress.accepted, len(tokens))
        return GenerateResponse(
            request_id=self._request_id,
            token_ids=tokens,
            text=text,
            logprobs=progress.logprobs[: len(tokens)],
            finish_reason=reason,
            usage=usage if reason else None,
        )
