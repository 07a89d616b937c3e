"""`--config FILE.yaml`: a value for any of `serve`'s flags. Flags and BATON_* variables take precedence over it."""

import difflib
from collections.abc import Collection
from pathlib import Path

import yaml

from baton_workers.errors import SetupError

VERSION = "1"
MAX_BYTES = 64 << 10

_LISTS = ("prefill", "decode", "colocated")


def read_config_file(path: Path, keys: Collection[str]) -> dict[str, str | list[str]]:
    """Values stay text, to be parsed as the flag's would be: YAML alone would read `off` as false and `010` as 8."""
    values: dict[str, str | list[str]] = {}
    seen: set[str] = set()
    for name, node in _entries(path):
        where, key = f"{path}, line {name.start_mark.line + 1}", str(name.value).replace("-", "_")
        if key != "version" and key not in keys:
            near = difflib.get_close_matches(key, keys, n=1)
            raise SetupError(
                f"{where}: there is no setting {key[:80]!r}" + (f"; did you mean {near[0]}?" if near else "")
            )
        if key in seen:
            raise SetupError(f"{where}: {key} is set twice")
        seen.add(key)
        if node.tag.endswith(":null"):
            continue
        items = node.value if isinstance(node, yaml.SequenceNode) and key in _LISTS else [node]
        if not all(isinstance(item, yaml.ScalarNode) for item in items):
            raise SetupError(
                f"{where}: {key} must be " + ("a list such as [cuda:2, cpu]" if key in _LISTS else "a single value")
            )
        values[key] = [item.value for item in items] if key in _LISTS else node.value
    if (version := values.pop("version", VERSION)) != VERSION:
        raise SetupError(f"{path} has version {version}; this release reads version {VERSION}")
    return values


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
        raise SetupError(f"{path}{line}: not valid YAML: {error.problem}") from None
    except yaml.YAMLError:
        raise SetupError(f"{path} is not text in UTF-8 or UTF-16") from None
    except RecursionError:
        raise SetupError(f"{path} is nested too deeply") from None
    if root is None:
        return []
    if not isinstance(root, yaml.MappingNode):
        raise SetupError(f"{path} must hold lines of `setting: value`")
    return root.value
