"""A request's chat, in the form that chat templates read."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import takewhile
from typing import Any

from baton.errors import invalid
from baton.gateway.limits import MAX_MESSAGES, MAX_SCHEMA_CHARACTERS, check_count, json_object, quoted
from baton.gateway.parser import CALL, CALL_END
from baton.gateway.template import ChatTemplate
from baton_protos.v1.inference_pb2 import Chat, Message, Tool

Turn = dict[str, Any]

_INSTRUCTIONS = ("system", "developer")
_HOW_TO_CALL = (
    "You can call the functions that are described below.\n<tools>\n{tools}\n</tools>\n"
    "To call one, write its name and arguments like this:\n"
    f'{CALL}\n{{{{"name": "the_function", "arguments": {{{{"a_parameter": "its value"}}}}}}}}\n{CALL_END}'
)


@dataclass(frozen=True)
class Conversation:
    messages: list[Turn]
    tools: list[dict[str, Any]] | None
    variables: dict[str, Any]

    @classmethod
    def of(cls, chat: Chat, template: ChatTemplate, knows_tools: bool) -> "Conversation":
        """`chat.tools` must have passed `Tools.of`. A template that does not know tools gets them as text."""
        check_count("chat.messages", chat.messages, MAX_MESSAGES)
        variables = json_object("chat.template_kwargs", chat.template_kwargs or "{}", MAX_SCHEMA_CHARACTERS)
        if taken := sorted(variables.keys() & template.reserved):
            raise invalid(f"chat.template_kwargs cannot set {quoted(taken[0])}")
        messages = [_turn(message, f"chat.messages[{index}]") for index, message in enumerate(chat.messages)]
        if not template.mentions("developer"):
            messages = _without_developer(messages)
        tools = [] if chat.tool_choice == "none" else [_definition(tool) for tool in chat.tools]
        if knows_tools:
            return cls(messages, tools or None, variables)
        return cls(_with_tools_as_text(messages, tools), None, variables)

    @property
    def opening(self) -> list[Turn]:
        """The instructions that it starts with."""
        return _opening(self.messages)


def _opening(messages: Sequence[Turn]) -> list[Turn]:
    return list(takewhile(lambda turn: turn["role"] in _INSTRUCTIONS, messages))


def _turn(message: Message, field: str) -> Turn:
    if not message.role:
        raise invalid(f"{field}.role is empty")
    calls = []
    for index, call in enumerate(message.tool_calls):
        arguments = json_object(f"{field}.tool_calls[{index}].arguments", call.arguments or "{}")
        calls.append({"id": call.id, "type": "function", "function": {"name": call.name, "arguments": arguments}})
    optional = {
        "reasoning_content": message.reasoning,
        "tool_calls": calls,
        "tool_call_id": message.tool_call_id,
        "name": message.name,
    }
    return {"role": message.role, "content": message.content} | {key: value for key, value in optional.items() if value}


def _definition(tool: Tool) -> dict[str, Any]:
    function: dict[str, Any] = {"name": tool.name}
    if tool.description:
        function["description"] = tool.description
    if tool.parameters:
        function["parameters"] = json.loads(tool.parameters)
    return {"type": "function", "function": function}


def _without_developer(messages: list[Turn]) -> list[Turn]:
    opening = _opening(messages)
    if any(turn["role"] == "developer" for turn in opening):  # Most templates take only one system message.
        merged = {"role": "system", "content": "\n\n".join(turn["content"] for turn in opening)}
        messages = [merged, *messages[len(opening) :]]
    return [turn | {"role": "system"} if turn["role"] == "developer" else turn for turn in messages]


def _with_tools_as_text(messages: list[Turn], tools: list[dict[str, Any]]) -> list[Turn]:
    """In Hermes's format."""
    turns: list[Turn] = []
    for index, turn in enumerate(messages):
        if calls := turn.get("tool_calls"):
            written = [f"{CALL}\n{json.dumps(call['function'], ensure_ascii=False)}\n{CALL_END}" for call in calls]
            turn = {"role": turn["role"], "content": "\n".join(filter(None, [turn["content"], *written]))}
        elif turn["role"] == "tool":
            turn = {"role": "user", "content": f"<tool_response>\n{turn['content']}\n</tool_response>"}
            if index and messages[index - 1]["role"] == "tool":  # Some templates insist that roles alternate.
                turn["content"] = f"{turns.pop()['content']}\n{turn['content']}"
        turns.append(turn)
    if not tools:
        return turns
    how = _HOW_TO_CALL.format(tools="\n".join(json.dumps(tool, ensure_ascii=False) for tool in tools))
    if _opening(turns):
        return [turns[0] | {"content": f"{turns[0]['content']}\n\n{how}"}, *turns[1:]]
    return [{"role": "system", "content": how}, *turns]
