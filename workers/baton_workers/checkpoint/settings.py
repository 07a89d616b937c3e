"""Typed access to a checkpoint's JSON files, with errors that name the file and the key."""

import json
import math
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from baton_workers.errors import SetupError


class Settings:
    """A null value counts as absent. With no default given, an absent key is an error."""

    def __init__(self, values: Mapping[str, Any], origin: str) -> None:
        self.values = {key: value for key, value in values.items() if value is not None}
        self.origin = origin

    @classmethod
    def read(cls, path: Path, *, optional: bool = False) -> "Settings":
        if optional and not path.exists():
            return cls({}, path.name)
        try:
            values = json.loads(path.read_bytes())
        except OSError as error:
            raise SetupError(f"cannot read {path}: {error.strerror}") from None
        except (ValueError, RecursionError) as error:
            raise SetupError(f"{path} is not valid JSON: {error}") from None
        if not isinstance(values, dict):
            raise SetupError(f"{path} must hold a JSON object")
        return cls(values, path.name)

    def __contains__(self, key: str) -> bool:
        return key in self.values

    def size(self, key: str, default: int | None = None) -> int:
        value = self._get(key, default, (int,), "a whole number")
        return value if value > 0 else self.refuse(key, "must be positive")

    def number(self, key: str, default: float | None = None) -> float:
        value = self._get(key, default, (int, float), "a number")
        return float(value) if math.isfinite(value) else self.refuse(key, "must be finite")

    def flag(self, key: str, default: bool) -> bool:
        return self._get(key, default, (bool,), "true or false")

    def text(self, key: str, default: str | None = None) -> str:
        return self._get(key, default, (str,), "a string")

    def choice(self, key: str, supported: Collection[str], default: str | None = None) -> str:
        value = self.text(key, default)
        return value if value in supported else self.refuse(key, f"is not supported (only {', '.join(supported)})")

    def items(self, key: str, default: list[Any] | None = None) -> list[Any]:
        return self._get(key, default, (list,), "a list")

    def section(self, key: str) -> "Settings":
        return Settings(self._get(key, {}, (dict,), "an object"), f"{self.origin}: {key}")

    def refuse(self, key: str, reason: str) -> Any:
        raise SetupError(f"{self.origin}: {key} = {json.dumps(self.values.get(key))[:80]} {reason}")

    def _get(self, key: str, default: Any, types: tuple[type, ...], expected: str) -> Any:
        value = self.values.get(key, default)
        if value is None:
            raise SetupError(f"{self.origin} has no {key}")
        return value if type(value) in types else self.refuse(key, f"must be {expected}")
