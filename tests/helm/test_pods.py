"""The CPU example's pods, run as local processes. The tests share them, and the last ones take some away."""

import json
import math
import re
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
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
MORE = {
    "serve": {"speculate": "mtp:2"},
    "store": {"persistence": {"enabled": True}},
    "workerGroups": {"decode-cpu": {"replicas": 2}},
}
PODS = {
    "redis": "redis",
    "ray_redis": "ray-redis",
    "store_0": "store",
    "head": "head",
    "prefill": "prefill-cpu",
    "decode": "decode-cpu",
    "other": "decode-cpu",
    "first": "gateway",
    "second": "gateway",
}
PROMPT = "def read_config(path):\n    with open(path) as file:\n        return json.load(file)\n\n" * 12


@pytest.fixture(scope="module")
def pods():
    programs.require("redis-server", "`apt-get install redis-server`")
    chart = render("cpu", **MONITORED, **MORE)
    with network(chart) as net:
        pods = {}
        for name, kind in PODS.items():
            # One at a time: a Ray node crashes if its agent takes 15 seconds to start.
            pods[name] = net.start(kind, f"baton-{name.replace('_', '-')}")
            pods[name].wait_for("startup")
        for pod in pods.values():
            pod.wait_until_ready()
        yield SimpleNamespace(net=net, **pods)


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
    assert "prefill-cpu-0 → state store → decode-cpu-" in test.log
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
    with scraping(pods.net, gateways, [*gateways, pods.head, pods.prefill, pods.decode, pods.other]) as prometheus:

        def counted(name):
            return [sum(prometheus.query(f"{prefix}_{name}").values()) for prefix in ("baton", "ray_baton")]

        eventually(lambda: counted("ready") == [2, 2] and len(prometheus.query("ray_baton_worker_total_slots")) == 3)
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
            assert states == {"prefill ready": 1, "decode ready": 2}  # Though two gateways see each.
        names = set(prometheus.get("label/__name__/values"))
        assert set(re.findall(r"(\w+)\{", " ".join(queries))) <= names
        ours = {name for name in names if name.startswith("baton_")}
        assert {name.removeprefix("ray_") for name in names if name.startswith("ray_baton_")} == ours
        assert counted("worker_total_slots") == [6 * 256, 3 * 256]  # Through Ray, each worker is there once.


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


def test_a_stopping_worker_pod_hands_its_streams_over(pods):
    def counts():
        url = f"http://{pods.second.address}:8000/metrics"
        text = pods.net.curl(url, "--oauth2-bearer", pods.net.secrets["monitor-key"]).stdout
        return re.findall(r"^baton_(?:failovers_total|requests_total.*(?:UNAVAILABLE|INTERNAL).*) (.+)", text, re.M)

    before = counts()
    with ExitStack() as stack:
        for seed in range(4):  # Enough for both decode workers to have some.
            url, *flags = completion(pods, pods.second, max_tokens=2000, prompt=f"x{seed} = ", stream=True)
            command = [*pods.net.within, "curl", "--silent", "--no-buffer", "--noproxy", "*", *flags, url]
            client = stack.enter_context(subprocess.Popen(command, stdout=subprocess.PIPE))
            stack.callback(client.kill)
            assert client.stdout.readline().startswith(b"data: ")
        pods.other.stop()
        eventually(lambda: sum(state == "ready" for _, _, state in workers(pods)) == 2)
        assert counts() == before != []
    assert answer(pods, pods.second)


def test_a_stopping_gateway_ends_in_good_order(pods):
    assert pods.first.stop() == 0, pods.first.log
    assert answer(pods, pods.second)
