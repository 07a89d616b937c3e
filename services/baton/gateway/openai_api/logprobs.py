"""Log-probabilities in OpenAI's two shapes, which name tokens by their text."""

import codecs
from collections.abc import Iterable, Iterator
from functools import cache
from typing import Any

from baton.gateway.vocabulary import Vocabulary
from baton_protos.v1.inference_pb2 import GenerateResponse, TokenLogprobs

_LEAST = -9999.0  # OpenAI's stand-in for minus infinity, which JSON lacks.


class TokenNames:
    def __init__(self, vocabulary: Vocabulary | None) -> None:
        self.vocabulary = vocabulary
        self.of = cache(self._of)

    def _of(self, token: int) -> tuple[str, bytes]:
        """Parts of characters get names of their own, since a completion's alternatives are keyed by name."""
        data = self.vocabulary.token_bytes(token) if self.vocabulary else b""
        try:
            return data.decode() or f"token_id:{token}", data
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data), data


def chat_logprobs(response: GenerateResponse, names: TokenNames) -> dict[str, Any]:
    def entry(token: int, logprob: float) -> dict[str, Any]:
        name, data = names.of(token)
        return {"token": name, "logprob": max(logprob, _LEAST), "bytes": list(data)}

    content = [
        entry(token, scores.logprob) | {"top_logprobs": [entry(*pair) for pair in _alternatives(scores)]}
        for token, scores in zip(response.token_ids, response.logprobs, strict=True)
    ]
    return {"content": content, "refusal": None}


class CompletionLogprobs:
    """Of one answer, whose offsets run on from chunk to chunk."""

    def __init__(self, names: TokenNames) -> None:
        self._names, self._offset = names, 0
        self._decode = codecs.getincrementaldecoder("utf-8")("replace").decode

    def add(self, response: GenerateResponse, echo: str) -> dict[str, Any]:
        tokens = [*response.prompt_token_ids, *response.token_ids]
        unscored: list[TokenLogprobs | None] = [None] if response.prompt_token_ids else []
        scored = list(zip(tokens, [*unscored, *response.prompt_logprobs, *response.logprobs], strict=True))
        return {
            "tokens": [self._names.of(token)[0] for token in tokens],
            "token_logprobs": [None if scores is None else max(scores.logprob, _LEAST) for _, scores in scored],
            "top_logprobs": [None if scores is None else self._top(token, scores) for token, scores in scored],
            "text_offset": [*self._prompt_offsets(response.prompt_token_ids, echo), *self._offsets(response.token_ids)],
        }

    def _top(self, token: int, scores: TokenLogprobs) -> dict[str, float]:
        top: dict[str, float] = {}
        for id, logprob in [*_alternatives(scores), (token, scores.logprob)]:
            top.setdefault(self._names.of(id)[0], max(logprob, _LEAST))
        return top

    def _prompt_offsets(self, tokens: Iterable[int], echo: str) -> Iterator[int]:
        offset = 0
        for token in tokens:
            yield offset
            # The tokenizer may have added a start token or a space, which the prompt's text lacks.
            piece = self._decode(self._names.of(token)[1])
            offset += next((len(text) for text in (piece, piece.lstrip(" ")) if echo.startswith(text, offset)), 0)
        self._offset += len(echo)

    def _offsets(self, tokens: Iterable[int]) -> Iterator[int]:
        vocabulary = self._names.vocabulary
        for token in tokens:
            yield self._offset
            if vocabulary and token not in vocabulary.hidden:
                self._offset += len(self._decode(self._names.of(token)[1]))


def _alternatives(scores: TokenLogprobs) -> Iterator[tuple[int, float]]:
    return zip(scores.top_token_ids, scores.top_logprobs, strict=True)
