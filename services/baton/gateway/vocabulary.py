"""Text to tokens and back, by a checkpoint's tokenizer.json."""

import re
from collections.abc import Sequence
from functools import cached_property
from itertools import accumulate
from pathlib import Path

from tokenizers import Tokenizer

from baton.gateway.parser import CALL, CALL_END, THINK, THINK_END
from baton.gateway.template import ChatTemplate
from baton_workers.checkpoint.settings import Settings
from baton_workers.errors import SetupError

# Byte-level tokenizers write the printable bytes as themselves, and the others, in order, from U+0100 on.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_UNPRINTABLE = {0x100 + index: byte for index, byte in enumerate(sorted({*range(256)} - {*_PRINTABLE}))}
_PIECE_CHARACTERS = 1 << 16
_CUT_TOKENS = 32  # Far more than cutting a text in two adds.
_BYTE_TOKEN = re.compile(r"<0x([0-9A-F]{2})>")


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
        self._longest_token: int = max(map(len, self._tokenizer.get_vocab()))  # In characters.
        added = self._tokenizer.get_added_tokens_decoder().items()
        self._added = {id: token.content for id, token in added}
        self.tags = {text: id for id, text in self._added.items() if text in (THINK, THINK_END, CALL, CALL_END)}
        # Some checkpoints mark these tags as special. The parser must see them all the same.
        self._controls = {token.content: id for id, token in added if token.special and token.content not in self.tags}
        self.hidden = frozenset(self._controls.values())  # Tokens that answers' text leaves out.
        alternatives = "|".join(map(re.escape, sorted(self._controls, key=len, reverse=True)))
        self._control = re.compile(f"({alternatives or '(?!)'})")

    @classmethod
    def read(cls, folder: Path) -> "Vocabulary | None":
        return cls(folder) if (folder / "tokenizer.json").exists() else None

    def decode(self, tokens: Sequence[int]) -> str:
        if not self.hidden.isdisjoint(tokens):
            tokens = [token for token in tokens if token not in self.hidden]
        return self._tokenizer.decode(tokens, skip_special_tokens=False)

    def spell(self, tokens: Sequence[int]) -> str:
        """With the control tokens."""
        return self._tokenizer.decode_batch([tokens], skip_special_tokens=False)[0]

    def token_bytes(self, token: int) -> bytes:
        """They may be part of a character. Empty for an id that has no text."""
        if token in self._added:
            return self._added[token].encode()
        piece = self._tokenizer.id_to_token(token) or ""
        if self._is_byte_level:
            return piece.translate(_UNPRINTABLE).encode("latin-1", errors="replace")
        byte = _BYTE_TOKEN.fullmatch(piece)
        return bytes.fromhex(byte[1]) if byte else piece.replace("▁", " ").encode()

    def encode(self, text: str) -> list[int]:
        """Control tokens count as such here: a raw prompt is how a caller applies a template of their own."""
        return self._tokenizer.encode_batch_fast([text])[0].ids  # The batch call releases the GIL.

    def is_surely_longer(self, text: str, tokens: int) -> bool:
        """Reads only as far as it must: tokenising a huge text whole takes seconds, and gigabytes."""
        if len(text) > tokens * self._longest_token:
            return True
        if len(text) <= max(8 * tokens, _PIECE_CHARACTERS):  # It may well fit, and would then be read twice.
            return False
        starts = range(0, len(text), _PIECE_CHARACTERS)
        counts = (len(self.encode(text[start : start + _PIECE_CHARACTERS])) - _CUT_TOKENS for start in starts)
        return any(count > tokens for count in accumulate(counts))

    def disguise(self, text: str, mark: str) -> str:
        """Breaks up the control tokens that `text` spells, for `encode_rendered`."""
        return self._control.sub(lambda control: control[0][0] + mark + control[0][1:], text)

    def encode_rendered(self, text: str, mark: str) -> list[int]:
        """A template's output, in which disguised control tokens are plain text."""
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
    def _is_byte_level(self) -> bool:
        return bool(self._tokenizer.decoder) and self._tokenizer.decoder.decode(["aĠa"]) == "a a"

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
