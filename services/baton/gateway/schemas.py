"""References in JSON schemas, and the limits that keep a schema safe to compile."""

from collections.abc import Iterator
from typing import Any
from urllib.parse import unquote

from baton.errors import invalid
from baton.gateway.limits import (
    MAX_PROPERTIES,
    MAX_REFERENCED,
    MAX_REFERENCED_DEPTH,
    MAX_REGEX_CHARACTERS,
    check_count,
    check_length,
    levels,
    quoted,
)

Schema = dict[str, Any]


def target_of(reference: object, root: Schema) -> Schema | None:
    """What a reference such as #/$defs/name points at."""
    if not isinstance(reference, str) or reference.split("/")[0] != "#":
        return None
    target: object = root
    for step in unquote(reference).split("/")[1:]:
        if isinstance(target, list):
            target = {str(index): member for index, member in enumerate(target)}
        target = target.get(step.replace("~1", "/").replace("~0", "~")) if isinstance(target, dict) else None
    return target if isinstance(target, dict) else None


def resolved(schema: Schema) -> Schema:
    """Schema generators put a recursive object behind a reference."""
    target = target_of(schema.get("$ref"), schema)
    return {key: value for key, value in schema.items() if key != "$ref"} | target if target else schema


def referrers(schema: Schema) -> list[Schema]:
    return [node for _, node in _objects(schema) if isinstance(node.get("$ref"), str)]


def check_schema(field: str, schema: Schema) -> None:
    """llguidance takes quadratic time over properties and patterns, and its stack overflows on deep references."""
    nodes = [node for _, node in _objects(schema)]
    for node in nodes:
        if isinstance(properties := node.get("properties"), dict):
            check_count(f"{field}: an object's `properties`", properties, MAX_PROPERTIES)
        if isinstance(pattern := node.get("pattern"), str):
            check_length(f"{field}: a pattern", pattern, MAX_REGEX_CHARACTERS)
    if not (references := {node["$ref"] for node in referrers(schema)}):
        return
    check_count(f"{field}: the set of $ref targets", references, MAX_REFERENCED)
    base_keys = ("$id", "id") if any("draft-04" in str(node.get("$schema")) for node in nodes) else ("$id",)
    if any(isinstance(node.get(key), str) and node[key][:1] != "#" for node in nodes[1:] for key in base_keys):
        raise invalid(f"{field} cannot have both $ref and an inner $id")
    targets = {"#": schema}
    for reference in references:
        if (target := target_of(reference, schema)) is None:
            raise invalid(f"{field}: $ref {quoted(reference)} must point into this schema, as #/$defs/name does")
        targets[reference] = target
    if _referenced_depth(targets) > MAX_REFERENCED_DEPTH:
        raise invalid(f"{field} is nested more than {MAX_REFERENCED_DEPTH} deep through its $ref targets")


def _objects(schema: Schema) -> Iterator[tuple[int, Schema]]:
    return ((depth, node) for depth, level in enumerate(levels(schema), 1) for node in level if isinstance(node, dict))


def _referenced_depth(targets: dict[str, Schema]) -> int:
    """A bound on how deep a walk gets that enters each target once. In a cycle, it may pass through them all."""
    heights, reached = {}, {}
    for name, target in targets.items():
        used = {key: value for key, value in target.items() if key not in ("$defs", "definitions")}
        found = [(depth, node["$ref"]) for depth, node in _objects(used) if isinstance(node.get("$ref"), str)]
        heights[name], reached[name] = max(found, default=(0,))[0], {name, *(reference for _, reference in found)}
    for middle in targets:
        for names in reached.values():
            if middle in names:
                names |= reached[middle]
    depths: dict[str, int] = {}
    for name in sorted(targets, key=lambda name: len(reached[name])):
        cycle = {other for other in reached[name] if name in reached[other]}
        below = max((depths[other] for other in reached[name] - cycle), default=0)
        depths[name] = sum(heights[other] for other in cycle) + below
    return max(depths.values())
