"""What a gateway counts, and what /metrics shows."""

import asyncio
import re
import urllib.request

import pytest
from prometheus_client.parser import text_string_to_metric_families

from baton.router.order import Order
from baton.telemetry import Telemetry, requests
from baton.telemetry.gauges import cluster_metrics, worker_metrics
from baton_protos.v1.inference_pb2 import ClusterStatus, Sampling, StoreStatus, WorkerStatus
from baton_protos.v1.snapshot_pb2 import Sampler
from baton_protos.v1.worker_pb2 import Progress
from baton_workers.checkpoint.locate import DEMO_FOLDER
from baton_workers.config import Speculation
from tests.support.charts import ROOT
from tests.support.clusters import in_process, refusal
from tests.support.programs import eventually


def values(families):
    """By name without `baton_`, followed by the labels' values in the order of their names."""
    return {
        " ".join([sample.name.removeprefix("baton_"), *dict(sorted(sample.labels.items())).values()]): sample.value
        for family in families
        for sample in family.samples
    }


def test_times_are_counted_by_the_token(monkeypatch):
    clock = [100.0]
    monkeypatch.setattr(requests, "monotonic", lambda: clock[0])
    telemetry = Telemetry()
    trace = telemetry.trace(Order("id", range(50), Sampler()))
    for seconds, turn in (
        (0, lambda: trace.enter("queue")),
        (0.125, lambda: trace.enter("prefill", "first")),
        (0.25, lambda: trace.advance(Progress(token_ids=[1], cached_tokens=32))),
        (0, lambda: trace.enter("decode", "second")),
        (0.0625, lambda: trace.advance(Progress(token_ids=[1, 2, 3, 4], drafted=5, accepted=3))),
        (1, lambda: trace.fail_over("second")),
        (0, lambda: trace.advance(Progress())),
        (1, lambda: trace.advance(Progress(token_ids=[1], cached_tokens=55))),
        (0, lambda: trace.end("OK")),
    ):
        clock[0] += seconds
        turn()

    expected = {
        "time_to_first_token_seconds_sum": 0.375,
        "time_to_first_token_seconds_bucket 0.25": 0,
        "time_to_first_token_seconds_bucket 0.5": 1,
        "time_between_tokens_seconds_bucket 0.015": 0,
        "time_between_tokens_seconds_bucket 0.02": 4,
        "time_between_tokens_seconds_count": 5,
        "time_between_tokens_seconds_sum": 2.0625,
        "stage_seconds_sum queue": 0.125,
        "stage_seconds_sum decode": 2.0625,
        "request_duration_seconds_sum": 2.4375,
        "prompt_tokens_total": 50,
        "cached_tokens_total": 32,
        "cache_hits_total": 1,
        "completion_tokens_total": 6,
        "drafted_tokens_total": 5,
        "accepted_tokens_total": 3,
        "failovers_total": 1,
        "active_requests": 0,
    }
    found = values(telemetry.collect())
    assert {name: found[name] for name in expected} == expected


def test_what_does_not_answer_has_a_state_but_no_figures():
    silent = values(worker_metrics([WorkerStatus(id="w", role="decode", backend="cpu", state="failed")]))
    assert (
        silent["worker_state cpu decode failed w"] == 1 and "worker_generated_tokens_total cpu decode w" not in silent
    )

    shards = [StoreStatus(address="a", evictions=7), StoreStatus(address="b", error="refused")]
    store = values(cluster_metrics(ClusterStatus(store=StoreStatus(evictions=7, shards=shards))))
    assert (store["store_up a"], store["store_up b"], store["store_evictions_total a"]) == (1, 0, 7)
    assert "store_evictions_total b" not in store
    assert values(cluster_metrics(ClusterStatus()))["store_up "] == 0


def test_a_scrape_does_not_wait_for_the_cluster():
    async def scrape():
        telemetry = Telemetry()
        async with telemetry.watching(asyncio.Event().wait, {}):
            await asyncio.sleep(0)
            return await telemetry.text()

    assert "baton_ready 0.0" in asyncio.run(scrape())


def test_every_metric_is_documented():
    page = (ROOT / "docs" / "operations.md").read_text()
    documented = set()
    for prefix, section in re.findall(r"^### [^`]*`(baton_\w*)\*`\n(.+?)(?=^#)", page, re.MULTILINE | re.DOTALL):
        cells = " ".join(re.findall(r"^\| (.+?) \|", section, re.MULTILINE))
        documented |= {prefix + name for name in re.findall(r"`(\w+)`", cells)}
    assert documented == {family.name + "_total" * (family.type == "counter") for family in Telemetry().collect()}


@pytest.fixture(scope="module")
def cluster():
    with in_process(DEMO_FOLDER, speculation=Speculation("mtp", 2)) as cluster:
        yield cluster


def test_the_http_port_agrees_with_what_clients_were_told(cluster):
    def scrape():
        with urllib.request.urlopen(f"http://127.0.0.1:{cluster.http_port}/metrics") as response:
            return values(text_string_to_metric_families(response.read().decode()))

    prompt = "def secret_words(path):\n    return open(path).read()\n" * 20
    answers = [cluster.client.generate(prompt, Sampling(max_tokens=20, temperature=0)) for _ in range(3)]
    stream = cluster.client.stream("def main(", Sampling(max_tokens=1500, ignore_eos=True))
    eventually(lambda: scrape()["requests_total grpc OK"] == 3)
    found = scrape()
    for name in ("prompt", "cached", "completion", "drafted", "accepted"):
        assert found[f"{name}_tokens_total"] == sum(getattr(answer.usage, f"{name}_tokens") for answer in answers) > 0
    assert found["handoff_bytes_total"] == sum(answer.route.handoff_bytes for answer in answers) > 0
    assert found["time_to_first_token_seconds_count"] == found["handoff_seconds_count"] == 3
    assert found["time_between_tokens_seconds_count"] == found["completion_tokens_total"] - 3
    assert not any("secret" in name for name in found)

    refusal(cluster.client.generate, prompt, Sampling(temperature=-1))
    assert scrape()["requests_total grpc INVALID_ARGUMENT"] == 1

    next(stream)
    stream.close()
    eventually(lambda: (found := scrape())["requests_total grpc CANCELLED"] == 1 and found["active_requests"] == 0)
    eventually(lambda: scrape().get("worker_generated_tokens_total cpu decode decode-1", 0) >= 57)
