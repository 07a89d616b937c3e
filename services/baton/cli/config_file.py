"""`--config FILE.yaml`: values for `serve`'s flags, and worker groups. Flags and BATON_* variables override it.

Values stay text, to be parsed as the flag's would be: YAML alone would read `off` as false and `010` as 8.
"""

import difflib
import math
import re
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import typer
import yaml

from baton.cluster.config import Address, parse_bytes
from baton.cluster.groups import MAX_REQUESTS, MAX_WORKERS, WorkerGroup, merge_groups
from baton.router.policy import Role
from baton_workers.errors import SetupError
from baton_workers.models.sharding import MAX_DEGREE

VERSION = "1"
MAX_BYTES = 64 << 10

_KEYS = ("api_key", "admin_key", "cluster_key")  # Taking one of these for unset would leave a port open.
_GROUP_COUNTS = {
    **dict.fromkeys(("replicas", "min_replicas", "max_replicas"), (0, MAX_WORKERS)),
    "workers_per_device": (1, MAX_WORKERS),
    "tensor_parallel": (1, MAX_DEGREE),
    "max_requests": (1, MAX_REQUESTS),
}
_GROUP_KEYS = ("name", "role", "backend", "resources", "labels", "worker_memory", *_GROUP_COUNTS)


class _LineError(Exception):
    def __init__(self, node: yaml.Node, message: str) -> None:
        super().__init__(f"line {node.start_mark.line + 1}: {message}")


def read_config_file(
    path: Path, flags: Sequence[Any], context: typer.Context
) -> tuple[dict[str, str | list[str]], list[WorkerGroup]]:
    """The values by the names of `flags`, which are the command's parameters, and the groups."""
    by_name, entries = {flag.name: flag for flag in flags}, _entries(path)
    for key, node in entries:
        if key.value == "version" and isinstance(node, yaml.ScalarNode) and node.value not in (VERSION, ""):
            raise SetupError(f"{path} has version {node.value[:20]}; this release reads version {VERSION}")
    try:
        nodes = _settings(entries, [*by_name, "version", "groups"])
        if "version" in nodes:
            _text("version", nodes.pop("version"))
        if (groups := nodes.pop("groups", None)) and (both := [role for role in Role if role in nodes]):
            raise _LineError(nodes[both[0]], f"give {both[0]} or groups, not both")
        values = {key: _flag_value(by_name[key], node, context) for key, node in nodes.items()}
        return values, _groups(groups) if groups else []
    except _LineError as error:
        raise SetupError(f"{path}, {error}") from None


def _settings(entries: Sequence[tuple[yaml.Node, yaml.Node]], keys: Collection[str]) -> dict[str, yaml.Node]:
    """Those that have a value."""
    nodes: dict[str, yaml.Node] = {}
    for name, node in entries:
        key = _text("a setting's name", name).replace("-", "_")
        if key not in keys:
            near = difflib.get_close_matches(key.lower(), keys, n=1)
            hint = f"; did you mean {near[0]}?" if near else ""
            # In `api_key:secret`, with no space, YAML takes the secret for a part of the name.
            raise _LineError(name, f"there is no setting {key.partition(':')[0][:80]!r}{hint}")
        if key in nodes:
            raise _LineError(name, f"{key} is set twice")
        if key in _KEYS and node.tag.endswith(":null") and not node.value:
            raise _LineError(name, f"{key} is empty; a key that starts with # or & needs quotes")
        nodes[key] = node
    return {key: node for key, node in nodes.items() if not node.tag.endswith(":null")}


def _text(key: str, node: yaml.Node) -> str:
    if not isinstance(node, yaml.ScalarNode):
        raise _LineError(node, f"{key} must be a single value")
    return node.value


def _flag_value(flag: Any, node: yaml.Node, context: typer.Context) -> str | list[str]:
    items = node.value if flag.multiple and isinstance(node, yaml.SequenceNode) else [node]
    if flag.multiple and not all(isinstance(item, yaml.ScalarNode) for item in items):
        raise _LineError(node, f"{flag.name} must be a list such as [a, b]")
    texts = [_text(flag.name, item) for item in items]
    for item, text in zip(items, texts, strict=True):
        with _blaming(item):
            if flag.metavar == "SIZE":
                parse_bytes(flag.name, text)
            elif flag.metavar == "HOST:PORT":
                Address.parse(flag.name, text)
            elif flag.name in list(Role):
                WorkerGroup.parse(Role(flag.name), text)
    value = texts if flag.multiple else texts[0]
    try:
        flag.process_value(context, value)
    except typer.BadParameter as error:
        raise _LineError(node, f"{flag.name}: {error.message}") from None
    return value


def _groups(node: yaml.Node) -> list[WorkerGroup]:
    if not isinstance(node, yaml.SequenceNode) or not all(isinstance(item, yaml.MappingNode) for item in node.value):
        raise _LineError(node, "groups must be a list such as [{role: decode, backend: cuda, replicas: 2}]")
    groups = [_group(item) for item in node.value]
    with _blaming(node):
        return merge_groups(groups)


def _group(node: yaml.MappingNode) -> WorkerGroup:
    nodes = _settings(node.value, _GROUP_KEYS)
    resources, labels = (_mapping(key, nodes.pop(key, None)) for key in ("resources", "labels"))
    texts = {key: _text(key, value) for key, value in nodes.items()}
    counts = {key: _count(key, nodes[key], *bounds) for key, bounds in _GROUP_COUNTS.items() if key in nodes}
    if "role" not in texts or "backend" not in texts:
        raise _LineError(node, "a group needs a role and a backend")
    if texts["role"] not in list(Role):
        raise _LineError(nodes["role"], f"role must be one of {', '.join(Role)}")
    if "replicas" in counts and counts.keys() & {"min_replicas", "max_replicas"}:
        raise _LineError(nodes["replicas"], "give replicas, or min_replicas and max_replicas, not both")
    with _blaming(nodes.get("worker_memory", node)):
        memory = parse_bytes("worker_memory", texts.get("worker_memory"))
    with _blaming(node):
        return WorkerGroup(
            Role(texts["role"]),
            texts["backend"],
            counts.get("replicas", counts.get("min_replicas", 1)),
            counts.get("max_replicas"),
            texts.get("name", ""),
            {name: _amount(name, value) for name, value in resources.items()},
            {name: _text(name, value) for name, value in labels.items()},
            counts.get("workers_per_device"),
            counts.get("max_requests"),
            memory,
            counts.get("tensor_parallel"),
        )


def _mapping(key: str, node: yaml.Node | None) -> dict[str, yaml.Node]:
    if node is not None and not isinstance(node, yaml.MappingNode):
        raise _LineError(node, f"{key} must be a mapping such as {{name: 1}}")
    return {_text(f"a name in {key}", name): value for name, value in (node.value if node else ())}


def _count(key: str, node: yaml.Node, least: int, most: int) -> int:
    text = _text(key, node).strip()
    if not (text.isdecimal() and len(text) < 10 and least <= int(text) <= most):
        raise _LineError(node, f"{key} must be a whole number from {least} to {most}")
    return int(text)


def _amount(name: str, node: yaml.Node) -> float:
    try:
        amount = float(_text(name, node))
    except ValueError:
        amount = math.nan
    if not (0.0001 <= amount <= 1 or (amount > 1 and amount.is_integer())):  # As Ray requires.
        raise _LineError(node, f"resource {name[:80]!r} must be a fraction from 0.0001 to 1, or a whole number")
    return amount


@contextmanager
def _blaming(node: yaml.Node) -> Iterator[None]:
    try:
        yield
    except SetupError as error:
        raise _LineError(node, str(error)) from None


def _entries(path: Path) -> list[tuple[yaml.Node, yaml.Node]]:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
        if len(data) > MAX_BYTES:
            raise SetupError(f"{path} is larger than {MAX_BYTES} bytes")
        root = yaml.compose(data, yaml.SafeLoader)
    except OSError as error:
        raise SetupError(f"cannot read {path}: {error.strerror}") from None
    except yaml.MarkedYAMLError as error:
        # Not the error's own text, which quotes the line: that may hold Redis's password.
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        problem = re.sub(r"(alias|handle|anchor) '.*'", r"\1; if that is a value, quote it", error.problem or "")
        if "'\\t'" in problem or "\xa0".encode() in data:
            problem += "; YAML needs plain spaces, not tabs or no-break spaces"
        raise SetupError(f"{path}{line}: not valid YAML: {problem}") from None
    except yaml.YAMLError:
        raise SetupError(f"{path} is not text in UTF-8 or UTF-16") from None
    except RecursionError:
        raise SetupError(f"{path} is nested too deeply") from None
    if root is None:
        return []
    if not isinstance(root, yaml.MappingNode):
        raise SetupError(f"{path} must hold lines of `setting: value`")
    return root.value
