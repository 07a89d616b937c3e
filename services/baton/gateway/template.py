"""A checkpoint's chat template, run in Jinja's sandbox with the helpers that transformers gives it."""

import json
import re
from collections.abc import Mapping, Sequence
from datetime import datetime
from pathlib import Path
from typing import Any, NoReturn

import jinja2
import jinja2.meta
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
        self.reserved = {"messages", "tools", "add_generation_prompt", *helpers, *special_tokens, *environment.globals}
        self._source = source
        try:
            self._variables = jinja2.meta.find_undeclared_variables(environment.parse(source))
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

    def mentions(self, text: str) -> bool:
        return text in self._source

    def reads(self, variable: str) -> bool:
        return variable in self._variables

    def render(
        self,
        messages: Sequence[Mapping[str, Any]],
        tools: Sequence[Mapping[str, Any]] | None = None,
        variables: Mapping[str, Any] | None = None,
        start_answer: bool = True,
    ) -> str:
        given = {"messages": messages, "tools": tools, "add_generation_prompt": start_answer}
        try:
            return self._template.render({"documents": None, **(variables or {}), **given})
        except Exception as error:  # A template can fail in any way that a Python expression can.
            raise invalid(f"chat: the model's chat template refused these messages: {error}") from None


def _raise(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _to_json(value: object, ensure_ascii: bool = False, **options: Any) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)
