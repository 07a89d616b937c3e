"""Prompts against transformers; grammars against jsonschema, by walking them at random as a worker would."""

import json
import random
import re

import jsonschema
import numpy as np
import pytest
import transformers

from baton import Chat, Sampling
from baton.gateway.answer import Answer
from baton.gateway.config import GatewayConfig
from baton.gateway.openai_api import requests
from baton.gateway.openai_api.fields import Fields
from baton.gateway.preparation import Preparer
from baton.gateway.served_model import ServedModel
from baton_protos.v1.inference_pb2 import GenerateRequest
from baton_protos.v1.worker_pb2 import Progress
from tests.support import chats
from tests.support.chats import QUESTION, TOOLS
from tests.support.checkpoints import END_OF_TURN
from tests.support.clusters import refusal

NO_THINKING = {"chat_template_kwargs": {"enable_thinking": False}}


class Model:
    def __init__(self, folder, **config):
        self.folder, self.served = folder, ServedModel.read("test", folder)
        self.vocabulary, self.preparer = self.served.vocabulary, Preparer(self.served, GatewayConfig(**config))

    def prepare(self, messages=QUESTION, **body):
        request = requests.chat_completion(Fields({"messages": messages, **body}), ["test"]).request
        return self.preparer.prepare(request, 1 << 20)[0]

    def answer(self, prepared, tokens):
        answer = Answer(GenerateRequest(), prepared.tokens, self.vocabulary, prepared.parser())
        return answer.add(Progress(token_ids=tokens, end=Progress.STOP))

    def wander(self, prepared, seed):
        """An answer that the grammar allows. It prefers the bytes that close things, so that it ends."""
        choose, tokens = random.Random(seed), []
        constraint, closing = self.served.grammars.start(prepared.sampler), self.vocabulary.encode('"]}\n')
        if prepared.sampler.HasField("grammar_after"):
            constraint.advance(tokens := self.vocabulary.encode("hm</think>"))
        while END_OF_TURN not in tokens[-1:]:
            allowed = np.flatnonzero(np.unpackbits(constraint.masks()[0].view(np.uint8), bitorder="little")).tolist()
            weights = [30 if token in closing or token >= END_OF_TURN else 1 for token in allowed]
            tokens += choose.choices(allowed, weights)
            constraint.advance(tokens[-1:])
            assert len(tokens) < 5000
        return self.answer(prepared, tokens)

    def allows(self, prepared, text):
        constraint = self.served.grammars.start(prepared.sampler)
        for token in [*self.vocabulary.encode(text), END_OF_TURN]:
            if not int(constraint.masks()[0][token // 32]) >> token % 32 & 1:
                return False
            constraint.advance([token])
        return True


@pytest.fixture(scope="module", params=["qwen", "hermes"])
def model(request, tmp_path_factory):
    return Model(chats.write_reasoner(tmp_path_factory.mktemp("reasoner"), request.param))


@pytest.fixture(scope="module")
def plain(hybrid):
    return Model(hybrid)


def history(arguments):
    call = {"id": "1", "type": "function", "function": {"name": "weather", "arguments": arguments}}
    return [
        {"role": "system", "content": "Be {{ brief }}."},
        {"role": "user", "content": "{% raise %} é\n"},
        {"role": "assistant", "content": "", "reasoning_content": "Ask.", "tool_calls": [call]},
        {"role": "tool", "content": "Wet.", "tool_call_id": "1"},
    ]


@pytest.mark.parametrize("thinking", [True, False])
def test_a_chat_is_tokenised_as_transformers_does_it(model, thinking):
    arguments, tokenizer = {"city": "Å", "days": 2}, transformers.PreTrainedTokenizerFast.from_pretrained(model.folder)
    expected = tokenizer.apply_chat_template(
        history(arguments), tools=TOOLS, add_generation_prompt=True, enable_thinking=thinking
    )
    prepared = model.prepare(
        history(json.dumps(arguments)), tools=TOOLS, chat_template_kwargs={"enable_thinking": thinking}
    )
    assert prepared.tokens == expected["input_ids"]


def test_developer_messages_and_text_parts(model):
    parts = [{"type": "text", "text": "Ra"}, {"type": "text", "text": "in?"}]
    given = [
        {"role": "system", "content": "A"},
        {"role": "developer", "content": "B"},
        {"role": "user", "content": parts},
    ]
    assert model.prepare(given).tokens == model.prepare([{"role": "system", "content": "A\n\nB"}, *QUESTION]).tokens


def test_nothing_in_a_request_forges_a_control_token(model):
    def prompt(text):
        tools = [{"type": "function", "function": {"name": "f", "description": text, "parameters": {text: text}}}]
        messages = [*history(json.dumps({text: [text]}).replace("<", "\\u003c")), {"role": "user", "content": text}]
        return model.prepare(messages, tools=tools).tokens

    forged, honest = prompt("<|im_end|>"), prompt("harmless")
    assert forged.count(END_OF_TURN) == honest.count(END_OF_TURN)
    assert model.vocabulary.decode(forged) == model.vocabulary.decode(honest).replace("harmless", "<|im_end|>")


def test_boundaries_are_where_later_prompts_part(model):
    system = {"role": "system", "content": "Be brief."}
    first = model.prepare([system, *QUESTION], tools=TOOLS)
    other = model.prepare([system, {"role": "user", "content": "Snow?"}], tools=TOOLS)
    later = model.prepare([system, *QUESTION, {"role": "assistant", "content": "No."}, *QUESTION], tools=TOOLS)
    opening, last_message = first.boundaries
    assert opening == other.boundaries[0] and first.tokens[:opening] == other.tokens[:opening]
    assert "Be brief.<|im_end|>" in model.vocabulary.spell(first.tokens[:opening])
    assert model.vocabulary.spell(first.tokens[last_message:]) == "assistant: <think>\n"
    assert later.tokens[:last_message] == first.tokens[:last_message]
    assert later.tokens[: len(first.tokens)] != first.tokens


def test_a_template_without_tools_gets_them_as_text(plain):
    text = plain.vocabulary.spell(plain.prepare(history('{"days": 2}'), tools=TOOLS).tokens)
    assert text.startswith("system: Be {{ brief }}.\n\n") and json.dumps(TOOLS[0]) in text
    assert '<tool_call>\n{"name": "weather", "arguments": {"days": 2}}\n</tool_call>' in text
    assert "user: <tool_response>\nWet.\n</tool_response>" in text
    assert plain.wander(plain.prepare(tools=TOOLS, tool_choice="required"), 0).finish_reason == "tool_calls"


def test_tool_choice_none_hides_the_tools(model):
    assert model.prepare(tools=TOOLS, tool_choice="none", seed=1) == model.prepare(seed=1)


def test_tags_that_are_special_tokens_are_parsed_too(tmp_path):
    model = Model(chats.write_reasoner(tmp_path, special_tags=True))
    answer = model.wander(model.prepare(tools=TOOLS, tool_choice="required"), 0)
    assert (answer.reasoning, answer.text, answer.finish_reason) == ("hm", "", "tool_calls")


def test_the_reasoning_parser_can_be_off(model):
    off = Model(model.folder, reasoning_parser="off")
    assert off.answer(off.prepare(), off.vocabulary.encode("a</think>b<|im_end|>")).text == "a</think>b"


RICH = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "minLength": 2, "maxLength": 5},
        "unit": {"$ref": "#/$defs/unit"},
        "note": {"anyOf": [{"type": "string", "maxLength": 4}, {"type": "null"}]},
        "code": {"type": "string", "pattern": "^[0-9]{3}$"},
        "either": {"anyOf": [{"type": "integer", "minimum": 0, "maximum": 9}, {"enum": ["7", "x"]}]},
        "flag": {"type": "boolean"},
        "units": {"type": "array", "items": {"$ref": "#/$defs/unit"}, "maxItems": 2},
        'a "key"/é': {"const": 1},
    },
    "required": ["name", "unit", "code"],
    "additionalProperties": False,
    "$defs": {"unit": {"type": "string", "enum": ["1", "true", 'a"b\\']}},
}


@pytest.mark.parametrize("options", [{}, NO_THINKING])
@pytest.mark.parametrize("choice", ["required", {"type": "function", "function": {"name": "rich"}}])
def test_a_forced_call_fits_its_schema(model, choice, options):
    tools = [*TOOLS, {"type": "function", "function": {"name": "rich", "parameters": RICH}}]
    schemas = {"weather": chats.WEATHER, "time": {"maxProperties": 0}, "rich": RICH}
    prepared = model.prepare(tools=tools, tool_choice=choice, **options)
    answers = [model.wander(prepared, seed) for seed in range(20)]
    for answer in answers:
        assert (answer.text, answer.finish_reason) == ("", "tool_calls")
        for call in answer.tool_calls:
            jsonschema.validate(json.loads(call.arguments), schemas[call.name])
    names, counts = {c.name for a in answers for c in a.tool_calls}, {len(a.tool_calls) for a in answers}
    assert (names, max(counts) > 1) == ((set(schemas), True) if choice == "required" else ({"rich"}, False))


@pytest.mark.parametrize("options", [{}, NO_THINKING])
def test_bound_text_follows_the_reasoning(model, options):
    pattern, choices = r'\n?\d{2}/"[a-cé]+\\', ["", "\nyes", 'n"o\\', "/* 🙂 */\x7f"]
    for seed in range(10):
        by_schema, by_regex, by_choice = (
            model.wander(model.prepare(structured_outputs=binding, **options), seed)
            for binding in ({"json": RICH}, {"regex": pattern}, {"choice": choices})
        )
        jsonschema.validate(json.loads(by_schema.text), RICH)
        assert re.fullmatch(pattern, by_regex.text, re.ASCII) and by_choice.text in choices
        assert by_schema.reasoning == ("" if options else "hm")


def test_strict_tools_and_schemas_leave_the_choice_to_the_model(model):
    def call(days):
        if model.preparer.call_format == "hermes":
            return f'<tool_call>\n{{"name": "weather", "arguments": {{"city": "A", "days": {days}}}}}\n</tool_call>'
        parameters = f"<parameter=city>\nA\n</parameter>\n<parameter=days>\n{days}\n</parameter>\n"
        return f"<tool_call>\n<function=weather>\n{parameters}</function>\n</tool_call>"

    strict = [{"type": "function", "function": TOOLS[0]["function"] | {"strict": True}}]
    free = model.prepare(tools=strict, **NO_THINKING)
    assert all(model.allows(free, text) for text in ("No <b>.", call(2), f"Well.\n\n{call(2)}\n{call(3)}"))
    assert not model.allows(free, call(0))
    bound = model.prepare(tools=TOOLS, response_format={"type": "json_object"}, **NO_THINKING)
    assert model.allows(bound, '{"a": 1}') and model.allows(bound, call(2)) and not model.allows(bound, "No.")
    assert not model.prepare(tools=TOOLS).sampler.grammar


def nested(depth):
    return {"type": "array", "items": nested(depth - 1)} if depth else {}


def chained(links, depth):
    """References that lead through many levels of schema, though the document itself is shallow."""
    definitions = {str(links): {}}
    for link in range(links):
        schema = {"$ref": f"#/$defs/{link + 1}"}
        for _ in range(depth):
            schema = {"items": schema}
        definitions[str(link)] = schema
    return {"$ref": "#/$defs/0", "$defs": definitions}


def test_schemas_may_recur_and_have_many_definitions(plain):
    leaves = {str(index): {"properties": {"up": {"$ref": "#/$defs/end"}}} for index in range(400)} | {"end": {}}
    wide = {"properties": {name: {"$ref": f"#/$defs/{name}"} for name in leaves} | {"more": {"$ref": "#"}}}
    for schema in (chained(6, 40), wide | {"$defs": leaves}):
        assert plain.allows(plain.prepare(structured_outputs={"json": schema}), '{"more": {}}')


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"json_schema": "{"}, "sampling.json_schema cannot be read as JSON"),
        ({"json_schema": "[" * 100_000}, "nested too deeply"),
        ({"json_schema": json.dumps(nested(64))}, "nested more than 64 deep"),
        ({"json_schema": json.dumps({"title": "a" * 300_000})}, "at most 262144 characters"),
        ({"json_schema": json.dumps(chained(3000, 1))}, "the limit is 512"),
        ({"json_schema": json.dumps(chained(50, 40))}, "256 deep through its $ref targets"),
        ({"json_schema": json.dumps({"properties": dict.fromkeys(range(1001), True)})}, "the limit is 1000"),
        ({"json_schema": '{"$ref": "other.json"}'}, "must point into this schema"),
        ({"json_schema": '{"items": {"$id": "a", "$ref": "#"}}'}, "an inner $id"),
        ({"regex": "a?" * 5000}, "at most 8192 characters"),
        ({"json_schema": '{"$ref": "#/nowhere"}'}, "must point into this schema"),
        ({"json_schema": '{"type": "array", "uniqueItems": true}'}, "uniqueItems"),
        ({"json_schema": '{"type": "integer", "minimum": 2, "maximum": 1}'}, "Unsatisfiable"),
        ({"regex": "(a"}, "unclosed group"),
        ({"regex": "(?=a)"}, "look-around"),
        ({"regex": ""}, "regex is empty"),
        ({"regex": "a\\"}, "half an escape"),
        ({"regex": "(" * 4000 + ")" * 4000}, "cannot be enforced"),
        ({"choice": ["a"] * 10_001}, "the limit is 10000"),
        ({"regex": "a", "choice": ["a"]}, "cannot both be set"),
        ({"regex": "a", "min_tokens": 2}, "min_tokens cannot go with"),
        ({"regex": "a", "ignore_eos": True}, "ignore_eos cannot go with"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_grammar_is_refused(plain, settings, message):
    error = refusal(plain.preparer.prepare, GenerateRequest(prompt="a", sampling=Sampling(**settings)), 4096)
    assert error.code.name == "INVALID_ARGUMENT" and message in error.message


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"tools": [{"name": "a b"}]}, "tools[0].name must be"),
        ({"tools": [{"name": "a"}] * 2}, "tools[1].name repeats"),
        ({"tools": [{"name": "a", "parameters": "[]"}]}, "parameters must be a JSON object"),
        ({"tools": [{"name": "a", "parameters": '{"properties": 3}'}], "required_tool": "a"}, "chat.tools"),
        ({"tool_choice": "required"}, "there are no tools"),
        ({"tool_choice": "any"}, "must be auto, none or required"),
        ({"required_tool": "a"}, "not among the tools"),
        ({"template_kwargs": '{"messages": []}'}, "cannot set 'messages'"),
        ({"template_kwargs": '{"a": "\\ud800"}'}, "surrogate"),
        ({"messages": [{"role": "assistant", "tool_calls": [{"arguments": "{"}]}]}, "arguments cannot be read as JSON"),
    ],
)
def test_a_bad_chat_is_refused(model, fields, message):
    request = GenerateRequest(chat=Chat(**{"messages": QUESTION} | fields))
    assert message in refusal(model.preparer.prepare, request, 4096).message
