import json

import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models, normalizers

from baton.errors import BatonError
from baton.gateway.answer import Answer
from baton.gateway.detokenizer import Detokenizer
from baton.gateway.served_model import ServedModel
from baton.gateway.template import ChatTemplate
from baton.gateway.vocabulary import Vocabulary
from baton_protos.v1.inference_pb2 import GenerateRequest, Sampling
from baton_protos.v1.worker_pb2 import Progress
from tests.support import checkpoints


@pytest.fixture(scope="module")
def vocabulary(hybrid):
    return Vocabulary(hybrid)


@pytest.fixture
def folder(tmp_path):
    checkpoints.write_tokenizer(tmp_path)
    (tmp_path / "config.json").write_text(
        json.dumps({"eos_token_id": 1, "text_config": {"vocab_size": 300, "eos_token_id": 2}})
    )
    return tmp_path


def streamed(vocabulary, tokens, step, **sampling):
    answer, responses = Answer(GenerateRequest(sampling=Sampling(**sampling)), [40], vocabulary), []
    for start in range(0, len(tokens), step):
        end = Progress.LENGTH if start + step >= len(tokens) else Progress.RUNNING
        responses.append(answer.add(Progress(token_ids=tokens[start : start + step], end=end)))
        if responses[-1].finish_reason:
            return responses


@given(st.text("aé漢🙂 \n", min_size=1), st.integers(1, 5))
def test_no_character_is_split(vocabulary, text, step):
    pieces = [response.text for response in streamed(vocabulary, vocabulary.encode(text), step)]
    assert "".join(pieces) == text


@given(st.lists(st.integers(0, checkpoints.VOCAB - 1), min_size=1), st.integers(1, 5))
def test_any_tokens_stream_to_what_they_decode_to(vocabulary, tokens, step):
    assert "".join(response.text for response in streamed(vocabulary, tokens, step)) == vocabulary.decode(tokens)


@given(
    st.text("ab🙂", min_size=1),
    st.lists(st.text("ab🙂", min_size=1, max_size=4), min_size=1, max_size=3),
    st.integers(1, 5),
)
def test_the_first_stop_string_ends_the_text_however_tokens_are_grouped(vocabulary, text, stops, step):
    responses = streamed(vocabulary, vocabulary.encode(text), step, stop=stops)
    read = next((text[:n] for n in range(len(text) + 1) if any(stop in text[:n] for stop in stops)), None)
    expected = text if read is None else read[: min(read.find(stop) for stop in stops if stop in read)]
    assert "".join(response.text for response in responses) == expected
    assert responses[-1].finish_reason == ("length" if read is None else "stop")
    assert responses[-1].usage.completion_tokens == len((read or text).encode())


def test_stop_strings_wait_for_min_tokens(vocabulary):
    responses = streamed(vocabulary, vocabulary.encode("a. b. c. d"), 3, stop=["."], min_tokens=5)
    assert "".join(response.text for response in responses) == "a. b. c"


def test_a_sentencepiece_tokenizer_keeps_its_spaces():
    pieces = ["▁a", "▁b", "▁", "a", "b", *(f"<0x{byte:02X}>" for byte in range(256))]
    tokenizer = Tokenizer(
        models.BPE({p: i for i, p in enumerate(pieces)}, [("▁", "a"), ("▁", "b")], byte_fallback=True)
    )
    tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    tokenizer.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    )
    first, *rest = tokenizer.encode("a b é🙂 a").ids
    detokenizer = Detokenizer(tokenizer.decode, [first])
    assert "".join(detokenizer.add([token]) for token in rest) == " b é🙂 a"


@pytest.mark.parametrize(
    "source",
    [
        "{{ messages.__class__.__mro__ }}",
        "{{ raise_exception.__globals__['re'] }}",
        "{{ messages.append(1) }}",
        "{% include 'tokenizer.json' %}",
        "{{ range(10 ** 9) | list }}",
        "{% macro again() %}{{ again() }}{% endmacro %}{{ again() }}",
    ],
)
def test_a_template_cannot_reach_python_or_files_or_run_away(source):
    with pytest.raises(BatonError, match="chat template refused"):
        ChatTemplate(source, {}).render([])


def test_a_huge_text_is_judged_by_its_start(vocabulary, monkeypatch):
    assert not vocabulary.is_surely_longer("<|endoftext|>" * 20_000, 20_000)
    read, encode = [], vocabulary.encode
    monkeypatch.setattr(vocabulary, "encode", lambda text: read.append(len(text)) or encode(text))
    assert vocabulary.is_surely_longer("a" * 1_000_000, 100_000) and 0 < sum(read) < 200_000


def test_a_tokens_bytes_join_up_to_its_text(vocabulary):
    text = "a é\n🙂\x00<|im_end|>"
    assert b"".join(map(vocabulary.token_bytes, vocabulary.encode(text))) == text.encode()


@pytest.mark.parametrize("listed", [False, True])
def test_a_template_in_the_tokenizer_config(folder, listed):
    source = "{{ bos_token }}{% generation %}{{ messages | tojson }}{% endgeneration %}"
    (folder / "chat_template.jinja").unlink()
    template = [{"name": "tools", "template": ""}, {"name": "default", "template": source}] if listed else source
    (folder / "tokenizer_config.json").write_text(
        json.dumps({"chat_template": template, "bos_token": {"content": "<s>"}})
    )
    assert Vocabulary(folder).template.render([{"content": "<é>"}]) == '<s>[{"content": "<é>"}]'


def test_stop_tokens_and_defaults_come_from_every_file(folder):
    (folder / "generation_config.json").write_text(
        json.dumps({"eos_token_id": [3, 4], "temperature": 0.6, "top_k": 20})
    )
    model = ServedModel.read("model", folder)
    assert model.stop_tokens == {1, 2, 3, 4, checkpoints.END_OF_TURN}
    assert model.defaults == Sampling(temperature=0.6, top_p=1, top_k=20, min_p=0, repetition_penalty=1)
