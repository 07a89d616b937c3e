"""The gateway's responses and errors as OpenAI's."""

import json
import re
import time
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import grpc

from baton.errors import BatonError
from baton.gateway.call import Call
from baton.gateway.limits import ContextExceededError
from baton.gateway.openai_api.logprobs import CompletionLogprobs, TokenNames, chat_logprobs
from baton.gateway.openai_api.requests import Asked
from baton_protos.v1.inference_pb2 import GenerateResponse, ToolCall

Json = dict[str, Any]

# In ASCII, since some clients split a stream at every character that Unicode counts as a line break.
_encode = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode

_ERRORS = {
    grpc.StatusCode.INVALID_ARGUMENT: (400, "invalid_request_error", None),
    grpc.StatusCode.UNAUTHENTICATED: (401, "authentication_error", "invalid_api_key"),
    grpc.StatusCode.NOT_FOUND: (404, "invalid_request_error", "model_not_found"),
    grpc.StatusCode.DEADLINE_EXCEEDED: (408, "invalid_request_error", None),
    grpc.StatusCode.OUT_OF_RANGE: (413, "invalid_request_error", None),
    grpc.StatusCode.RESOURCE_EXHAUSTED: (429, "rate_limit_error", "rate_limit_exceeded"),
    grpc.StatusCode.UNAVAILABLE: (503, "server_error", None),
}
# The core's messages begin with the field at fault, under its gRPC name. Applied in order, these give OpenAI's.
_FIELD_NAMES = {
    r"^chat\.template_kwargs": "chat_template_kwargs",
    r"^chat\.required_tool": "tool_choice",
    r"^chat(?=[ :])": "messages",
    r"^batch\.\w+|^tokens(?= has \d+ tokens| is)": "prompt",
    r"^(each of )?(?:sampling|chat)\.": r"\1",
}
_FIELD = re.compile(r"(?!the |unknown |this |structured )(?:each of )?([\w.\[\]]+)")


def error_json(message: str, kind: str, code: str | None = None, param: str | None = None) -> Json:
    return {"error": {"message": message, "type": kind, "param": param, "code": code}}


def error_reply(error: BatonError) -> tuple[int, Json]:
    status, kind, code = _ERRORS.get(error.code, (500, "server_error", None))
    message, field = error.message, None
    if status in (400, 404):
        for pattern, name in _FIELD_NAMES.items():
            message = re.sub(pattern, name, message)
        field = _FIELD.match(message)
    if isinstance(error, ContextExceededError):
        code = "context_length_exceeded"
    return status, error_json(message, kind, code, field[1] if field else None)


def event(value: Json) -> bytes:
    return f"data: {_encode(value)}\n\n".encode()


class Reply(ABC):
    """To one request: either `whole`, or `chunks` for each response and then `ending`."""

    id_prefix: str
    whole_object: str
    chunk_object: str

    def __init__(self, asked: Asked, call: Call, names: TokenNames) -> None:
        self._asked, self._call, self._names = asked, call, names
        self._scored = asked.request.sampling.HasField("logprobs")
        head = {"id": f"{self.id_prefix}-{call.id}", "created": int(time.time()), "model": asked.model}
        self._whole_head, self._chunk_head = head | {"object": self.whole_object}, head | {"object": self.chunk_object}
        self._chunk_start = f'data: {_encode(self._chunk_head)[:-1]},"choices":['
        self._chunk_end = '],"usage":null}\n\n' if asked.final_usage else "]}\n\n"
        self._counts: dict[int, int] = {}  # Of the tokens of each answer that has begun.

    def whole(self, answers: Sequence[GenerateResponse]) -> bytes:
        choices = [self._choice(answer, self._whole(answer)) for answer in answers]
        return _encode(self._whole_head | {"choices": choices, "usage": self._usage()}).encode()

    def chunks(self, response: GenerateResponse) -> bytes:
        """Empty if the response has nothing to show yet."""
        index = response.index
        part = self._part(response, first=index not in self._counts)
        count = self._counts[index] = self._counts.get(index, 0) + len(response.token_ids)
        if part is None:
            return b""
        end = self._chunk_end
        if self._asked.running_usage:
            prompt = self._call.prompt_lengths[index // self._asked.request.n]
            usage = {"prompt_tokens": prompt, "completion_tokens": count, "total_tokens": prompt + count}
            end = f'],"usage":{_encode(usage)}}}\n\n'
        return (self._chunk_start + _encode(self._choice(response, part)) + end).encode()

    def ending(self) -> bytes:
        usage = event(self._chunk_head | {"choices": [], "usage": self._usage()}) if self._asked.final_usage else b""
        return usage + b"data: [DONE]\n\n"

    @abstractmethod
    def _whole(self, answer: GenerateResponse) -> Json: ...

    @abstractmethod
    def _part(self, response: GenerateResponse, first: bool) -> Json | None: ...

    def _shows_without_text(self, response: GenerateResponse) -> bool:
        return bool(response.finish_reason) or self._scored or self._asked.token_ids

    def _choice(self, response: GenerateResponse, choice: Json) -> Json:
        choice["index"], choice["finish_reason"] = response.index, response.finish_reason or None
        if self._asked.token_ids:
            choice["token_ids"] = list(response.token_ids)
        return choice

    def _usage(self) -> Json:
        usage = self._call.usage
        return {
            "prompt_tokens": usage.prompt_tokens,
            "completion_tokens": usage.completion_tokens,
            "total_tokens": usage.prompt_tokens + usage.completion_tokens,
            "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
            "completion_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
        }


class ChatReply(Reply):
    id_prefix, whole_object, chunk_object = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def _whole(self, answer: GenerateResponse) -> Json:
        content = answer.text or (None if answer.tool_calls else "")
        message = {"role": "assistant", "content": content, "refusal": None} | _reasoning(answer)
        if answer.tool_calls:
            message["tool_calls"] = [_tool_call(call) for call in answer.tool_calls]
        return {"message": message, "logprobs": self._logprobs(answer)}

    def _part(self, response: GenerateResponse, first: bool) -> Json | None:
        delta: Json = {"role": "assistant", "content": ""} if first else {}
        if text := response.text:
            delta["content"] = text
        delta |= _reasoning(response)
        if response.tool_calls:
            delta["tool_calls"] = [{"index": piece.index} | _tool_call(piece) for piece in response.tool_calls]
        if delta or self._shows_without_text(response):
            return {"delta": delta, "logprobs": self._logprobs(response)}
        return None

    def _logprobs(self, response: GenerateResponse) -> Json | None:
        return chat_logprobs(response, self._names) if self._scored else None


class CompletionReply(Reply):
    id_prefix, whole_object, chunk_object = "cmpl", "text_completion", "text_completion"

    def __init__(self, asked: Asked, call: Call, names: TokenNames) -> None:
        super().__init__(asked, call, names)
        self._logprobs = defaultdict[int, CompletionLogprobs](lambda: CompletionLogprobs(names))

    def _whole(self, answer: GenerateResponse) -> Json:
        return self._text(answer, first=True)

    def _part(self, response: GenerateResponse, first: bool) -> Json | None:
        part = self._text(response, first)
        return part if part["text"] or self._shows_without_text(response) else None

    def _text(self, response: GenerateResponse, first: bool) -> Json:
        echo = self._prompt_text(response.index) if first and self._asked.echo else ""
        logprobs = self._logprobs[response.index].add(response, echo) if self._scored else None
        return {"text": echo + response.text, "logprobs": logprobs}

    def _prompt_text(self, index: int) -> str:
        request, vocabulary = self._asked.request, self._names.vocabulary
        if texts := [request.prompt] if request.prompt else request.batch.prompts:
            return texts[index // request.n]
        tokens = (request.batch.tokens or [request.tokens])[index // request.n]
        return vocabulary.spell(list(tokens.ids)) if vocabulary else ""


def _reasoning(response: GenerateResponse) -> Json:
    """Clients are divided between these two names."""
    return {"reasoning_content": text, "reasoning": text} if (text := response.reasoning) else {}


def _tool_call(call: ToolCall) -> Json:
    if not call.id:
        return {"function": {"arguments": call.arguments}}
    return {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
