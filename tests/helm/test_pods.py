"""The CPU example's pods, run as local processes. The tests share them, and each leaves them able to serve."""

import json
import math
import re
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from types import SimpleNamespace

import pytest

from tests.support import programs
from tests.support.charts import MONITORED, dashboard_queries, render
from tests.support.clusters import baton
from tests.support.pods import network
from tests.support.prometheus import scraping

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1200)]

eventually = partial(programs.eventually, seconds=300, interval=1)
PODS = {
    "redis": "redis",
    "ray_redis": "ray-redis",
    "store_0": "store",
    "head": "head",
    "prefill": "prefill-cpu",
    "decode": "decode-cpu",
    "first": "gateway",
    "second": "gateway",
}
LONG = 600  # Tokens of an answer that outlasts the start of `baton drain`.
PROMPT = "def read_config(path):\n    with open(path) as file:\n        return json.load(file)\n\n" * 12


@contextmanager
def release():
    programs.require("redis-server", "`apt-get install redis-server`")
    chart = render("cpu", **MONITORED, serve={"speculate": "mtp:2"}, store={"persistence": {"enabled": True}})
    with network(chart) as net:
        pods = {}
        for name, kind in PODS.items():
            # One at a time: a Ray node crashes if its agent takes 15 seconds to start.
            pods[name] = net.start(kind, f"baton-{name.replace('_', '-')}")
            pods[name].wait_for("startup")
        for pod in pods.values():
            pod.wait_until_ready()
        yield SimpleNamespace(net=net, **pods)


@pytest.fixture(scope="module")
def pods():
    with release() as pods:
        yield pods


def completion(pods, gateway, max_tokens=20, **more):
    """The arguments of curl."""
    body = {"model": "demo", "prompt": PROMPT, "max_tokens": max_tokens, "seed": 1, "ignore_eos": True} | more
    flags = "--oauth2-bearer", pods.net.secrets["api-keys"], "--json", json.dumps(body)
    return f"http://{gateway.address}:8000/v1/completions", *flags


def answer(pods, gateway):
    result = pods.net.curl(*completion(pods, gateway))
    assert result.returncode == 0, result.stdout + result.stderr
    return json.loads(result.stdout)["choices"][0]["text"]


def status(pods):
    flags = "--json", "--server", f"{pods.second.address}:50051"
    return json.loads(
        baton("status", *flags, within=pods.net.within, BATON_API_KEY=pods.net.secrets["api-keys"]).stdout
    )


def workers(pods):
    return {(worker["id"], worker["pid"], worker["state"]) for worker in status(pods)["workers"]}


def test_helm_test_generates_through_them(pods):
    test = pods.net.start("test", "baton-test")
    assert test.process.wait(timeout=300) == 0, test.log
    assert "prefill-cpu-0 → state store → decode-cpu-0" in test.log
    assert answer(pods, pods.first) == answer(pods, pods.second) != ""
    store = status(pods)["store"]
    assert (store["catalog"], store["catalog_away"], store["disk_budget_bytes"]) == ("redis", False, 90 << 30)


def test_the_keys_are_in_force(pods):
    actors = f"http://{pods.head.address}:8265/api/v0/actors"
    for url in (f"http://{pods.first.address}:8000/metrics", f"http://{pods.first.address}:8000/v1/models", actors):
        assert "401" in pods.net.curl(url).stderr
    assert "decode-cpu-0" in pods.net.curl(actors, "--oauth2-bearer", pods.net.secrets["ray-token"]).stdout
    for redis in (pods.redis, pods.ray_redis):
        assert "NOAUTH" in redis.execute("env", "-u", "REDISCLI_AUTH", "redis-cli", "ping").stdout


def test_prometheus_has_all_that_the_dashboard_and_the_alerts_ask_for(pods):
    gateways = [pods.first, pods.second]
    with scraping(pods.net, gateways, [*gateways, pods.head, pods.prefill, pods.decode]) as prometheus:

        def counted(name):
            return [sum(prometheus.query(f"{prefix}_{name}").values()) for prefix in ("baton", "ray_baton")]

        eventually(lambda: counted("ready") == [2, 2] and counted("worker_total_slots")[1])
        before, _ = counted("completion_tokens_total")
        with ThreadPoolExecutor(8) as clients:
            assert all(clients.map(partial(answer, pods), gateways * 4))
        eventually(lambda: counted("completion_tokens_total") == [before + 8 * 20] * 2)

        rules = prometheus.get("rules")["groups"][0]["rules"]
        assert {rule["health"] for rule in rules} == {"ok"}
        assert not [rule for rule in rules if rule["state"] != "inactive" and "Slow" not in rule["name"]]
        queries = [rule["query"] for rule in rules]
        for prefix in ("baton", "ray_baton"):
            for panel, query in dashboard_queries(prefix).items():
                assert any(map(math.isfinite, prometheus.query(query).values())), (prefix, panel)
                queries.append(query)
            states = prometheus.query(dashboard_queries(prefix)["Workers by state", "{{role}} {{state}}"])
            assert states == {"prefill ready": 1, "decode ready": 1}  # Though two gateways see each.
        names = set(prometheus.get("label/__name__/values"))
        assert set(re.findall(r"(\w+)\{", " ".join(queries))) <= names
        ours = {name for name in names if name.startswith("baton_")}
        assert {name.removeprefix("ray_") for name in names if name.startswith("ray_baton_")} == ours
        assert len(prometheus.query("ray_baton_worker_total_slots")) == 2


def test_the_workers_outlive_a_gateway_and_the_head(pods):
    before, text = workers(pods), answer(pods, pods.second)
    pods.first.kill()
    pods.head.kill()
    for pod in (pods.prefill, pods.decode, pods.second):
        assert pod.passes("liveness") and pod.passes("readiness"), pod.name
    assert answer(pods, pods.second) == text

    pods.head = pods.net.start("head", "baton-head-again")
    pods.head.wait_until_ready()
    pods.first = pods.net.start("gateway", "baton-first-again")
    pods.first.wait_until_ready()
    assert answer(pods, pods.first) == text and workers(pods) == before


def test_stopping_pods_lose_no_token(pods):
    def stream():
        url, *flags = completion(pods, pods.first, max_tokens=LONG, stream=True, stream_options={"include_usage": True})
        command = [*pods.net.within, "curl", "--silent", "--no-buffer", "--noproxy", "*", *flags, url]
        return subprocess.Popen(command, stdout=subprocess.PIPE, text=True)

    def tokens(client):
        *_, last, done = client.stdout.read().split("data: ")
        assert done.strip() == "[DONE]", done
        return json.loads(last)["usage"]["completion_tokens"]

    old, pods.decode = pods.decode, pods.net.start("decode-cpu", "baton-decode-again")
    pods.decode.wait_for("startup")
    assert not pods.decode.passes("readiness")
    with stream() as client:
        client.stdout.readline()
        old.stop()
        assert tokens(client) == LONG
    pods.decode.wait_until_ready()
    eventually(lambda: ("decode-cpu-1", "ready") in {(id, state) for id, _, state in workers(pods)})
    assert not re.search(r"^baton_failovers_total [^0]", metrics(pods), re.MULTILINE)

    with stream() as client:
        client.stdout.readline()
        assert pods.first.stop() == 0
        assert tokens(client) == LONG
    pods.first = pods.second


def metrics(pods):
    result = pods.net.curl(
        f"http://{pods.first.address}:8000/metrics", "--oauth2-bearer", pods.net.secrets["monitor-key"]
    )
    assert result.returncode == 0
    return result.stdout
