import json
import re

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from llguidance import LLMatcher
from tokenizers import Tokenizer

from baton_workers.checkpoint.locate import DEMO_FOLDER
from baton_workers.engine.grammar import GrammarError, Grammars
from tests.support.engines import sampler

TOKENIZER = Tokenizer.from_file(str(DEMO_FOLDER / "tokenizer.json"))
VOCAB = TOKENIZER.get_vocab_size() + 37  # Real checkpoints have ids with no text.
END_OF_TEXT, NO_TEXT = TOKENIZER.token_to_id("<|endoftext|>"), VOCAB - 1
GRAMMARS = Grammars(DEMO_FOLDER, VOCAB)
SCHEMA = {
    "type": "object",
    "properties": {"name": {"type": "string", "maxLength": 8}, "ok": {"type": "boolean"}},
    "required": ["name", "ok"],
    "additionalProperties": False,
}
JSON = LLMatcher.grammar_from_json_schema(SCHEMA, {"whitespace_flexible": False})
DIGITS = LLMatcher.grammar_from_regex("[0-9]{2,3}")


def start(grammar, generated=(), stop_token_ids=(END_OF_TEXT,), **fields):
    return GRAMMARS.start(sampler(grammar=grammar, stop_token_ids=stop_token_ids, **fields), generated)


def ids(text):
    return [TOKENIZER.encode(character).ids[0] for character in text]


def allowed(mask):
    assert mask.dtype == np.uint32 and len(mask) == -(-VOCAB // 32)
    return {token for token in range(32 * len(mask)) if int(mask[token // 32]) >> token % 32 & 1}


def test_a_mask_allows_the_tokens_that_a_regular_expression_does():
    expected = {token for token in range(VOCAB) if re.fullmatch("[a-f!]{1,3}", TOKENIZER.decode([token]))}
    assert allowed(start(LLMatcher.grammar_from_regex("[a-f!]{1,3}")).masks()[0]) == expected


def test_stop_tokens_are_allowed_exactly_when_the_grammar_may_end():
    stops = {*ids("7"), NO_TEXT}
    masks = [allowed(mask) for mask in start(DIGITS, stop_token_ids=stops).masks(ids("123"))]
    assert [mask & stops for mask in masks] == [set(), set(), stops, stops]
    assert masks[3] == stops


@pytest.mark.parametrize(("drafts", "rows"), [(ids("1a2"), 2), ([*ids("12"), END_OF_TEXT, 5], 3), ([NO_TEXT], 1)])
def test_masks_end_at_a_draft_that_is_ruled_out_or_stops(drafts, rows):
    assert len(start(DIGITS).masks(drafts)) == rows


def test_the_grammar_binds_only_after_the_reasoning():
    constraint = start(DIGITS, ids("abc"), grammar_after=NO_TEXT)
    masks = constraint.masks([*ids("x"), NO_TEXT, *ids("1x")])
    assert allowed(masks[0]) == allowed(masks[1]) == set(range(VOCAB)) - {END_OF_TEXT}
    np.testing.assert_array_equal(masks[2:], start(DIGITS).masks(ids("1")))
    np.testing.assert_array_equal(constraint.masks(), masks[:1])
    constraint.advance([NO_TEXT, *ids("1")])
    np.testing.assert_array_equal(constraint.masks(), masks[3:])


def test_a_grammar_may_name_a_special_token():
    special = max(TOKENIZER.get_added_tokens_decoder().keys() - {END_OF_TEXT})
    masks = start(f'start: <[{special}]> "a"').masks([special, *ids("a")])
    assert [allowed(mask) for mask in masks] == [{special}, {*ids("a")}, {END_OF_TEXT}]


def test_a_grammar_that_cannot_roll_back_verifies_no_drafts():
    constraint = start('start: text "."\ntext[stop="x"]: /[a-z]*/')
    assert len(constraint.masks(ids("ab"))) == 1
    constraint.advance(ids("ab"))


@settings(max_examples=15)
@given(st.integers(0, 2**32))
def test_any_walk_gives_valid_json_and_neither_drafts_nor_replay_change_a_mask(seed):
    random, constraint, answer, masks = np.random.default_rng(seed), start(JSON), [], []
    while END_OF_TEXT not in answer:
        masks.append(constraint.masks()[0])
        answer.append(int(random.choice(sorted(allowed(masks[-1])))))
        constraint.advance(answer[-1:])
    value = json.loads(TOKENIZER.decode(answer))
    assert value.keys() == {"name", "ok"} and len(value["name"]) <= 8 and isinstance(value["ok"], bool)

    speculating = start(JSON)
    for index, token in enumerate(answer):
        np.testing.assert_array_equal(speculating.masks(answer[index : index + 3]), masks[index : index + 4])
        np.testing.assert_array_equal(start(JSON, answer[:index]).masks()[0], masks[index])
        speculating.advance([token])


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (lambda folder: GRAMMARS.check("start: missing"), "cannot be used.*missing"),
        (lambda folder: start(LLMatcher.grammar_from_regex("(")), "cannot be used"),
        (lambda folder: start(DIGITS, ids("1a")), "breaks its grammar"),
        (lambda folder: start(DIGITS, stop_token_ids=()), "needs a stop token"),
        (lambda folder: Grammars(folder, VOCAB).check(DIGITS), "tokenizer.json"),
    ],
)
def test_errors_name_their_cause(tmp_path, attempt, message):
    with pytest.raises(GrammarError, match=message):
        attempt(tmp_path)
