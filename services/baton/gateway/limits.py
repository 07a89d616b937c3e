"""What a request may hold, and the checks that several fields share. docs/api.md lists these limits."""

import json
import re
from collections.abc import Collection, Iterator
from typing import Any, NoReturn

import grpc

from baton.errors import BatonError, invalid

MAX_REQUEST_BYTES = 16 << 20
MAX_LABEL_CHARACTERS = 256  # Of a request's id and its cache salt.
MAX_MESSAGES = 10_000
MAX_N = 128
MAX_ANSWERS = 512  # Of one request: n for each prompt of a batch.
MAX_TOKENIZED = 1 << 20  # Tokens that Tokenize gives, which need not fit in the context.
MAX_TOOLS = 512
MAX_CHOICES = 10_000
MAX_SCHEMA_CHARACTERS = 256 << 10  # Of one schema, or all the choices.
MAX_REGEX_CHARACTERS = 8192
MAX_GRAMMAR_CHARACTERS = 1 << 20  # Of all that binds one answer, which travels with its snapshot.
MAX_JSON_DEPTH = 64
MAX_JSON_VALUES = 1 << 21  # Python's reader holds the GIL, and with it every stream, for about 0.1 s a million.
MAX_PROPERTIES = 1000  # Of one object in a schema.
MAX_REFERENCED = 512
MAX_REFERENCED_DEPTH = 256

_STRING = re.compile(r'"(?:[^"\\]++|\\.)*+"?', re.DOTALL)
_SURROGATE_ESCAPE = re.compile(r"\\u[dD][89a-fA-F]")


class ContextExceededError(BatonError):
    """Agents look for this refusal, and shorten their history."""

    def __init__(self, message: str) -> None:
        super().__init__(grpc.StatusCode.INVALID_ARGUMENT, message)


def check_count(field: str, items: Collection[object], most: int) -> None:
    if len(items) > most:
        raise invalid(f"{field} has {len(items)} entries; the limit is {most}")


def check_length(field: str, text: str, most: int) -> None:
    if len(text) > most:
        raise invalid(f"{field} must have at most {most} characters, not {len(text)}")


def quoted(text: str) -> str:
    """A caller's text, as an error message may show it."""
    return repr(text[:80])


def strict_json(text: str) -> Any:
    """Raises ValueError, also for NaN and half characters, which Python's reader lets through."""
    if _values_at_most(text) > MAX_JSON_VALUES and _values_at_most(_STRING.sub("", text)) > MAX_JSON_VALUES:
        raise ValueError(f"it has more than {MAX_JSON_VALUES} values")
    try:
        value = json.loads(text, parse_constant=_refuse_constant)
        if _SURROGATE_ESCAPE.search(text):
            json.dumps(value, ensure_ascii=False).encode()
    except RecursionError:
        raise ValueError("it is nested too deeply") from None
    except UnicodeEncodeError:
        raise ValueError("it holds half of a surrogate pair") from None
    return value


def json_object(field: str, text: str, most: int = MAX_REQUEST_BYTES) -> dict[str, Any]:
    check_length(field, text, most)
    try:
        value = strict_json(text)
    except ValueError as error:
        raise invalid(f"{field} cannot be read as JSON: {error}") from None
    if not isinstance(value, dict):
        raise invalid(f"{field} must be a JSON object")
    for depth, _ in enumerate(levels(value), 1):
        if depth > MAX_JSON_DEPTH:
            raise invalid(f"{field} is nested more than {MAX_JSON_DEPTH} deep")
    return value


def levels(value: dict[str, Any]) -> Iterator[list[Any]]:
    """The objects and arrays at each depth of a JSON object."""
    level: list[Any] = [value]
    while level:
        yield level
        members = (member for outer in level for member in (outer.values() if isinstance(outer, dict) else outer))
        level = [member for member in members if isinstance(member, dict | list)]


def _values_at_most(text: str) -> int:
    return sum(map(text.count, ",[{"))


def _refuse_constant(name: str) -> NoReturn:
    raise ValueError(f"{name} is not a number")
