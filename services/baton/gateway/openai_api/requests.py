"""OpenAI's requests as the gateway's own. Only types are checked here; the core checks values."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import grpc

from baton.errors import BatonError, invalid
from baton.gateway.limits import MAX_ANSWERS, MAX_MESSAGES, MAX_N, MAX_TOOLS, check_count, quoted, strict_json
from baton.gateway.openai_api.fields import Fields, array_of, checked
from baton_protos.v1.inference_pb2 import (
    Batch,
    Chat,
    GenerateRequest,
    Message,
    Sampling,
    TokenizeRequest,
    Tokens,
    Tool,
    ToolCall,
)

_SAMPLING = {
    **dict.fromkeys(("temperature", "top_p", "min_p"), float),
    **dict.fromkeys(("repetition_penalty", "presence_penalty", "frequency_penalty"), float),
    **{"max_tokens": int, "min_tokens": int, "top_k": int, "ignore_eos": bool},
}
# They are about OpenAI's own accounts and routing, and could change no answer.
_LABELS = {"user": str, "safety_identifier": str, "prompt_cache_key": str, "service_tier": str, "metadata": dict}
_LACKING: dict[str, tuple[object, ...]] = {
    "store": (False,),
    "modalities": (["text"],),
    "suffix": ("",),
    "skip_special_tokens": (True,),
    "use_beam_search": (False,),
    "functions": ([],),
    **dict.fromkeys(("audio", "function_call", "prediction", "web_search_options"), ()),
}
_ROLES = ("system", "developer", "user", "assistant", "tool")
_COMPLETION_TOKENS = 16  # OpenAI's default for a completion. A chat has none.


@dataclass(frozen=True)
class Asked:
    """A request, and how its reply is to look."""

    request: GenerateRequest
    model: str
    stream: bool
    final_usage: bool
    running_usage: bool
    token_ids: bool
    echo: bool


def read_body(body: bytes) -> Fields:
    try:
        return Fields(strict_json(body.decode("utf-8-sig")))
    except ValueError as error:
        raise invalid(f"the body cannot be read as JSON in UTF-8: {error}") from None


def served_name(name: str | None, names: Sequence[str]) -> str:
    if name and name not in names:
        message = f"model {quoted(name)} does not exist; this server has {', '.join(names)}"
        raise BatonError(grpc.StatusCode.NOT_FOUND, message)
    return name or names[0]


def chat_completion(body: Fields, names: Sequence[str]) -> Asked:
    sampling = _sampling(body)
    if (most := body.take("max_completion_tokens", int)) is not None:
        sampling.max_tokens = most
    alternatives = body.take("top_logprobs", int)
    if body.take("logprobs", bool):
        sampling.logprobs = alternatives or 0
    elif alternatives:
        raise invalid("top_logprobs needs logprobs to be true")
    body.allow_only({"echo": (False,)})
    return _asked(body, GenerateRequest(chat=_chat(body), sampling=sampling), names, echo=False)


def completion(body: Fields, names: Sequence[str]) -> Asked:
    sampling, echo = _sampling(body), bool(body.take("echo", bool))
    if not sampling.HasField("max_tokens"):
        sampling.max_tokens = _COMPLETION_TOKENS
    if (alternatives := body.take("logprobs", int, bool)) is not None and alternatives is not False:
        sampling.logprobs = int(alternatives)
    if echo and (sampling.HasField("logprobs") or not sampling.max_tokens):
        sampling.prompt_logprobs = sampling.logprobs
    return _asked(body, GenerateRequest(**_prompt(body.need("prompt", str, list)), sampling=sampling), names, echo)


def tokenization(body: Fields, names: Sequence[str]) -> TokenizeRequest:
    served_name(body.take("model", str), names)
    request = (
        TokenizeRequest(chat=_chat(body)) if "messages" in body else TokenizeRequest(prompt=body.need("prompt", str))
    )
    body.refuse_the_rest()
    return request


def detokenization(body: Fields, names: Sequence[str]) -> Tokens:
    served_name(body.take("model", str), names)
    tokens = Tokens(ids=array_of("tokens", body.need("tokens", list), int))
    body.refuse_the_rest()
    return tokens


def _asked(body: Fields, request: GenerateRequest, names: Sequence[str], echo: bool) -> Asked:
    model = served_name(body.take("model", str), names)
    if (n := body.take("n", int)) == 0:
        raise invalid(f"n must be from 1 to {MAX_N}, not 0")
    request.n, request.cache_salt = n or 1, body.take("cache_salt", str) or ""
    for name, kind in _LABELS.items():
        body.take(name, kind)
    body.allow_only(_LACKING | {"best_of": (request.n,)})

    options = body.inner("stream_options")
    final, running = bool(options.take("include_usage", bool)), bool(options.take("continuous_usage_stats", bool))
    options.allow_only({"include_obfuscation": (False,)})
    options.refuse_the_rest()
    stream, token_ids = bool(body.take("stream", bool)), bool(body.take("return_token_ids", bool))
    body.refuse_the_rest()
    return Asked(request, model, stream, final, running, token_ids, echo)


def _prompt(prompt: str | list[Any]) -> dict[str, Any]:
    if isinstance(prompt, str):
        return {"prompt": prompt}
    if not prompt or not isinstance(prompt[0], str | list):
        return {"tokens": Tokens(ids=array_of("prompt", prompt, int))}
    check_count("prompt", prompt, MAX_ANSWERS)
    if isinstance(prompt[0], str):
        return {"batch": Batch(prompts=array_of("prompt", prompt, str))}
    lists = enumerate(array_of("prompt", prompt, list))
    return {"batch": Batch(tokens=[Tokens(ids=array_of(f"prompt[{index}]", ids, int)) for index, ids in lists])}


def _sampling(body: Fields) -> Sampling:
    values = {name: body.take(name, kind) for name, kind in _SAMPLING.items()}
    if values["top_k"] == -1:  # vLLM's way to keep every token.
        values["top_k"] = 0
    stop = body.take("stop", str, list) or []
    bias = {}
    for token, value in (body.take("logit_bias", dict) or {}).items():
        if not re.fullmatch("[0-9]{1,9}", token):
            raise invalid(f"logit_bias has the key {quoted(token)}, which is not a token id")
        bias[int(token)] = checked(f"logit_bias.{token}", value, float)
    return Sampling(
        **values,
        **_structure(body),
        seed=body.take("seed", int, bits=64),
        stop=[stop] if isinstance(stop, str) else array_of("stop", stop, str),
        stop_token_ids=body.array("stop_token_ids", int),
        logit_bias=bias,
    )


def _structure(body: Fields) -> dict[str, Any]:
    """From OpenAI's field, or from either of vLLM's spellings."""
    found: list[tuple[str, Any]] = []
    form = body.inner("response_format")
    kind = form.take("type", str)
    if kind == "json_schema":
        found.append(
            ("json_schema", Fields(form.need("json_schema", dict), form.path("json_schema")).json("schema") or "{}")
        )
    elif kind == "json_object":
        found.append(("json_schema", '{"type": "object"}'))
    elif kind not in (None, "text"):
        raise invalid(f"response_format.type must be text, json_object or json_schema, not {quoted(kind)}")
    form.refuse_the_rest()

    outputs = body.inner("structured_outputs")
    for fields, prefix in ((outputs, ""), (body, "guided_")):
        found += [("json_schema", fields.json(f"{prefix}json")), ("regex", fields.take(f"{prefix}regex", str))]
        if f"{prefix}choice" in fields:
            if not (choices := fields.array(f"{prefix}choice", str)):
                raise invalid(f"{fields.path(prefix + 'choice')} is empty")
            found.append(("choice", choices))
    outputs.refuse_the_rest()
    if len(found := [(name, value) for name, value in found if value is not None]) > 1:
        raise invalid("response_format and structured_outputs may give only one schema, regex or choice between them")
    return dict(found)


def _chat(body: Fields) -> Chat:
    if not (messages := body.objects("messages", MAX_MESSAGES)):
        raise invalid("messages must hold at least one message")
    variables = body.take("chat_template_kwargs", dict) or {}
    if effort := body.take("reasoning_effort", str):
        variables = {"reasoning_effort": effort, "enable_thinking": effort != "none"} | variables
    body.allow_only({"add_generation_prompt": (True,), "continue_final_message": (False,)})
    chat = Chat(
        messages=map(_message, messages),
        tools=map(_tool, body.objects("tools", MAX_TOOLS)),
        parallel_tool_calls=body.take("parallel_tool_calls", bool),
        template_kwargs=json.dumps(variables, ensure_ascii=False),
    )
    choice = body.take("tool_choice", str, dict)
    if isinstance(choice, dict):
        chat.required_tool = _function(Fields(choice, "tool_choice")).need("name", str)
    elif choice is not None:
        chat.tool_choice = choice
    return chat


def _message(message: Fields) -> Message:
    """Other fields pass unread: applications send back whole messages, with whatever their library has added."""
    if (role := message.need("role", str)) not in _ROLES:
        raise invalid(f"{message.path('role')} must be one of {', '.join(_ROLES)}, not {quoted(role)}")
    message.allow_only({"audio": (), "function_call": ()})
    content = (
        message.take("content", str, list) if role in ("assistant", "tool") else message.need("content", str, list)
    )
    if isinstance(content, list):
        content = "".join(_text(Fields(part, f"{message.path('content')}[{i}]")) for i, part in enumerate(content))
    return Message(
        role=role,
        content=content or message.take("refusal", str),
        reasoning=message.take("reasoning_content", str) or message.take("reasoning", str),
        tool_calls=map(_call, message.objects("tool_calls", MAX_MESSAGES)),
        tool_call_id=message.take("tool_call_id", str),
        name=message.take("name", str),
    )


def _text(part: Fields) -> str:
    if (kind := part.need("type", str)) not in ("text", "refusal"):
        raise invalid(f"{part.path('type')} is {quoted(kind)}, but Baton reads only text: no images, audio or files")
    return part.need(kind, str)


def _function(holder: Fields) -> Fields:
    holder.allow_only({"type": ("function",)})
    return Fields(holder.need("function", dict), holder.path("function"))


def _tool(tool: Fields) -> Tool:
    function = _function(tool)
    return Tool(
        name=function.need("name", str),
        description=function.take("description", str),
        parameters=function.json("parameters") or "",
        strict=function.take("strict", bool),
    )


def _call(call: Fields) -> ToolCall:
    function = _function(call)
    return ToolCall(
        id=call.take("id", str), name=function.need("name", str), arguments=function.json("arguments") or ""
    )
