"""Takes the reasoning and the tool calls out of a chat's answer, as it arrives."""

import json
import re
import secrets
from enum import Enum, auto

from baton.gateway.limits import strict_json
from baton.gateway.reader import Reader, Reading, Sink, markers
from baton.gateway.tools import NAME, Parameter, Tools
from baton_protos.v1.inference_pb2 import GenerateResponse

THINK, THINK_END = "<think>", "</think>"
CALL, CALL_END = "<tool_call>", "</tool_call>"

# The line breaks that a template puts around a tag belong to the tag.
_REASONING_END = markers(f"\n{THINK_END}", THINK_END)
_CALL_START = markers(f"\n\n{CALL}", f"\n{CALL}", CALL)
_CALL_END = markers(CALL_END)

_TAG_END = markers(">", "\n")
_AFTER_VALUE = ("<parameter=", "</function>", CALL_END)
_NEXT_PARAMETER = markers(*_AFTER_VALUE)
_VALUE_END = markers("\n</parameter>", "</parameter>")

_HERMES_HEAD_END = markers('"arguments"', CALL_END)
_HERMES_HEAD = re.compile(rf'\s*\{{\s*"name"\s*:\s*"({NAME})"\s*,\s*"arguments"\s*:\s*')
_IN_OBJECT = markers("{", "}", '"', CALL_END)
_IN_STRING = markers("\\\\", '\\"', '"')


class Reasoning(Enum):
    NONE = auto()
    POSSIBLE = auto()  # The answer may begin with an opening tag.
    OPEN = auto()  # The prompt ended with one.


class Parser:
    """What looks like a call but names no tool stays text. A call that is cut short keeps the arguments it had."""

    def __init__(self, reasoning: Reasoning, tools: Tools | None, call_format: str) -> None:
        self.has_reasoned = self.is_reasoning = False
        self._tools = tools
        self._calls = self._finished_calls = 0
        self._reader, self._out = Reader(), GenerateResponse()
        self._parsing = self._answer(reasoning, call_format)

    @property
    def has_called(self) -> bool:
        """Whether there are calls, and all are whole."""
        return 0 < self._calls == self._finished_calls

    def add(self, text: str, out: GenerateResponse, last: bool) -> None:
        """Adds what is now settled to `out`."""
        self._reader.unread += text
        self._reader.ended, self._out = last, out
        next(self._parsing, None)

    def _answer(self, reasoning: Reasoning, call_format: str) -> Reading[None]:
        reader = self._reader
        if reasoning is Reasoning.POSSIBLE:
            space = yield from reader.space()
            if (yield from reader.take(THINK)):
                yield from reader.take("\n")
                reasoning = Reasoning.OPEN
            else:
                reader.unread = space + reader.unread
        if reasoning is Reasoning.OPEN:
            self.has_reasoned = self.is_reasoning = True
            self.is_reasoning = not (yield from reader.until(_REASONING_END, self._think))
            yield from reader.take("\n")
            yield from reader.take("\n")
        if not self._tools:
            yield from reader.rest(self._say)
            return
        while start := (yield from reader.until(_CALL_START, self._say)):
            yield from self._qwen_call(start, self._tools) if call_format == "qwen" else self._hermes_call(start)

    def _qwen_call(self, start: str, tools: Tools) -> Reading[None]:
        """<function=NAME> <parameter=KEY> VALUE </parameter> ... </function>, each on a line of its own."""
        reader = self._reader
        start += yield from reader.space()
        if not (opening := (yield from reader.take("<function="))):
            self._say(start)
            return
        name, end = yield from reader.collect(_TAG_END)
        if end != ">" or not re.fullmatch(NAME, name):
            self._say(start + opening + name + end)
            return

        write, separator = self._begin_call(name), ""
        write("{")
        while (end := (yield from reader.until(_NEXT_PARAMETER, _drop))) == "<parameter=":
            key, _ = yield from reader.collect(_TAG_END)
            write(f"{separator}{json.dumps(key, ensure_ascii=False)}: ")
            separator = ", "
            if not (yield from self._qwen_value(Parameter(tools.schemas.get(name, {}), key), write)):
                return
        if end:
            write("}")
            yield from self._end_call(closed=end == CALL_END)

    def _qwen_value(self, parameter: Parameter, write: Sink) -> Reading[bool]:
        """Whether the value came to its end. Text streams, as it may be a whole file."""
        reader, pieces, streams = self._reader, list[str](), parameter.always_text
        sink: Sink = (lambda text: write(json.dumps(text, ensure_ascii=False)[1:-1])) if streams else pieces.append
        if streams:
            write('"')
        yield from reader.take("\n")
        while end := (yield from reader.until(_VALUE_END, sink)):
            space = yield from reader.space()
            if (yield from reader.sees(*_AFTER_VALUE)) or (
                reader.ended and any(tag.startswith(reader.unread) for tag in _AFTER_VALUE)
            ):
                write('"' if streams else parameter.to_json("".join(pieces)))
                return True
            sink(end)  # Nothing is escaped in this format, so a value can hold its own closing tag.
            reader.unread = space + reader.unread
        return False

    def _hermes_call(self, start: str) -> Reading[None]:
        """{"name": NAME, "arguments": {...}}. In any other order or form it is read whole, and does not stream."""
        reader = self._reader
        text, end = yield from reader.collect(_HERMES_HEAD_END)
        if end and end != CALL_END:
            text += end + (yield from reader.space()) + (yield from reader.take(":")) + (yield from reader.space())
            if (head := _HERMES_HEAD.fullmatch(text)) and (yield from reader.sees("{")):
                if end := (yield from self._json_object(self._begin_call(head[1]))):
                    yield from self._end_call(closed=end == CALL_END)
                return
            rest, end = yield from reader.collect(_CALL_END)
            text += rest
        if call := _whole_call(text):
            self._begin_call(call[0])(call[1])
            yield from self._end_call(closed=True)
        else:
            self._say(start + text + end)

    def _json_object(self, write: Sink) -> Reading[str]:
        """Passes an object on as it is. Returns the marker that ended it."""
        depth, in_string = 0, False
        while True:
            end = yield from self._reader.until(_IN_STRING if in_string else _IN_OBJECT, write)
            if end in ("", CALL_END):
                return end
            write(end)
            in_string ^= end == '"'
            depth += (end == "{") - (end == "}")
            if not depth:
                return end

    def _begin_call(self, name: str) -> Sink:
        """Gives where its arguments go."""
        index = self._calls
        self._calls += 1
        if index and self._tools and not self._tools.several:
            return _drop
        self._out.tool_calls.add(index=index, id=f"call_{secrets.token_hex(12)}", name=name)

        def write(text: str) -> None:
            pieces = self._out.tool_calls
            if pieces:
                pieces[-1].arguments += text
            elif text:
                pieces.add(index=index, arguments=text)

        return write

    def _end_call(self, closed: bool) -> Reading[None]:
        self._finished_calls += 1
        if not closed:
            yield from self._reader.until(_CALL_END, _drop)
        yield from self._reader.space()

    def _say(self, text: str) -> None:
        self._out.text += text

    def _think(self, text: str) -> None:
        self._out.reasoning += text


def _drop(text: str) -> None:
    pass


def _whole_call(text: str) -> tuple[str, str] | None:
    try:
        call = strict_json(text)
    except ValueError:
        return None
    if not isinstance(call, dict) or not isinstance(call.get("name"), str) or not re.fullmatch(NAME, call["name"]):
        return None
    arguments = call.get("arguments", call.get("parameters")) or {}
    return call["name"], arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
