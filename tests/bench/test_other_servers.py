"""Servers that are not Baton: their streams, what they refuse, and how the load treats one that stalls or fails."""

import asyncio
import json
import signal
from functools import partial

import pytest
from aiohttp import test_utils, web

from baton.bench.events import EventReader
from baton.bench.over_http import HttpServer
from baton.bench.run import run
from baton.bench.server import Failure
from baton.bench.summary import Targets
from baton.bench.workload import Workload, arrivals
from baton_workers.errors import SetupError

ROLE = {"choices": [{"delta": {"role": "assistant", "content": ""}}]}
END = {"choices": [{"delta": {}, "finish_reason": "length"}]}


def said(text, **choice):
    return {"choices": [{"delta": {"content": text}} | choice]}


def usage(count, prompt=9):
    return {"usage": {"prompt_tokens": prompt, "completion_tokens": count}}


def encoded(*events):
    return "".join(f"data: {json.dumps(event, ensure_ascii=False)}\r\n\r\n" for event in events).encode()


def read(*events):
    """Event n arrives at time n, a byte at a time."""
    reader = EventReader()
    for now, event in enumerate(events):
        for byte in encoded(event):
            reader.feed(bytes([byte]), now)
    return reader.finish(len(events))


@pytest.mark.parametrize(
    ("events", "counts", "estimated"),
    [
        ([ROLE | usage(0), said("é") | usage(1), said("") | usage(4), END | usage(4)], [1, 3], False),
        ([ROLE, said("é", token_ids=[1]), said("", token_ids=[2, 3, 4]), END, usage(4)], [1, 3], False),
        ([ROLE, said("a"), said("b"), END, usage(2)], [1, 1], False),
        ([ROLE, said("a"), said("b"), END | usage(5)], [3, 2], True),
        ([ROLE, said("a"), said("b"), END], [1, 1], True),
    ],
    ids=["running counts", "token ids", "a token each", "only a total", "no usage"],
)
def test_tokens_are_counted_by_the_best_that_a_stream_offers(events, counts, estimated):
    answer = read(*events)
    assert (answer.times, answer.counts, answer.counts_estimated) == ([1, 2], counts, estimated)


@pytest.mark.parametrize(
    ("events", "complaint"),
    [
        ([said("a")], "ended before the answer did"),
        ([said("a"), {"error": {"message": "out of\n\x1b[2Jmemory"}}, END], r"^out of \[2Jmemory"),
        ([said("a"), {"choices": 3}, END], "not one of OpenAI's events"),
        ([ROLE, END], "no tokens"),
    ],
)
def test_a_broken_stream_is_no_success(events, complaint):
    with pytest.raises(Failure, match=complaint):
        read(*events)


def bench(workload, answering, model=None):
    """Against a server of chats that has only OpenAI's own fields. `answering` is awaited in each measured request."""

    async def models(request):
        return web.json_response({"data": [{"id": "plain"}]})

    async def chat(request):
        body = await request.json()
        if "ignore_eos" in body:
            return web.json_response({"error": {"message": "unknown field"}}, status=400)
        if body["max_tokens"] == workload.output_tokens:
            await answering(body)
        words = sum(len(message["content"].split()) for message in body["messages"])
        return web.Response(body=encoded(ROLE, said("a"), said("b"), END, usage(2, prompt=2 * words + 7)))

    async def main():
        application = web.Application()
        application.add_routes([web.get("/v1/models", models), web.post("/v1/chat/completions", chat)])
        async with test_utils.TestServer(application, host="127.0.0.1") as server:
            connect = partial(HttpServer, str(server.make_url("/")), model, None, None)
            return await run(connect, workload, [], Targets(1e9, 1e9), timeout=120)

    return asyncio.run(main())[0]


def test_arrivals_do_not_wait_for_a_stalled_server():
    everyone = asyncio.Barrier(120)  # More than the 100 connections that aiohttp allows by default.
    report = bench(Workload(120, rate=2000, seed=3), lambda _: everyone.wait())
    assert report["requests"]["succeeded"] == 120
    assert all(row["due"] == due for row, due in zip(report["records"], arrivals(2000, 3), strict=False))


def test_a_plain_server_gets_chats_of_the_right_length_and_no_more_than_the_concurrency():
    three = asyncio.Barrier(3)
    report = bench(Workload(6, concurrency=3, prompt_tokens=40), lambda _: three.wait())
    rows = report["records"]
    assert report["workload"]["prompts"] == "chat" and {row["prompt_tokens"] for row in rows} == {47}
    assert max(sum(other["due"] <= row["due"] < other["ended"] for other in rows) for row in rows) == 3
    assert report["tokens"]["cached_share"] is None
    assert "refused vLLM's fields" in report["warnings"][0] and "6 of the answers had fewer" in report["warnings"][1]


def test_a_failed_turn_ends_its_conversation():
    async def refuse_second_turns(body):
        if len(body["messages"]) > 1:
            assert body["messages"][1] == {"role": "assistant", "content": "ab"}
            raise web.HTTPTooManyRequests(text='{"detail": "busy"}')

    report = bench(Workload(6, concurrency=1, turns=3, think_seconds=0.01), refuse_second_turns)
    assert report["requests"] == {"succeeded": 2, "failed": 2, "abandoned": 2}
    assert [(error["kind"], error["example"][-4:]) for error in report["errors"]] == [("HTTP 429", "busy")]
    assert report["records"][1]["due"] == report["records"][0]["ended"] + 0.01


def test_ctrl_c_keeps_what_was_measured():
    asked = []

    async def interrupt_the_third(body):
        asked.append(body)
        if len(asked) == 3:
            signal.raise_signal(signal.SIGINT)
            await asyncio.Event().wait()

    report = bench(Workload(9, concurrency=1), interrupt_the_third)
    assert report["interrupted"] and [row["error"] for row in report["records"]] == [None, None, "INTERRUPTED"]


def test_an_unknown_model_is_refused_before_the_run():
    with pytest.raises(SetupError, match="has no model other; it has plain"):
        bench(Workload(1, concurrency=1), None, model="other")
