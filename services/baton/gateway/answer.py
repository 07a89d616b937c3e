"""Turns workers' reports on one answer into the messages that its client gets."""

from collections.abc import Sequence
from typing import Any

from baton.gateway.detokenizer import Detokenizer, StopScanner
from baton.gateway.parser import THINK_END, Parser
from baton.gateway.vocabulary import Vocabulary
from baton_protos.v1.inference_pb2 import GenerateRequest, GenerateResponse, Usage
from baton_protos.v1.worker_pb2 import Progress

_FINISH_REASONS = {Progress.STOP: "stop", Progress.LENGTH: "length"}


class Answer:
    def __init__(
        self,
        request: GenerateRequest,
        prompt: Sequence[int],
        vocabulary: Vocabulary | None,
        parser: Parser | None = None,
        index: int = 0,
    ) -> None:
        sampling = request.sampling
        self._usage = Usage(prompt_tokens=len(prompt))
        label: dict[str, Any] = {"request_id": request.request_id, "index": index}
        self._label = {field: value for field, value in label.items() if value}
        self._min_tokens, self._scored = sampling.min_tokens, sampling.HasField("logprobs")
        self._scored_prompt = prompt if sampling.HasField("prompt_logprobs") else None
        self._only_scores = sampling.HasField("max_tokens") and not sampling.max_tokens
        self._detokenizer = Detokenizer(vocabulary.decode, prompt) if vocabulary else None
        self._scanner = StopScanner(list(sampling.stop)) if sampling.stop else None
        self._parser = parser
        self._awaited = vocabulary.tags.get(THINK_END) if vocabulary and parser else None
        self._count = self._reasoning_count = 0

    @property
    def usage(self) -> Usage:
        self._usage.completion_tokens = self._count
        return self._usage

    def add(self, progress: Progress) -> GenerateResponse:
        """The response has a finish_reason if it is the last. This runs for every token, so it sets few fields."""
        tokens, text, reason = ([], "", "length") if self._only_scores else self._read(progress)
        response, usage = GenerateResponse(token_ids=tokens, **self._label), self._usage
        if not self._count:
            usage.cached_tokens = progress.cached_tokens
            if self._scored_prompt:
                response.prompt_token_ids.extend(self._scored_prompt)
                response.prompt_logprobs.extend(progress.prompt_logprobs)
        if self._scored:
            response.logprobs.extend(progress.logprobs[: len(tokens)])
        if self._awaited is not None and self._awaited in tokens:
            self._reasoning_count, self._awaited = self._count + tokens.index(self._awaited) + 1, None
        self._count += len(tokens)
        if progress.drafted:
            usage.drafted_tokens += progress.drafted
            usage.accepted_tokens += min(progress.accepted, len(tokens))

        if parser := self._parser:
            parser.add(text, response, last=bool(reason))
            if reason and parser.has_reasoned:
                usage.reasoning_tokens = self._count if parser.is_reasoning else self._reasoning_count
            if reason == "stop" and parser.has_called:
                reason = "tool_calls"
        else:
            response.text = text
        if reason:
            response.finish_reason = reason
            response.usage.CopyFrom(self.usage)
        return response

    def _read(self, progress: Progress) -> tuple[list[int], str, str]:
        """The tokens that count, their text, and the reason why they are the last."""
        tokens, detokenizer, scanner = progress.token_ids[:], self._detokenizer, self._scanner
        reason = _FINISH_REASONS.get(progress.end, "")
        visible = tokens[:-1] if progress.end == Progress.STOP else tokens
        if not detokenizer:
            return tokens, "", reason
        if not scanner:
            return tokens, detokenizer.add(visible) + (detokenizer.finish() if reason else ""), reason
        text = ""
        # A token at a time, so that the answer ends on the same token however many a step gives.
        for count, token in enumerate(visible, 1):
            text += scanner.add(detokenizer.add([token]), self._count + count > self._min_tokens)
            if scanner.stopped:
                return tokens[:count], text, "stop"
        return tokens, text + (scanner.finish() + detokenizer.finish() if reason else ""), reason
