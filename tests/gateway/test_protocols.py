"""Both protocols, through their real clients, in front of a router whose answers the tests dictate."""

import asyncio
import json
import logging
import socket
import threading
import time
from concurrent.futures import Future, ThreadPoolExecutor

import grpc
import openai
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

from baton import Batch, BatonError, Chat, Sampling
from baton.errors import unavailable
from baton_protos.v1.inference_pb2 import GenerateRequest
from baton_protos.v1.inference_pb2_grpc import InferenceStub
from tests.support import chats
from tests.support.chats import QUESTION, TOOLS, fetch
from tests.support.clusters import refusal
from tests.support.programs import eventually

CHAT = "/v1/chat/completions"
CALLS = (
    'Hm 🙂.\n</think>\n\nLet me see.\n\n<tool_call>\n<function=weather>\n<parameter=city>\n1é"\n</parameter>\n'
    "<parameter=days>\n2\n</parameter>\n<parameter=metric>\nTrue\n</parameter>\n</function>\n</tool_call>\n"
    "<tool_call>\n<function=time>\n</function>\n</tool_call>"
)
TRACEPARENT = f"00-{'a' * 32}-{'b' * 16}-01"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return chats.write_reasoner(tmp_path_factory.mktemp("reasoner"))


@pytest.fixture(scope="module")
def shared(folder):
    with chats.scripted(folder, served_model_names=("org/first", "second"), max_streams=8) as service:
        yield service


@pytest.fixture
def service(shared):
    shared.router.script("ok")
    yield shared
    eventually(lambda: not shared.router.running and not shared.gateway.streams)


def chat(service, **options):
    return service.openai.chat.completions.create(**{"model": "second", "messages": QUESTION} | options)


def send(service, **body):
    """A request whose reply nobody reads."""
    data, connection = json.dumps({"messages": QUESTION} | body), socket.socket()
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
    connection.connect(("127.0.0.1", service.http_port))
    connection.sendall(f"POST {CHAT} HTTP/1.1\r\nHost: a\r\nContent-Length: {len(data)}\r\n\r\n{data}".encode())
    return connection


@pytest.mark.parametrize("step", [1, 2, 3, 5, 1000])
def test_reasoning_and_calls_are_the_same_on_every_path(service, step):
    service.router.script(CALLS, step)
    calls = [("weather", {"city": '1é"', "days": 2, "metric": True}), ("time", {})]
    expected = ("Hm 🙂.", "Let me see.", calls, "tool_calls", len("Hm 🙂.\n".encode()) + 1)

    options = {"model": "second", "messages": QUESTION, "tools": TOOLS}
    with service.openai.chat.completions.stream(**options, stream_options={"include_usage": True}) as stream:
        streamed = stream.get_final_completion()
    for whole in (chat(service, tools=TOOLS), streamed):
        (choice,), thought = whole.choices, whole.usage.completion_tokens_details.reasoning_tokens
        message = choice.message
        found = [(call.function.name, json.loads(call.function.arguments)) for call in message.tool_calls]
        assert (message.reasoning_content, message.content, found, choice.finish_reason, thought) == expected
        assert (message.role, len({call.id for call in message.tool_calls})) == ("assistant", 2)

    tools = [{"name": "weather", "parameters": json.dumps(chats.WEATHER)}, {"name": "time"}]
    answer = service.client.generate(Chat(messages=QUESTION, tools=tools))
    found = [(call.name, json.loads(call.arguments)) for call in answer.tool_calls]
    assert (answer.reasoning, answer.text, found, answer.finish_reason, answer.usage.reasoning_tokens) == expected


def test_an_answer_can_be_sent_back_as_it_came(service):
    service.router.script(CALLS)
    message = chat(service, tools=TOOLS).choices[0].message
    results = [{"role": "tool", "tool_call_id": call.id, "content": "Wet."} for call in message.tool_calls]
    chat(service, tools=TOOLS, messages=[*QUESTION, message, *results])
    prompt = service.client.detokenize(service.router.orders[-1].prompt)
    assert "<think>\nHm 🙂.\n</think>" in prompt and "<parameter=days>\n2\n" in prompt and "tool: Wet." in prompt


def test_without_tools_or_thinking_all_is_content(service):
    service.router.script(CALLS)
    for options in ({"reasoning_effort": "none"}, {"extra_body": {"chat_template_kwargs": {"enable_thinking": False}}}):
        (choice,) = chat(service, tools=TOOLS, tool_choice="none", **options).choices
        assert (choice.message.content, choice.message.tool_calls, choice.finish_reason) == (CALLS, None, "stop")


def test_both_protocols_place_the_same_order(service):
    settings = {"temperature": 0.5, "top_p": 0.5, "seed": 2**63 - 1, "presence_penalty": 1, "frequency_penalty": -1}
    extra = {"top_k": 3, "min_p": 0.25, "repetition_penalty": 2, "stop_token_ids": [5]}
    chat(
        service,
        **settings,
        n=2,
        max_completion_tokens=9,
        logit_bias={"7": 2},
        extra_body=extra | {"cache_salt": "salt", "structured_outputs": {"regex": "a+"}},
    )
    sampling = Sampling(**settings, **extra, max_tokens=9, logit_bias={7: 2}, regex="a+")
    service.client.complete(QUESTION, sampling, n=2, cache_salt="salt")
    orders = [(order.prompt, order.sampler, order.boundaries, order.cache_salt) for order in service.router.orders]
    assert orders[:2] == orders[2:] and len({order.id for order in service.router.orders}) == 4
    assert [sampler.seed for _, sampler, *_ in orders[:2]] == [2**63 - 1, -(2**63)]
    _, sampler, boundaries, salt = orders[0]
    assert (sampler.grammar_after, sampler.top_k, len(boundaries), salt) == (chats.THINK_END, 3, 1, "salt")


def test_one_id_follows_a_request_and_its_text_stays_out_of_the_log(service, caplog):
    caplog.set_level(logging.INFO, "baton")
    question = [{"role": "user", "content": "private"}]
    _, headers, body = fetch(service.http_port, CHAT, {"messages": question}, {"traceparent": TRACEPARENT})
    with grpc.insecure_channel(service.address) as channel:
        request = GenerateRequest(request_id="private", chat=Chat(messages=question))
        call = InferenceStub(channel).Generate(request, metadata=[("traceparent", TRACEPARENT)])
        *_, last = call
        ids = [headers["x-request-id"], dict(call.initial_metadata())["x-request-id"]]
    assert [(order.id, order.traceparent) for order in service.router.orders] == [(id, TRACEPARENT) for id in ids]
    assert (json.loads(body)["id"], last.id) == (f"chatcmpl-{ids[0]}", ids[1])

    ids.append(fetch(service.http_port, CHAT, {"messages": [{"role": "private"}]})[1]["x-request-id"])
    service.router.script("", then=KeyError(question[0]["content"]))
    status, headers, body = fetch(service.http_port, CHAT, {"messages": question})
    assert status == 500 and headers["x-request-id"] in body and "private" not in body
    eventually(lambda: all(caplog.text.count(id) == 1 for id in ids))
    assert "KeyError" in caplog.text and "private" not in caplog.text


def test_a_stream_has_openais_frames(service):
    body = {"messages": QUESTION, "stream": True, "n": 2, "stream_options": {"include_usage": True}}
    _, headers, text = fetch(service.http_port, CHAT, body)
    *events, done, nothing = text.split("\n\n")
    assert (headers["Content-Type"], done, nothing) == ("text/event-stream", "data: [DONE]", "")
    *chunks, last = (json.loads(event.removeprefix("data: ")) for event in events)
    for chunk in [*chunks, last]:
        openai.types.chat.ChatCompletionChunk.model_validate(chunk)
    assert last["choices"] == [] and last["usage"]["completion_tokens"] == 6
    assert last["usage"]["prompt_tokens"] == len(service.client.tokenize(QUESTION))
    for index in range(2):
        own = [choice for chunk in chunks for choice in chunk["choices"] if choice["index"] == index]
        assert [choice["delta"].get("role") for choice in own] == ["assistant", None, None]
        assert [choice["finish_reason"] for choice in own] == [None, None, "stop"]
    running = chat(service, stream=True, stream_options={"continuous_usage_stats": True})
    assert [chunk.usage.completion_tokens for chunk in running] == [1, 2, 3]
    openai.types.chat.ChatCompletion.model_validate_json(fetch(service.http_port, CHAT, {"messages": QUESTION})[2])


@pytest.mark.parametrize("n", [1, 3])
def test_a_failed_answer_never_looks_like_a_success(service, n):
    service.router.script("some", then=unavailable("the worker was lost"))
    with pytest.raises(openai.APIError, match="the worker was lost"):
        list(chat(service, stream=True, n=n))
    assert "[DONE]" not in fetch(service.http_port, CHAT, {"messages": QUESTION, "stream": True})[2]
    assert fetch(service.http_port, CHAT, {"messages": QUESTION, "n": n})[0] == 503
    assert refusal(list, service.client.stream("a", n=n)).code == grpc.StatusCode.UNAVAILABLE
    service.router.script("", then=BatonError(grpc.StatusCode.RESOURCE_EXHAUSTED, "the queue is full"))
    with pytest.raises(openai.RateLimitError):
        chat(service, stream=True, n=n)


@pytest.mark.parametrize("text", ["", "begun"])
@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_disconnects_cancels_its_answers(service, stream, text):
    service.router.script(text, then=Future())
    with send(service, stream=stream, n=2):
        eventually(lambda: service.router.running == 2)
    eventually(lambda: not service.router.running)


def test_streams_are_limited(service):
    service.router.script("", then=Future())
    with send(service, n=7):
        eventually(lambda: service.router.running == 7)
        assert refusal(service.client.complete, "a", n=2).code == grpc.StatusCode.RESOURCE_EXHAUSTED
        assert fetch(service.http_port, CHAT, {"messages": QUESTION, "n": 2})[0] == 429
    assert "the limit is 8" in refusal(service.client.complete, Batch(prompts=["a"] * 3), n=3).message


def test_a_client_that_does_not_read_stops_the_flow(service):
    def is_stalled():
        before = service.router.reports
        time.sleep(0.5)
        return service.router.running and service.router.reports == before

    service.router.script("a" * 4096, step=4096, then="repeat")
    with send(service, stream=True, n=2):
        eventually(is_stalled, seconds=120)
    eventually(lambda: not service.router.running)
    responses = service.client.stream("a")
    next(responses)
    eventually(is_stalled, seconds=120)
    responses.close()


def test_huge_prompts_hold_up_no_small_one(service, monkeypatch):
    vocabulary, release, waiting = service.gateway.model.vocabulary, threading.Event(), []
    encode = vocabulary.encode

    def slow_if_huge(text):
        if len(text) > 1000:
            waiting.append(text)
            release.wait(120)
        return encode(text[:10])

    monkeypatch.setattr(vocabulary, "encode", slow_if_huge)
    with ThreadPoolExecutor(7) as threads:
        huge = [threads.submit(service.client.generate, "a" * 200_000) for _ in range(7)]
        eventually(lambda: waiting and service.gateway.streams == 7)
        assert service.client.generate("a").text == "ok" and not any(future.done() for future in huge)
        release.set()


def test_models_and_tokens(service):
    assert [model.id for model in service.openai.models.list()] == ["org/first", "second"]
    assert service.openai.models.retrieve("org/first").max_model_len == service.router.max_context
    with pytest.raises(openai.NotFoundError, match="this server has org/first, second") as error:
        chat(service, model="test")
    assert (error.value.code, error.value.param) == ("model_not_found", "model")
    model = service.client.describe_model()
    assert (model.names, model.tool_parser, model.parses_reasoning) == (["org/first", "second"], "qwen", True)

    tokens = json.loads(fetch(service.http_port, "/tokenize", {"messages": QUESTION})[2])["tokens"]
    text = json.loads(fetch(service.http_port, "/detokenize", {"tokens": tokens})[2])["prompt"]
    assert text == service.client.detokenize(tokens) == "user: Rain?<|im_end|>assistant: <think>\n"
    assert tokens == service.client.tokenize(QUESTION) == service.client.tokenize(text)


IMAGE = {"type": "image_url", "image_url": {"url": "data:image/png;base64,"}}
BAD_CHATS = [
    ({"messages": []}, "messages", "at least one"),
    ({"messages": QUESTION * 10_001}, "messages", "the limit is 10000"),
    ({"messages": [{"role": "user", "content": [IMAGE]}]}, "messages[0].content[0].type", "no images"),
    ({"messages": [{"role": "user"}]}, "messages[0].content", "is required"),
    ({"messages": [*QUESTION, {"role": "system", "content": ""}]}, "messages", "Unexpected role"),
    ({"temperature": -1}, "temperature", "from 0 to 100"),
    ({"temperature": "1"}, "temperature", "must be a number"),
    ({"temperature": 10**400}, "temperature", "must fit"),
    ({"max_tokens": True}, "max_tokens", "must be an integer"),
    ({"max_tokens": 0}, "max_tokens", "at least 1"),
    ({"seed": 2**63}, "seed", "64 bits"),
    ({"n": 0}, "n", "from 1 to 128"),
    ({"n": 129}, "n", "from 1 to 128"),
    ({"stop": ["a"] * 65}, "stop", "the limit is 64"),
    ({"stop": [1]}, "stop[0]", "must be a string"),
    ({"logit_bias": {"a": 1}}, "logit_bias", "not a token id"),
    ({"top_logprobs": 2}, "top_logprobs", "needs logprobs"),
    ({"cache_salt": "a" * 257}, "cache_salt", "at most 256"),
    ({"best_of": 2}, "best_of", "not supported"),
    ({"temprature": 1}, None, "did you mean temperature?"),
    ({"tools": [{"type": "custom"}]}, "tools[0].type", "not supported"),
    ({"tool_choice": {"type": "function", "function": {"name": "f"}}}, "tool_choice", "not among the tools"),
    ({"response_format": {"type": "xml"}}, "response_format.type", "must be text"),
    ({"response_format": {"type": "json_object"}, "guided_regex": "a"}, "response_format", "only one"),
    ({"chat_template_kwargs": {"tools": []}}, "chat_template_kwargs", "cannot set"),
]


def test_bad_requests_get_openais_errors(service):
    for fields, param, message in BAD_CHATS:
        status, _, body = fetch(service.http_port, CHAT, {"messages": QUESTION} | fields)
        error = json.loads(body)["error"]
        assert (status, error["type"], error["param"]) == (400, "invalid_request_error", param), error
        assert message in error["message"]
    for body in (b"", b"{", b"[]", b"\xff", b'{"temperature": NaN}', b'{"user": "\\ud800"}', b"[" * 100_000):
        status, _, reply = fetch(service.http_port, CHAT, body)
        assert status == 400 and "the body" in json.loads(reply)["error"]["message"]
    assert "more than 2097152 values" in fetch(service.http_port, "/v1/completions", {"prompt": [1] * (1 << 21)})[2]
    assert "unknown field" in fetch(service.http_port, "/v1/completions", {"prompt": '"' + "," * (1 << 22), "a": 1})[2]
    for prompt in ("", [], [[]], [1, "a"], ["a", 1], [[1], 2], [-1], [2**40], 5):
        assert fetch(service.http_port, "/v1/completions", {"prompt": prompt})[0] == 400
    with pytest.raises(openai.BadRequestError) as error:
        chat(service, max_tokens=1 << 20)
    assert error.value.code == "context_length_exceeded"

    assert fetch(service.http_port, CHAT, b"", {"Content-Length": str(17 << 20)})[0] == 413
    assert fetch(service.http_port, CHAT, iter([b" " * (1 << 20)] * 17))[0] == 413
    for path, status in (("/v1/embeddings", 404), (CHAT, 405)):
        assert fetch(service.http_port, path)[0] == status and "error" in json.loads(fetch(service.http_port, path)[2])
    assert not service.router.orders


def test_finishing_lets_open_streams_end_and_takes_no_more(folder):
    with chats.scripted(folder) as service, grpc.insecure_channel(service.address) as channel:
        service.router.script("ok", then=(go_on := Future()))
        stream = chat(service, model="test", stream=True)
        finishing = asyncio.run_coroutine_threadsafe(service.gateway.finish(300), service.loop)
        eventually(lambda: fetch(service.http_port, "/health")[0] == 503)
        assert health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest()).status == 2  # NOT_SERVING
        assert refusal(service.client.generate, "a").code == grpc.StatusCode.UNAVAILABLE
        assert fetch(service.http_port, CHAT, {"messages": QUESTION})[0] == 503 and not finishing.done()
        go_on.set_result(None)
        finishing.result(60)
        assert list(stream)[-1].choices[0].finish_reason == "stop"
