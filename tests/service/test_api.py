"""The gRPC API, with real workers and a real store behind it."""

import asyncio
import math
import urllib.request

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import ProtoReflectionDescriptorDatabase

from baton import AsyncClient, Sampling
from baton_protos.v1.inference_pb2 import Chat, GenerateRequest, Message, Tokens
from baton_protos.v1.inference_pb2_grpc import InferenceStub
from tests.support import checkpoints
from tests.support.clusters import in_process, is_idle, refusal
from tests.support.engines import prompt_of, sampler
from tests.support.oracle import oracle_for
from tests.support.programs import eventually


@pytest.fixture(scope="module")
def service(hybrid):
    with in_process(hybrid) as service:
        yield service


@pytest.fixture
def client(service):
    yield service.client
    eventually(lambda: is_idle(service.client))


@pytest.fixture
def channel(service):
    with grpc.insecure_channel(service.address) as channel:
        yield channel


def greedy(max_tokens=10, **settings):
    return Sampling(**{"max_tokens": max_tokens, "temperature": 0, "ignore_eos": True} | settings)


def test_only_the_last_message_has_the_summary(hybrid, client, channel):
    request = GenerateRequest(request_id="%s\n{0}", tokens=Tokens(ids=prompt_of(70)), sampling=greedy(logprobs=2))
    *earlier, last = InferenceStub(channel).Generate(request)
    assert not any(r.finish_reason or r.HasField("usage") or r.HasField("route") for r in earlier)
    assert all(r.request_id == request.request_id and len(r.logprobs) == len(r.token_ids) for r in [*earlier, last])
    assert (last.finish_reason, last.usage.prompt_tokens, last.usage.completion_tokens) == ("length", 70, 10)
    assert (last.route.prefill_worker, last.route.decode_workers) == ("prefill-0", ["decode-1"])
    assert last.route.handoff_bytes == sum(last.route.handoff_bytes_by_kind.values()) > 0
    oracle_for(hybrid).check(prompt_of(70), [token for r in [*earlier, last] for token in r.token_ids])


def test_every_option_reaches_the_sampler(hybrid, client):
    settings = {
        "temperature": 1.25, "top_p": 0.875, "top_k": 60, "min_p": 0.03125, "seed": -5, "min_tokens": 30,
        "repetition_penalty": 1.5, "presence_penalty": -1, "frequency_penalty": 0.25,
        "logit_bias": {8: 2, 9: 100}, "stop_token_ids": [9],
    }  # fmt: skip
    answer = client.generate(prompt_of(20), greedy(40, **settings))
    assert (len(answer.token_ids), answer.finish_reason) == (31, "stop")
    oracle_for(hybrid).check(prompt_of(20), list(answer.token_ids), sampler(40, **settings))


def test_unseeded_answers_differ(client):
    assert len({tuple(client.generate("a", greedy(temperature=2)).token_ids) for _ in range(3)}) == 3


@pytest.mark.parametrize("token", [checkpoints.END_OF_TEXT, checkpoints.END_OF_TURN])
def test_the_first_token_may_stop_the_answer(client, token):
    stopped = client.generate([{"role": "user", "content": "hi"}], greedy(ignore_eos=False, logit_bias={token: 100}))
    assert (stopped.token_ids, stopped.text, stopped.finish_reason) == ([token], "", "stop")
    assert (stopped.route.decode_workers, stopped.route.handoff_bytes) == ([], 0)
    assert client.generate("hi", greedy(logit_bias={token: 100})).token_ids == [token] * 10


def test_a_stop_string_ends_the_work(client):
    letters = {"temperature": 1, "seed": 3, "logit_bias": dict.fromkeys(range(64, 90), 100)}
    whole, before = client.generate("a", greedy(40, **letters)), client.status().workers[1].generated_tokens
    for start in (0, 20):
        stop = whole.text[start : start + 1 + start // 5]
        answer = client.generate("a", greedy(4000, stop=[stop], **letters))
        assert (answer.text, answer.finish_reason) == (whole.text[: whole.text.index(stop)], "stop")
        assert answer.token_ids == whole.token_ids[: len(answer.text) + len(stop)]
    eventually(lambda: is_idle(client))
    assert client.status().workers[1].generated_tokens < before + 2000


def test_with_no_max_tokens_the_answer_fills_the_context(client):
    answer = client.generate(prompt_of(checkpoints.CONTEXT - 3), Sampling(ignore_eos=True))
    assert (answer.usage.completion_tokens, answer.finish_reason) == (3, "length")


BAD_SETTINGS = [
    *(
        {name: value}
        for name in ("temperature", "top_p", "min_p", "repetition_penalty")
        for value in (math.nan, -1, math.inf)
    ),
    {"max_tokens": 0},
    {"max_tokens": checkpoints.CONTEXT},
    {"min_tokens": 11},
    {"top_p": 0},
    {"top_k": -1},
    {"presence_penalty": 3},
    {"frequency_penalty": math.nan},
    {"logprobs": 21},
    {"logit_bias": {1: math.nan}},
    {"logit_bias": {checkpoints.VOCAB: 1}},
    {"stop": [""]},
    {"stop": ["a"] * 65},
    {"stop_token_ids": [-1]},
]
BAD_INPUTS = [
    ({}, "one of prompt, tokens and chat"),
    ({"prompt": ""}, "prompt is empty"),
    ({"tokens": Tokens()}, "tokens is empty"),
    ({"chat": Chat()}, "chat is empty"),
    ({"tokens": Tokens(ids=[1, 300])}, "300, which is outside the vocabulary (0 to 299)"),
    ({"tokens": Tokens(ids=[-1])}, "outside the vocabulary"),
    ({"tokens": Tokens(ids=[1] * 4096)}, "the context holds 4096"),
    ({"prompt": "a" * 5000}, "the context holds 4096"),
    ({"prompt": "a" * 10**7}, "too many for the context"),
    ({"chat": Chat(messages=[Message(content="a")])}, "messages[0].role is empty"),
    ({"chat": Chat(messages=[Message(role="narrator")])}, "Unknown role."),
    ({"prompt": "a", "request_id": "a" * 257}, "request_id must have at most 256"),
]


def test_bad_requests_get_a_clear_status_while_another_stream_goes_on(hybrid, client, channel):
    bystander = client.stream(prompt_of(5), greedy(400))
    tokens = list(next(bystander).token_ids)
    for settings in BAD_SETTINGS:
        error = refusal(client.generate, "a", greedy(**settings))
        assert error.code == grpc.StatusCode.INVALID_ARGUMENT and f"sampling.{next(iter(settings))}" in error.message
    for fields, message in [*BAD_INPUTS, ({"prompt": "a" * (17 << 20)}, "larger than max")]:
        with pytest.raises(grpc.RpcError) as error:
            list(InferenceStub(channel).Generate(GenerateRequest(**fields)))
        assert message in error.value.details()
        assert error.value.code().name == ("RESOURCE_EXHAUSTED" if "larger" in message else "INVALID_ARGUMENT")
    tokens += [token for response in bystander for token in response.token_ids]
    assert len(tokens) == 400
    oracle_for(hybrid).check(prompt_of(5), tokens)


def test_deadlines_and_cancellation_leave_nothing_behind(service, client):
    async def impatient(asynchronous, index):
        request = asynchronous.generate(prompt_of(30), greedy(4000), timeout=index / 400 if index % 2 else None)
        return await asyncio.wait_for(request, 60 if index % 2 else index / 400)

    async def crowd():
        async with AsyncClient(service.address) as asynchronous:
            return await asyncio.gather(*(impatient(asynchronous, i) for i in range(160)), return_exceptions=True)

    outcomes = asyncio.run(crowd())
    assert all(isinstance(outcome, TimeoutError) for outcome in outcomes[::2])
    assert {outcome.code for outcome in outcomes[1::2]} == {grpc.StatusCode.DEADLINE_EXCEEDED}
    eventually(lambda: is_idle(client))
    counts = [worker.generated_tokens for worker in client.status().workers]
    client.generate("a", greedy(3))
    assert [worker.generated_tokens for worker in client.status().workers] == [counts[0] + 1, counts[1] + 2]


def test_many_streams_at_once(hybrid, service, client):
    async def crowd():
        async with AsyncClient(service.address) as asynchronous:
            assert (await asynchronous.status()).ready
            return await asyncio.gather(*(asynchronous.generate(prompt_of(n), greedy(6)) for n in range(1, 50)))

    for length, answer in enumerate(asyncio.run(crowd()), 1):
        assert answer.route.handoff_bytes
        oracle_for(hybrid).check(prompt_of(length), list(answer.token_ids))


def test_health_and_reflection(service, channel):
    assert health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest()).status == 1  # SERVING
    assert urllib.request.urlopen(f"http://127.0.0.1:{service.http_port}/health").status == 200
    database = ProtoReflectionDescriptorDatabase(channel)
    assert {"baton.v1.Inference", "grpc.health.v1.Health"} <= set(database.get_services())
    assert database.FindFileContainingSymbol("baton.v1.Inference").package == "baton.v1"
