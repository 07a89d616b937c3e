"""Structured output: which tokens a request's grammar allows next, as the masks that `Row.masks` takes.

A constraint's state follows from the tokens generated so far, so it never travels: another worker replays them.
"""

import threading
from collections.abc import Sequence
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer
from tokenizers import Tokenizer

from baton_protos.v1.snapshot_pb2 import Sampler
from baton_workers.models.batch import MASK_BITS, mask_of

_CACHED_GRAMMARS = 64
_LIMITS = LLParserLimits(verbose_errors=False)  # Or errors would quote the answer so far.
_ERROR_CHARACTERS = 500
# Each request has stop tokens of its own, so llguidance is given one that follows the real tokens and is in no mask.
_END = "<|end of a Baton grammar|>"


class GrammarError(Exception):
    """A grammar is invalid or too complex, or tokens break it."""


class _Compiled(NamedTuple):
    matcher: LLMatcher  # At its start. Requests use copies.
    rolls_back: bool
    end: int  # The id of _END.


class Grammars:
    """For one model. Any thread may use it, but compiling a grammar can take a second."""

    def __init__(self, folder: Path, vocab_size: int) -> None:
        self._path, self._vocab_size = folder / "tokenizer.json", vocab_size
        self._lock = threading.Lock()
        self._tokenizer: LLTokenizer | None = None
        self._compiled = lru_cache(_CACHED_GRAMMARS)(self._compile)

    def warm_up(self) -> None:
        """Loading the tokenizer holds the interpreter's lock, so a process that serves does it before it is ready."""
        with suppress(GrammarError):  # A request with a grammar will be told.
            self._loaded_tokenizer()

    def check(self, grammar: str) -> None:
        """Raises what `start` would for the grammar itself."""
        self._compiled(grammar)

    def start(self, sampler: Sampler, generated: Sequence[int] = ()) -> "Constraint":
        if not sampler.stop_token_ids:
            raise GrammarError("structured output needs a stop token to end the answer with")
        constraint = Constraint(self._compiled(sampler.grammar), sampler, self._vocab_size)
        constraint.advance(generated)
        return constraint

    def _loaded_tokenizer(self) -> LLTokenizer:
        with self._lock:
            if self._tokenizer is None:
                self._tokenizer = _load_tokenizer(self._path, self._vocab_size)
            return self._tokenizer

    def _compile(self, grammar: str) -> _Compiled:
        tokenizer = self._loaded_tokenizer()
        matcher = LLMatcher(tokenizer, grammar, log_level=0, limits=_LIMITS)
        first = np.unpackbits(np.frombuffer(matcher.compute_bitmask(), np.uint8), bitorder="little")
        _raise_if_failed(matcher, "the grammar cannot be used")
        # llguidance cannot undo a token in a grammar whose lexemes have `stop` or `max_tokens`.
        trial = matcher.deep_copy()
        rolls_back = trial.consume_token(int(first.argmax())) and trial.rollback(1)
        return _Compiled(matcher, rolls_back, tokenizer.eos_token)


class Constraint:
    """Where one request stands in its grammar. For one thread at a time."""

    def __init__(self, grammar: _Compiled, sampler: Sampler, vocab_size: int) -> None:
        self._matcher, self._rolls_back = grammar.matcher.deep_copy(), grammar.rolls_back
        self._awaited = sampler.grammar_after if sampler.HasField("grammar_after") else None
        self._stop_tokens = frozenset(sampler.stop_token_ids)
        self._stops = mask_of(list(self._stop_tokens), vocab_size)
        # An answer that stopped in its reasoning would have no text to fit the grammar.
        self._reasoning = mask_of(slice(vocab_size), vocab_size) & ~self._stops
        self._others = mask_of(slice(min(grammar.end, vocab_size)), vocab_size) & ~self._stops

    def masks(self, drafts: Sequence[int] = ()) -> np.ndarray:
        """For the next token, then for the one after each draft, up to a draft that is ruled out or ends the answer."""
        awaited, consumed = self._awaited, 0
        masks = [self._mask(awaited)]
        for draft in drafts if self._rolls_back else ():
            if draft in self._stop_tokens or not int(masks[-1][draft // MASK_BITS]) >> draft % MASK_BITS & 1:
                break
            if awaited is None:
                self._matcher.consume_token(draft)
                consumed += 1
            elif draft == awaited:
                awaited = None
            masks.append(self._mask(awaited))
        if consumed:
            self._matcher.rollback(consumed)
        _raise_if_failed(self._matcher, "the grammar cannot go on")
        return np.stack(masks)

    def advance(self, tokens: Sequence[int]) -> None:
        """Takes tokens that were generated, as far as one that ends the answer."""
        for token in tokens:
            if token in self._stop_tokens or token < 0:
                return
            if self._awaited is None:
                self._matcher.consume_token(token)
                _raise_if_failed(self._matcher, "the answer so far breaks its grammar")
            elif token == self._awaited:
                self._awaited = None

    def _mask(self, awaited: int | None) -> np.ndarray:
        if awaited is not None:
            return self._reasoning
        mask = np.frombuffer(self._matcher.compute_bitmask(), "<u4", len(self._others)) & self._others
        return mask | self._stops if self._matcher.is_accepting() else mask


def _load_tokenizer(path: Path, vocab_size: int) -> LLTokenizer:
    try:
        tokenizer = Tokenizer.from_file(str(path))
        tokenizer.no_padding()
        tokenizer.no_truncation()
        tokenizer.add_special_tokens([_END])
        end = tokenizer.get_vocab()[_END]
        return LLTokenizer(tokenizer.to_str(), n_vocab=max(vocab_size, end + 1), eos_token=end)
    except Exception as error:  # tokenizers raises nothing narrower.
        raise GrammarError(f"structured output cannot use this model's {path.name}: {error}") from None


def _raise_if_failed(matcher: LLMatcher, what: str) -> None:
    if matcher.is_error():
        raise GrammarError(f"{what}: {matcher.get_error().strip()[:_ERROR_CHARACTERS]}")
