import json
from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from baton.gateway.parser import Parser, Reasoning
from baton.gateway.responses import Answers
from baton.gateway.tools import Parameter, Tools
from baton_protos.v1.inference_pb2 import GenerateResponse

KINDS = ("string", "integer", "number", "boolean", "array", "object", "null")
SCHEMAS = {"f": {"properties": {kind: {"type": kind} for kind in KINDS}}}
FORMATS = pytest.mark.parametrize("call_format", ["qwen", "hermes"])
FRAGMENTS = [
    *("<think>", "</think>", "<tool_call>", "</tool_call>", "<function=f>", "<function=", "</function>"),
    *("<parameter=string>", "<parameter=integer>", "</parameter>", "<tool_call>\n<function=f>\n<parameter=string>\n"),
    *('<tool_call>{"name": "f", "arguments": {', '"arguments"', '"name": "f"', "</", "<tool", "True"),
    *'\n\n <>{}":,\\1a🙂',
]


def stream(pieces, call_format="qwen", reasoning=Reasoning.OPEN, several=True):
    parser = Parser(reasoning, Tools(SCHEMAS, required=False, several=several, strict=False), call_format)
    responses = [GenerateResponse() for _ in pieces]
    for index, (piece, response) in enumerate(zip(pieces, responses, strict=True)):
        parser.add(piece, response, last=index == len(pieces) - 1)
    return responses, parser.has_called


def parse(pieces, *options, **named):
    (responses, called), answers = stream(pieces, *options, **named), Answers()
    for response in responses:
        answers.add(response)
    (whole,) = answers.finish()
    return whole.reasoning, whole.text, [(call.name, call.arguments) for call in whole.tool_calls], called


def split(data, text):
    cuts = sorted(data.draw(st.lists(st.integers(0, len(text)))))
    return [text[start:end] for start, end in pairwise([0, *cuts, len(text)])]


def written(arguments, call_format):
    """As the models' templates write a call."""
    if call_format == "hermes":
        return f"<tool_call>\n{json.dumps({'name': 'f', 'arguments': arguments}, ensure_ascii=False)}\n</tool_call>"
    values = {key: json.dumps(value) if isinstance(value, list | dict) else value for key, value in arguments.items()}
    parameters = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in values.items())
    return f"<tool_call>\n<function=f>\n{parameters}</function>\n</tool_call>"


@FORMATS
@settings(max_examples=400)
@given(st.lists(st.sampled_from(FRAGMENTS), max_size=30).map("".join), st.sampled_from(Reasoning), st.data())
def test_any_split_of_any_text_parses_alike(call_format, text, reasoning, data):
    whole = parse([text], call_format, reasoning)
    assert parse(split(data, text), call_format, reasoning) == whole
    assert parse([*text, ""], call_format, reasoning) == whole


PROSE = st.text('ab <>/{}"\\\né🙂')
VALUES = st.one_of(PROSE, st.sampled_from(["5", "True", "null", '"a"', "</parameter>", "</tool_call>"]))
ARGUMENTS = st.fixed_dictionaries(
    {},
    optional={
        "string": VALUES,
        "integer": st.integers(),
        "number": st.floats(allow_nan=False, allow_infinity=False),
        "boolean": st.booleans(),
        "array": st.lists(VALUES, max_size=3),
        "object": st.dictionaries(PROSE, VALUES, max_size=3),
        "null": st.none(),
    },
)


@FORMATS
@given(PROSE, PROSE, st.lists(ARGUMENTS, max_size=3), st.data())
def test_what_a_template_writes_is_read_back(call_format, thought, content, calls, data):
    if calls:
        content = content.rstrip("\n")
    gap = "\n\n" if content and calls else ""
    text = f"{thought}\n</think>\n\n{content}{gap}" + "\n".join(written(call, call_format) for call in calls)
    reasoning, said, found, called = parse(split(data, text), call_format)
    assert (reasoning, said, called) == (thought, content, bool(calls))
    assert [(name, json.loads(arguments)) for name, arguments in found] == [("f", call) for call in calls]


@FORMATS
def test_a_long_string_streams_before_its_call_ends(call_format):
    text = written({"string": "x" * 100}, call_format)
    responses, _ = stream([*text], call_format, Reasoning.NONE)
    assert sum(piece.arguments == "x" for response in responses for piece in response.tool_calls) == 100


@FORMATS
def test_a_call_that_is_cut_short_is_not_finished(call_format):
    text = written({"string": "abcdef"}, call_format).partition("def")[0]
    assert parse([text], call_format, Reasoning.NONE) == ("", "", [("f", '{"string": "abc')], False)


@FORMATS
@pytest.mark.parametrize("text", ["Use <tool_call> tags.", "<tool_call>\n{oops}\n</tool_call>", "a <tool_c", "a\n\n"])
def test_what_is_no_call_stays_text(call_format, text):
    assert parse([*text], call_format, Reasoning.NONE) == ("", text, [], False)


@FORMATS
def test_only_the_first_call_counts_if_one_was_asked_for(call_format):
    text = written({"integer": 1}, call_format) + written({"integer": 2}, call_format)
    assert parse([text], call_format, Reasoning.NONE, several=False)[2:] == ([("f", '{"integer": 1}')], True)


def test_hermes_arguments_may_come_first():
    text = '<tool_call>{"arguments": {"a": 1}, "name": "f"}</tool_call>'
    assert parse([*text], "hermes", Reasoning.NONE) == ("", "", [("f", '{"a": 1}')], True)


def test_reasoning_may_open_in_the_answer_or_never_close():
    assert parse([*"<think>\nhm\n</think>\n\nyes"], reasoning=Reasoning.POSSIBLE)[:2] == ("hm", "yes")
    assert parse([*" yes </think>"], reasoning=Reasoning.POSSIBLE)[:2] == ("", " yes </think>")
    assert parse([*(text := "hm " + written({}, "qwen"))]) == (text, "", [], False)


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        ({"type": "string"}, "007", "007"),
        ({"type": ["string", "null"]}, "None", None),
        ({"type": ["string", "null"]}, "5", "5"),
        ({"anyOf": [{"type": "integer"}, {"type": "string"}]}, "5", 5),
        ({"anyOf": [{"type": "integer"}, {"type": "string"}]}, "[5]", "[5]"),
        ({"$ref": "#/$defs/code"}, "5", "5"),
        ({"$ref": "#/properties/p"}, "5", 5),
        ({"type": "boolean"}, "false", False),
        ({"type": "integer"}, "five", "five"),
        ({"type": "number"}, "NaN", "NaN"),
        ({"type": [{}], "anyOf": 3}, "a", "a"),
        (True, '{"a": 1}', {"a": 1}),
    ],
)
def test_values_are_typed_from_the_schema(schema, text, value):
    arguments = {"properties": {"p": schema}, "$defs": {"code": {"enum": ["5", "6"]}}}
    assert Parameter(arguments, "p").to_json(text) == json.dumps(value)
