"""Compiles what binds an answer (a schema, a regex, choices or tool calls) to a grammar in llguidance's Lark."""

import json
import re
from collections.abc import Mapping
from typing import Any

from llguidance import regex_to_lark

from baton.errors import invalid
from baton.gateway.limits import (
    MAX_CHOICES,
    MAX_GRAMMAR_CHARACTERS,
    MAX_REGEX_CHARACTERS,
    MAX_SCHEMA_CHARACTERS,
    check_count,
    check_length,
    json_object,
    quoted,
)
from baton.gateway.parser import CALL, CALL_END
from baton.gateway.schemas import Schema, check_schema, referrers, resolved
from baton.gateway.served_model import NO_TOKENIZER, ServedModel
from baton.gateway.tools import Parameter, Tools
from baton_protos.v1.inference_pb2 import GenerateRequest, Sampling
from baton_workers.engine.grammar import GrammarError

# Free white space would let a model pad its answer for ever.
_JSON_STYLE = {"x-guidance": {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}}
_ANY = "(?s:.*)"
# Rules about the arguments as a whole, which a list of parameters cannot express.
_JOINT_RULES = {"anyOf", "oneOf", "allOf", "not", "if", "enum", "const", "$ref", "minProperties", "maxProperties"}
_JOINT_RULES |= {"dependentRequired", "dependentSchemas", "dependencies", "patternProperties", "propertyNames"}


def _binding_field(sampling: Sampling) -> str | None:
    """The name of the field that binds the answer's text."""
    fields = [field.name for field, _ in sampling.ListFields() if field.name in ("json_schema", "regex", "choice")]
    if len(fields) > 1:
        raise invalid(f"sampling.{fields[0]} and {fields[1]} cannot both be set")
    return f"sampling.{fields[0]}" if fields else None


def may_need_grammar(request: GenerateRequest) -> bool:
    sampling, chat = request.sampling, request.chat
    forces_call = chat.required_tool or chat.tool_choice == "required" or any(tool.strict for tool in chat.tools)
    return bool(sampling.json_schema or sampling.regex or sampling.choice or forces_call)


def compile_grammar(
    sampling: Sampling, tools: Tools | None, call_format: str, model: ServedModel, after_reasoning: bool
) -> str:
    """Empty if the answer is free. Raises BatonError."""
    field = _binding_field(sampling)
    if not field and not (tools and (tools.required or tools.strict)):
        return ""
    if not model.vocabulary:
        raise invalid(f"{field}: {NO_TOKENIZER}")
    grammar = _Grammar(model.vocabulary.tags)
    if tools and tools.required:
        body = grammar.calls(tools, call_format)
    elif tools and field:
        body = f"{grammar.text(sampling)} | {grammar.calls(tools, call_format)}"
    elif tools:
        body = grammar.free_text_or_calls(tools, call_format)
    else:
        body = grammar.text(sampling)
    gap = _literal("\n\n") if after_reasoning else ""
    source = "\n".join([f"start: {gap} ({body})", *grammar.rules])
    try:
        model.grammars.check(source)
    except GrammarError as error:
        culprits = " or ".join(filter(None, [field, "chat.tools" if tools else None]))
        raise invalid(f"{culprits} cannot be enforced: {_reason(error)}") from None
    return source


class _Grammar:
    """Its methods add rules, and return an expression over them."""

    def __init__(self, tags: Mapping[str, int]) -> None:
        self.rules: list[str] = []
        self._tags, self._characters = tags, 0

    def text(self, sampling: Sampling) -> str:
        if sampling.HasField("json_schema"):
            schema = json_object("sampling.json_schema", sampling.json_schema, MAX_SCHEMA_CHARACTERS)
            return self._json("sampling.json_schema", schema)
        if sampling.HasField("regex"):
            check_length("sampling.regex", sampling.regex, MAX_REGEX_CHARACTERS)
            if not sampling.regex or (len(sampling.regex) - len(sampling.regex.rstrip("\\"))) % 2:
                raise invalid("sampling.regex is empty, or ends in half an escape")
            return self._rule("TEXT", f"/{regex_to_lark(sampling.regex, 'd')}/")
        check_count("sampling.choice", sampling.choice, MAX_CHOICES)
        check_length("sampling.choice", "".join(sampling.choice), MAX_SCHEMA_CHARACTERS)
        return self._rule("TEXT", " | ".join(map(_literal, sampling.choice)))

    def calls(self, tools: Tools, call_format: str) -> str:
        return f"{self._tag(CALL)} {self._after_first_tag(tools, call_format)}"

    def free_text_or_calls(self, tools: Tools, call_format: str) -> str:
        calls = self._after_first_tag(tools, call_format)
        self.rules += [f"FREE: /{_ANY}/", f"spelled[lazy]: /{_ANY}{CALL}/"]
        by_token = f" | FREE? <[{self._tags[CALL]}]> {calls}" if CALL in self._tags else ""
        return f"FREE? | spelled {calls}{by_token}"

    def _after_first_tag(self, tools: Tools, call_format: str) -> str:
        write = self._qwen_call if call_format == "qwen" else self._hermes_call
        one_of = self._rule("function", " | ".join(write(name, schema) for name, schema in tools.schemas.items()))
        call = self._rule("call", f'"\\n" {one_of} "\\n" {self._tag(CALL_END)}')
        return f'{call} ("\\n" {self._tag(CALL)} {call})*' if tools.several else call

    def _hermes_call(self, name: str, schema: Schema) -> str:
        # A tool that declares no parameters takes none.
        arguments = self._json("chat.tools", (schema or {"additionalProperties": False}) | {"type": "object"})
        head = f'{{"name": "{name}", "arguments": '
        return f'{_literal(head)} {arguments} "}}"'

    def _qwen_call(self, name: str, schema: Schema) -> str:
        arguments, field = resolved(schema), f"chat.tools: the parameters of {quoted(name)}"
        properties, required = arguments.get("properties", {}), arguments.get("required", [])
        if joint := sorted(arguments.keys() & _JOINT_RULES):
            raise invalid(f"{field} use {joint[0]} at the top level, which this model's calls cannot be held to")
        if not (isinstance(properties, dict) and isinstance(required, list) and all(type(k) is str for k in required)):
            raise invalid(f"{field} must have an object of `properties` and a list of `required` names")
        check_schema("chat.tools", schema)
        parts, needed = [_literal(f"<function={name}>\n")], dict.fromkeys(required)
        for key in properties | needed:
            if ">" in key or "\n" in key:
                raise invalid(f"{field} include {quoted(key)}, but a name cannot hold > or a line break")
            line = _literal(f"<parameter={key}>\n")
            parts.append(f"({line} {self._qwen_value(Parameter(schema, key), schema)}){'' if key in needed else '?'}")
        return self._rule("tool", " ".join([*parts, '"</function>"']))

    def _qwen_value(self, parameter: Parameter, arguments: Schema) -> str:
        end = _literal("\n</parameter>\n")
        if (bare := parameter.bare) is None:
            value = self._json("chat.tools", _standing_alone(parameter.schema, arguments))
            # The model has learnt Python's words for these.
            words = ' | "True" | "False"' if _is_any_boolean(parameter.schema) else ""
            return f"({value}{words}) {end}"
        least, most = bare.get("minLength", 0), bare.get("maxLength", "")
        if type(least) is not int or not (most == "" or type(most) is int):
            raise invalid("chat.tools: minLength and maxLength must be integers")
        if isinstance(listed := [bare["const"]] if "const" in bare else bare.get("enum"), list):
            texts = [text for text in listed if isinstance(text, str) and len(text) >= least]
            options = [_literal(text) for text in texts if most == "" or len(text) <= most]
        else:
            options = [f"(/(?s:.{{{least},{most}}})/ & ~/{_ANY}<\\/parameter>{_ANY}/)"]
        options += ['"None"'] * ("null" in parameter.types)
        if not options:
            raise invalid("chat.tools: a parameter allows no value")
        # One terminal with its closing tag, as the lexer never backtracks.
        return self._rule("VALUE", f"({' | '.join(options)}) {end}")

    def _json(self, field: str, schema: Schema) -> str:
        check_schema(field, schema)
        return self._rule("json", f"%json {json.dumps(schema | _JSON_STYLE)}")

    def _tag(self, tag: str) -> str:
        """llguidance matches some added tokens by their text, and others only by their id."""
        return f"({_literal(tag)} | <[{self._tags[tag]}]>)" if tag in self._tags else _literal(tag)

    def _rule(self, kind: str, body: str) -> str:
        self._characters += len(body)
        if self._characters > MAX_GRAMMAR_CHARACTERS:
            raise invalid(f"the schemas that bind the answer come to over {MAX_GRAMMAR_CHARACTERS} characters")
        self.rules.append(f"{(name := f'{kind}_{len(self.rules)}')}: {body}")
        return name


def _literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")


def _is_any_boolean(schema: Any) -> bool:
    return isinstance(schema, dict) and schema.get("type") == "boolean" and not schema.keys() & _JOINT_RULES


def _standing_alone(schema: Any, arguments: Schema) -> Schema:
    """A parameter's schema, with the tool's whole schema inside it if it refers to that."""
    alone = {"allOf": [schema]}
    if not referrers(alone):
        return alone
    whole = {key: value for key, value in arguments.items() if key != "$id"}
    alone = json.loads(json.dumps(alone | {"$defs": {"tool": whole}}))
    for node in referrers(alone):
        node["$ref"] = re.sub("^#", "#/$defs/tool", node["$ref"])
    return alone


def _reason(error: GrammarError) -> str:
    """Without the place in the grammar and the lines around it, which the caller never wrote."""
    return " ".join(re.split(r"\n +\d+ \| ", re.sub(r"^.*?at \d+\(\d+\): ", "", str(error)))[0].split())
