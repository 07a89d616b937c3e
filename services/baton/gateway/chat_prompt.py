"""A conversation's tokens, and the places in them where a later prompt is likely to part from this one."""

import secrets
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from baton.errors import BatonError
from baton.gateway.conversation import Conversation, Turn
from baton.gateway.template import ChatTemplate
from baton.gateway.vocabulary import Vocabulary


class ChatPrompt:
    """Only the template makes control tokens. One spelled out in the request stays text, and forges no turn."""

    def __init__(self, conversation: Conversation, template: ChatTemplate, vocabulary: Vocabulary) -> None:
        self._template, self._vocabulary, self._mark = template, vocabulary, secrets.token_hex(8)
        parts = (conversation.messages, conversation.tools, conversation.variables)
        self._conversation = Conversation(*map(self._disguised, parts))
        self._text = self._render(self._conversation.messages)
        self.header = self._header()  # What the template puts after the last message, to begin the answer.

    @property
    def text(self) -> str:
        return self._text.replace(self._mark, "")

    def tokens(self) -> list[int]:
        return self._encode(self._text)

    def boundaries(self, tokens: list[int]) -> list[int]:
        """After the instructions and tools; and before the header, which the next turn's prompt will write anew."""
        header = self._encode(self.header)
        # If the header's first token has merged with the text before it, that token is not shared either.
        last_message = len(tokens) - len(header) - (tokens[len(tokens) - len(header) :] != header)
        return sorted({length for length in (self._shared_opening(tokens), last_message) if length > 0})

    def _header(self) -> str:
        """Found with a chat of one short message, so that a long one is rendered only once."""
        probe = [{"role": "user", "content": self._mark}]
        with suppress(BatonError):
            started, unstarted = self._render(probe), self._render(probe, start_answer=False)
            header = started[_common_length(started, unstarted) :]
            if self._text.endswith(header):
                return header
        return ""

    def _shared_opening(self, tokens: list[int]) -> int:
        """How many tokens a chat with the same instructions and tools, but another question, begins with."""
        opening, question = self._conversation.opening, secrets.token_hex(8)
        if not opening and not self._conversation.tools:
            return 0
        try:
            other = self._render([*opening, {"role": "user", "content": question}])
        except BatonError:
            return 0
        shared = self._text[: _common_length(self._text, other.partition(question)[0])]
        return _common_length(tokens, self._encode(shared)[:-1])  # The last token may merge with a question.

    def _render(self, messages: list[Turn], start_answer: bool = True) -> str:
        return self._template.render(messages, self._conversation.tools, self._conversation.variables, start_answer)

    def _encode(self, text: str) -> list[int]:
        return self._vocabulary.encode_rendered(text, self._mark)

    def _disguised(self, value: Any) -> Any:
        if isinstance(value, str):
            return self._vocabulary.disguise(value, self._mark)
        if isinstance(value, dict):
            return {self._disguised(key): self._disguised(member) for key, member in value.items()}
        return [self._disguised(member) for member in value] if isinstance(value, list) else value


def _common_length(first: Sequence[object], second: Sequence[object]) -> int:
    differences = (index for index, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    return next(differences, min(len(first), len(second)))
