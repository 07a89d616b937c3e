"""A checkpoint's chat template, run in Jinja's sandbox with the helpers that transformers gives it."""

import json
import re
from collections.abc import Mapping, Sequence
from datetime import datetime
from pathlib import Path
from typing import Any, NoReturn

import jinja2
from jinja2.sandbox import ImmutableSandboxedEnvironment

from baton.errors import invalid
from baton_workers.checkpoint.settings import Settings
from baton_workers.errors import SetupError

# These tags mark the assistant's tokens for training, and render nothing.
_TRAINING_TAG = re.compile(r"(\{%[-+]?\s*)(end)?generation(\s*[-+]?%\})")


class ChatTemplate:
    def __init__(self, source: str, special_tokens: Mapping[str, str]) -> None:
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        environment.filters["tojson"] = _to_json  # Jinja's own escapes HTML.
        helpers = {"raise_exception": _raise, "strftime_now": lambda pattern: datetime.now().strftime(pattern)}
        source = _TRAINING_TAG.sub(lambda tag: f"{tag[1]}{'endif' if tag[2] else 'if true'}{tag[3]}", source)
        try:
            self._template = environment.from_string(source, globals={**helpers, **special_tokens})
        except jinja2.TemplateSyntaxError as error:
            raise SetupError(f"the chat template has an error on line {error.lineno}: {error.message}") from None

    @classmethod
    def read(cls, folder: Path, tokenizer_config: Settings, special_tokens: Mapping[str, str]) -> "ChatTemplate | None":
        """From whichever of its three places the checkpoint uses, the newest convention first."""
        source: object
        if (path := folder / "chat_template.jinja").exists():
            source = path.read_text(encoding="utf-8-sig", errors="replace")
        else:
            older = Settings.read(folder / "chat_template.json", optional=True).values
            source = (older | tokenizer_config.values).get("chat_template")
        if isinstance(source, list):
            source = next((entry.get("template") for entry in source if entry.get("name") == "default"), None)
        return cls(source, special_tokens) if isinstance(source, str) else None

    def render(self, messages: Sequence[Mapping[str, str]]) -> str:
        try:
            return self._template.render(messages=messages, add_generation_prompt=True, tools=None, documents=None)
        except (jinja2.TemplateError, TypeError, ValueError, LookupError) as error:
            raise invalid(f"chat: the model's chat template refused these messages: {error}") from None


def _raise(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _to_json(value: object, ensure_ascii: bool = False, **options: Any) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)
