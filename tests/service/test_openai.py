"""OpenAI's client and grpcurl, with real workers behind them: a hand-off, speculation and the prefix cache."""

import json
import re

import jsonschema
import pytest
import torch
import transformers

from baton import Batch, Sampling
from baton_workers.config import Speculation
from tests.support import chats, checkpoints
from tests.support.chats import QUESTION, TOOLS, WEATHER, grpcurl
from tests.support.clusters import in_process, is_idle
from tests.support.engines import prompt_of
from tests.support.programs import eventually

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # The client's word for /v1/completions.

# A random model thinks for a few dozen tokens with this, and then only its grammar keeps it from saying so again.
BRIEF = {
    "logit_bias": {str(chats.THINK_END): 4, str(checkpoints.END_OF_TEXT): -100, str(checkpoints.END_OF_TURN): -100}
}


@pytest.fixture(scope="module")
def shared(hybrid, tmp_path_factory):
    folder = chats.write_reasoner(tmp_path_factory.mktemp("reasoner"), weights=hybrid)
    with (
        in_process(folder, speculation=Speculation.parse("mtp:2")) as service,
        chats.openai_client(service.http_port) as service.openai,
    ):
        yield service


@pytest.fixture
def service(shared):
    yield shared
    eventually(lambda: is_idle(shared.client))


def chat(service, **options):
    return service.openai.chat.completions.create(**{"model": "test", "messages": QUESTION} | options)


def complete(service, prompt, **options):
    return service.openai.completions.create(model="test", prompt=prompt, **options)


def test_completions_are_the_same_streamed_whole_and_over_grpc(service):
    prompts, options = ["one", "twö"], {"n": 2, "seed": 5, "logprobs": 1, "extra_body": {"ignore_eos": True}}
    whole, texts, tokens = complete(service, prompts, **options), [""] * 4, [[] for _ in range(4)]
    for chunk in complete(service, prompts, stream=True, **options):
        texts[chunk.choices[0].index] += chunk.choices[0].text
        tokens[chunk.choices[0].index] += chunk.choices[0].logprobs.tokens
    answers = service.client.complete(Batch(prompts=prompts), Sampling(max_tokens=16, seed=5, ignore_eos=True), n=2)
    assert [choice.text for choice in whole.choices] == texts == [answer.text for answer in answers]
    assert [choice.logprobs.tokens for choice in whole.choices] == tokens and len(set(texts)) == 4
    assert (whole.usage.prompt_tokens, whole.usage.completion_tokens, whole.usage.total_tokens) == (7, 64, 71)


@pytest.mark.parametrize("max_tokens", [0, 1])
def test_echo_scores_prompts_as_transformers_does(hybrid, service, max_tokens):
    model = transformers.Qwen3_5ForConditionalGeneration.from_pretrained(hybrid, dtype=torch.float32)
    prompts = [prompt_of(1), prompt_of(70)]
    reply = complete(service, prompts, echo=True, logprobs=2, max_tokens=max_tokens, temperature=0)
    assert reply.usage.completion_tokens == 2 * max_tokens
    for prompt, choice in zip(prompts, reply.choices, strict=True):
        with torch.no_grad():
            expected = model(torch.tensor([prompt])).logits[0].log_softmax(-1)
        tokens, scores = [*prompt[1:], expected[-1].argmax()][: len(prompt) - 1 + max_tokens], choice.logprobs
        assert scores.token_logprobs[0] is None and scores.top_logprobs[0] is None
        assert scores.token_logprobs[1:] == pytest.approx(
            [expected[i, t].item() for i, t in enumerate(tokens)], abs=1e-3
        )
        best = [max(top.values()) for top in scores.top_logprobs[1:]]
        assert best == pytest.approx(expected.max(-1).values[: len(tokens)].tolist(), abs=1e-3)


def test_echo_gives_offsets_into_the_text(service):
    (letter,) = service.client.tokenize("x")
    (choice,) = complete(service, "aé b", echo=True, logprobs=0, max_tokens=2, logit_bias={letter: 100}).choices
    assert (choice.text, choice.logprobs.text_offset) == ("aé bxx", [0, 1, 1, 2, 3, 4, 5])
    assert choice.logprobs.tokens == ["a", "bytes:\\xc3", "bytes:\\xa9", " ", "b", "x", "x"]
    assert complete(service, "aé b", echo=True, max_tokens=0).choices[0].text == "aé b"


def test_chat_logprobs(service):
    options = {"max_tokens": 12, "temperature": 0, "logprobs": True, "top_logprobs": 3, "reasoning_effort": "none"}
    (choice,) = chat(service, **options).choices
    answer = service.client.generate(
        service.client.tokenize("user: Rain?<|im_end|>assistant: <think>\n\n</think>\n\n"),
        Sampling(max_tokens=12, temperature=0, logprobs=3),
    )
    entries = choice.logprobs.content
    assert [entry.logprob for entry in entries] == pytest.approx([token.logprob for token in answer.logprobs], abs=1e-4)
    assert all(len(entry.top_logprobs) == 3 and entry.top_logprobs[0].token == entry.token for entry in entries)
    spelled = bytes(byte for entry in entries for byte in entry.bytes).decode(errors="replace")
    assert spelled == service.client.detokenize(answer.token_ids) and choice.message.content == answer.text


def test_the_next_turn_of_a_chat_is_cached(service):
    messages = [{"role": "system", "content": "Be brief. " * 30}, *QUESTION]
    later = [*messages, {"role": "assistant", "content": "No."}, *QUESTION]

    def cached(messages, salt):
        usage = chat(service, messages=messages, max_tokens=2, extra_body={"cache_salt": salt}).usage
        return usage.prompt_tokens_details.cached_tokens

    assert cached(messages, "ours") == 0
    assert 256 <= cached(later, "ours") < len(service.client.tokenize(messages))
    assert cached(later, "theirs") == 0


def test_structured_output_begins_after_the_reasoning(service):
    form = {"type": "json_schema", "json_schema": {"name": "weather", "schema": WEATHER}}
    for choice in chat(service, response_format=form, n=3, seed=1, **BRIEF).choices:
        jsonschema.validate(json.loads(choice.message.content), WEATHER)
        assert choice.message.reasoning and choice.finish_reason == "stop"
    pattern = r"\d{3}-[a-f]{2,4}"
    assert re.fullmatch(pattern, complete(service, "a", extra_body={"guided_regex": pattern}).choices[0].text)
    assert service.client.generate("a", Sampling(choice=["yes", "nö"])).text in ("yes", "nö")


def test_a_named_tool_is_called_streamed_or_not(service):
    choice = {"type": "function", "function": {"name": "weather"}}
    options = {"tools": TOOLS, "tool_choice": choice, "seed": 2, **BRIEF}
    (whole,) = chat(service, **options).choices
    (call,) = whole.message.tool_calls
    jsonschema.validate(json.loads(call.function.arguments), WEATHER)
    assert (call.function.name, whole.message.content, whole.finish_reason) == ("weather", None, "tool_calls")
    pieces = [
        piece for chunk in chat(service, stream=True, **options) for piece in chunk.choices[0].delta.tool_calls or ()
    ]
    assert "".join(piece.function.arguments for piece in pieces) == call.function.arguments


def test_closing_a_stream_stops_the_worker(service):
    def generated():
        return sum(worker.generated_tokens for worker in service.client.status().workers)

    before = generated()
    with chat(service, stream=True, max_tokens=4000, extra_body={"ignore_eos": True}) as stream:
        next(stream)
    eventually(lambda: is_idle(service.client))
    assert generated() < before + 2000


def test_grpcurl(service):
    def call(method, **request):
        return grpcurl("-plaintext", "-d", json.dumps(request), service.address, method)

    request = {"prompt": "a", "sampling": {"regex": "[a-z]{6}", "seed": 1}}
    (answer,) = json.loads(call("baton.v1.Inference/Complete", **request).stdout)["answers"]
    streamed = call("baton.v1.Inference/Generate", **request).stdout
    assert "".join(re.findall(r'"text": "(\w+)"', streamed)) == answer["text"] and len(answer["text"]) == 6
    assert json.loads(call("baton.v1.Inference/Tokenize", prompt="<think>").stdout) == {"ids": [chats.THINK]}
    assert json.loads(call("baton.v1.Inference/DescribeModel").stdout)["names"] == ["test"]
    assert "SERVING" in call("grpc.health.v1.Health/Check").stdout
    assert "InvalidArgument" in call("baton.v1.Inference/Generate", prompt="a", n=-1).stderr
