"""Text and chats to tokens, by a checkpoint's tokenizer.json."""

import re
import secrets
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path

from tokenizers import Tokenizer

from baton.errors import invalid
from baton.gateway.template import ChatTemplate
from baton_protos.v1.inference_pb2 import Message
from baton_workers.checkpoint.settings import Settings
from baton_workers.errors import SetupError


class Vocabulary:
    def __init__(self, folder: Path) -> None:
        self._path = folder / "tokenizer.json"
        self._tokenizer = self._load()
        config = Settings.read(folder / "tokenizer_config.json", optional=True)
        named = Settings.read(folder / "special_tokens_map.json", optional=True).values | config.values
        contents = {key: value.get("content") if isinstance(value, dict) else value for key, value in named.items()}
        special = {key: value for key, value in contents.items() if key.endswith("_token") and isinstance(value, str)}

        self.template = ChatTemplate.read(folder, config, special)
        self.eos: int | None = self._tokenizer.token_to_id(special["eos_token"]) if "eos_token" in special else None
        self.longest_token: int = max(map(len, self._tokenizer.get_vocab()))  # In characters.
        added = self._tokenizer.get_added_tokens_decoder().items()
        self._controls = {token.content: id for id, token in added if token.special}
        alternatives = "|".join(map(re.escape, sorted(self._controls, key=len, reverse=True)))
        self._control = re.compile(f"({alternatives or '(?!)'})")

    @classmethod
    def read(cls, folder: Path) -> "Vocabulary | None":
        return cls(folder) if (folder / "tokenizer.json").exists() else None

    def decode(self, tokens: Sequence[int]) -> str:
        return self._tokenizer.decode(tokens, skip_special_tokens=True)

    def encode(self, text: str) -> list[int]:
        """Control tokens count as such here: a raw prompt is how a caller applies a template of their own."""
        return self._tokenizer.encode_batch_fast([text])[0].ids  # The batch call releases the GIL.

    def encode_chat(self, messages: Sequence[Message]) -> list[int]:
        """Only the template makes control tokens. One spelled out in a message stays text, and forges no turn."""
        if not self.template:
            raise invalid("chat: this model has no chat template; send a prompt or tokens")
        mark = secrets.token_hex(8)

        def disguised(text: str) -> str:
            return self._control.sub(lambda control: control[0][0] + mark + control[0][1:], text)

        text = self.template.render([{"role": disguised(m.role), "content": disguised(m.content)} for m in messages])
        if mark not in text:
            return self._tokenizer.encode_batch_fast([text], add_special_tokens=False)[0].ids
        tokens: list[int] = []
        for index, piece in enumerate(self._control.split(text)):
            if index % 2:
                tokens.append(self._controls[piece])
            else:
                tokens += self._literal.encode_batch_fast([piece.replace(mark, "")], add_special_tokens=False)[0].ids
        return tokens

    @cached_property
    def _literal(self) -> Tokenizer:
        tokenizer = self._load()
        tokenizer.encode_special_tokens = True
        return tokenizer

    def _load(self) -> Tokenizer:
        try:
            tokenizer = Tokenizer.from_file(str(self._path))
        except Exception as error:  # The library raises nothing more specific.
            raise SetupError(f"cannot read {self._path}: {error}") from None
        tokenizer.no_truncation()
        tokenizer.no_padding()
        return tokenizer
