"""Typed access to a JSON request, with errors that name the field."""

import json
from collections.abc import Mapping
from difflib import get_close_matches
from typing import Any

from baton.errors import invalid
from baton.gateway.limits import check_count, quoted

_KINDS = {
    str: "a string",
    bool: "true or false",
    int: "an integer",
    float: "a number",
    list: "an array",
    dict: "an object",
}


def checked(path: str, value: Any, *kinds: type, bits: int = 32) -> Any:
    """`value`, if it is of one of `kinds`. An integer must fit in `bits`."""
    if type(value) is float and float not in kinds and value.is_integer():
        value = int(value)
    if type(value) not in kinds and not (type(value) is int and float in kinds):
        raise invalid(f"{path} must be {' or '.join(_KINDS[kind] for kind in kinds)}")
    if type(value) is int and not -(1 << bits - 1) <= value < 1 << bits - 1:
        raise invalid(f"{path} must fit in a signed integer of {bits} bits")
    return value


class Fields:
    """A JSON object. A null is the same as no field."""

    def __init__(self, value: object, path: str = "") -> None:
        members = checked(path or "the body", value, dict)
        self._unread = {name: member for name, member in members.items() if member is not None}
        self._prefix = f"{path}." if path else ""
        self._known: list[str] = []

    def __contains__(self, name: str) -> bool:
        return name in self._unread

    def path(self, name: str) -> str:
        return self._prefix + name

    def take(self, name: str, *kinds: type, bits: int = 32) -> Any:
        self._known.append(name)
        return checked(self.path(name), self._unread.pop(name), *kinds, bits=bits) if name in self else None

    def need(self, name: str, *kinds: type) -> Any:
        if name not in self:
            raise invalid(f"{self.path(name)} is required")
        return self.take(name, *kinds)

    def inner(self, name: str) -> "Fields":
        return Fields(self.take(name, dict) or {}, self.path(name))

    def array(self, name: str, kind: type) -> list[Any]:
        return array_of(self.path(name), self.take(name, list) or [], kind)

    def objects(self, name: str, most: int) -> list["Fields"]:
        items = self.take(name, list) or []
        check_count(self.path(name), items, most)
        return [Fields(item, f"{self.path(name)}[{index}]") for index, item in enumerate(items)]

    def json(self, name: str) -> str | None:
        """An object, or the text of one, as text."""
        value = self.take(name, dict, str)
        return json.dumps(value, ensure_ascii=False) if isinstance(value, dict) else value

    def allow_only(self, harmless: Mapping[str, tuple[object, ...]]) -> None:
        """For features that Baton lacks: clients often send the value that asks for none."""
        for name, values in harmless.items():
            if name in self and self._unread.pop(name) not in values:
                advice = f", except as {json.dumps(values[0])}" if values else ""
                raise invalid(f"{self.path(name)} is not supported{advice}")

    def refuse_the_rest(self) -> None:
        for name in self._unread:
            close = get_close_matches(name[:80], self._known, 1)
            raise invalid(f"unknown field {quoted(self.path(name))}" + (f"; did you mean {close[0]}?" if close else ""))


def array_of(path: str, items: list[Any], kind: type) -> list[Any]:
    if kind is int and set(map(type, items)) == {int} and min(items) >= 0 and max(items) < 2**31:
        return items  # A prompt may have a million of them.
    return [checked(f"{path}[{index}]", item, kind) for index, item in enumerate(items)]
