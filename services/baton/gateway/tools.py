"""A chat's tools: which of them an answer may call, and what their schemas say of each parameter."""

import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import islice

from baton.errors import invalid
from baton.gateway.limits import MAX_SCHEMA_CHARACTERS, MAX_TOOLS, check_count, json_object, quoted, strict_json
from baton.gateway.schemas import Schema, resolved, target_of
from baton_protos.v1.inference_pb2 import Chat

NAME = r"[^\s<>\"\\]{1,256}"  # Of a tool. Either format of call can hold it unescaped.

_PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}  # As Qwen's template prints them.
_TYPE_NAMES = {
    str: "string",
    bool: "boolean",
    int: "integer",
    float: "number",
    list: "array",
    dict: "object",
    type(None): "null",
}
_FURTHER_RULES = {"pattern", "format", "allOf", "not", "if"}
_STRING_RULES = {"enum", "const", "minLength", "maxLength"}
_MAX_HOPS = 8  # Through references and unions, which may form a cycle.
_MAX_ALTERNATIVES = 64


@dataclass(frozen=True)
class Tools:
    schemas: Mapping[str, Schema]  # Of the arguments of each tool that may be called.
    required: bool
    several: bool  # Whether an answer may make more than one call.
    strict: bool

    @classmethod
    def of(cls, chat: Chat) -> "Tools | None":
        """None if the answer may call none."""
        check_count("chat.tools", chat.tools, MAX_TOOLS)
        schemas: dict[str, Schema] = {}
        for index, tool in enumerate(chat.tools):
            field = f"chat.tools[{index}]"
            if not re.fullmatch(NAME, tool.name):
                raise invalid(f'{field}.name must be 1 to 256 characters, with no space and none of <>"\\')
            if tool.name in schemas:
                raise invalid(f"{field}.name repeats {quoted(tool.name)}")
            schemas[tool.name] = json_object(f"{field}.parameters", tool.parameters or "{}", MAX_SCHEMA_CHARACTERS)

        if chat.HasField("required_tool"):
            if (name := chat.required_tool) not in schemas:
                raise invalid(f"chat.required_tool names {quoted(name)}, which is not among the tools")
            return cls({name: schemas[name]}, required=True, several=False, strict=True)
        choice = chat.tool_choice or "auto"
        if choice not in ("auto", "none", "required"):
            raise invalid(f"chat.tool_choice must be auto, none or required, not {quoted(choice)}")
        if choice == "required" and not schemas:
            raise invalid("chat.tool_choice is required, but there are no tools")
        if choice == "none" or not schemas:
            return None
        several = chat.parallel_tool_calls or not chat.HasField("parallel_tool_calls")
        return cls(schemas, choice == "required", several, any(tool.strict for tool in chat.tools))


class Parameter:
    """Qwen's calls write strings bare, so only the schema tells "5" from 5. The schema may be any JSON at all."""

    def __init__(self, arguments: Schema, name: str) -> None:
        properties = resolved(arguments).get("properties")
        self.schema = properties.get(name, {}) if isinstance(properties, dict) else {}
        alternatives = list(islice(_alternatives(self.schema, arguments, _MAX_HOPS), _MAX_ALTERNATIVES))
        self.types = {kind for alternative in alternatives for kind in _types(alternative)}
        strings = [alternative for alternative in alternatives if "string" in _types(alternative)]
        plain = len(strings) == 1 and self.types <= {"string", "null"} and not strings[0].keys() & _FURTHER_RULES
        # Set if the value is text (or null) that a grammar can bind without quotes. Any other it writes as JSON.
        self.bare: Schema | None = strings[0] if plain else None

    @property
    def always_text(self) -> bool:
        return self.bare is not None and self.types == {"string"}

    def to_json(self, written: str) -> str:
        """A value that fits none of its types is passed on, for the caller to judge."""
        literal = _PYTHON_WORDS.get(written.strip(), written.strip())
        try:
            kind = _TYPE_NAMES[type(strict_json(literal))]
        except ValueError:
            return json.dumps(written, ensure_ascii=False)
        fits = kind in self.types and not (kind == "string" and self.bare is not None)
        return literal if fits or "string" not in self.types else json.dumps(written, ensure_ascii=False)


def _alternatives(schema: object, root: Schema, hops: int) -> Iterator[Schema]:
    """The schemas of which a value must fit one, each with the rules of the unions and references around it."""
    if not isinstance(schema, dict) or not hops:
        yield {}
        return
    way = next((key for key in ("$ref", "anyOf", "oneOf") if key in schema), None)
    if way is None:
        yield schema
        return
    members = [target_of(schema[way], root)] if way == "$ref" else schema[way]
    around = {key: value for key, value in schema.items() if key != way}
    for member in members if isinstance(members, list) and members else [None]:
        for inner in _alternatives(member, root, hops - 1):
            clash = around.keys() & inner.keys() & _STRING_RULES
            yield around | inner | ({"allOf": [around, inner]} if clash else {})


def _types(schema: Schema) -> set[str]:
    values = [schema["const"]] if "const" in schema else schema.get("enum")
    if isinstance(values, list):
        return {_TYPE_NAMES[type(value)] for value in values}
    named = schema.get("type", list(_TYPE_NAMES.values()))
    types = {name for name in (named if isinstance(named, list) else [named]) if isinstance(name, str)}
    return types | {"integer"} if "number" in types else types
