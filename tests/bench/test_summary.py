"""The statistics, against figures worked out from their definitions, and the report that users store."""

import json
import statistics
from datetime import UTC, datetime
from pathlib import Path
from types import SimpleNamespace

import pytest

from baton.bench.plot import draw
from baton.bench.probe import Findings
from baton.bench.report import as_table, build_report
from baton.bench.server import Description
from baton.bench.summary import Record, Targets, latencies, summarise
from baton.bench.workload import Form, Wording, Workload

STORED = Path(__file__).parent.parent / "stored" / "bench-v1.json"
TARGETS = Targets(first_token_ms=500, answer_pace_ms=250)
RECORDS = [
    Record(0, 0, 0, 0, 1.25, [0.25, 1, 1.25], [2, 3, 1], prompt_tokens=100, cached_tokens=None),
    Record(0, 1, 1.25, 1.75, 2, [2], [4], prompt_tokens=200, cached_tokens=100),  # Sent late.
    Record(1, 0, 1, 1, 2.5, [1.5, 2.5], [1, 1], prompt_tokens=100, cached_tokens=20),  # Too slow a pace.
    Record(2, 0, 3, 3, 4, error="HTTP 429", message="the queue is full", abandoned_turns=1),
]


def report_of(records):
    server = SimpleNamespace(protocol="http", address="http://127.0.0.1:8000/v1", plain=False)
    findings = Findings(Description("demo", 4096), Workload(5, rate=2, prompts=Form.TOKENS, turns=2), Wording())
    return build_report(server, findings, records, TARGETS, datetime(2026, 1, 1, tzinfo=UTC), False)


def test_the_tokens_of_one_message_share_the_pause_before_it():
    times = latencies(RECORDS)
    assert list(times.between_messages) == [750, 250, 1000]
    assert list(times.between_tokens) == [250, 250, 250, 250, 1000]
    assert list(times.answer_pace) == [250, 1000]


def test_latency_counts_from_when_a_request_was_due():
    times = latencies(RECORDS)
    assert list(times.first_token) == [250, 750, 500]
    assert list(times.whole_request) == [1250, 750, 1500]
    assert list(times.client_lag) == [0, 500, 0, 0]


def test_failed_and_abandoned_requests_count_against_goodput():
    summary = summarise(RECORDS, TARGETS)
    assert summary["requests"] == {"succeeded": 3, "failed": 1, "abandoned": 1}
    assert (summary["goodput"]["share"], summary["goodput"]["per_second"]) == (1 / 5, 1 / 4)
    assert summary["per_second"] == {"requests": 3 / 4, "prompt_tokens": 100, "output_tokens": 3}
    assert summary["tokens"] == {"prompt": 400, "cached": 120, "output": 12, "cached_share": 0.3, "per_message": 2}
    assert summary["errors"] == [{"kind": "HTTP 429", "count": 1, "example": "the queue is full"}]


def test_percentiles_are_those_of_the_standard_library():
    waits = [(7 * number % 23) ** 2 for number in range(23)]
    row = summarise([Record(0, 0, 0, 0, wait, [wait], [1]) for wait in waits], TARGETS)["latency_ms"]["first_token"]
    cuts = statistics.quantiles(waits, n=100, method="inclusive")
    assert [row[f"p{rank}"] / 1000 for rank in (50, 90, 95, 99)] == pytest.approx([cuts[i] for i in (49, 89, 94, 98)])


@pytest.mark.parametrize("records", [[], RECORDS[3:]])
def test_a_run_with_no_success_still_has_a_report(records, tmp_path):
    report = json.loads(json.dumps(report_of(records), allow_nan=False))
    assert report["latency_ms"]["first_token"] is None and report["tokens"]["cached_share"] is None
    assert as_table(report).renderables
    draw(tmp_path / "plot.svg", r"a $\model$", records, TARGETS)
    assert "<svg" in (tmp_path / "plot.svg").read_text()


def test_every_field_of_version_1_keeps_its_meaning():
    def check(stored, now):
        if isinstance(stored, dict):
            for name in stored.keys() - {"baton", "warnings"}:
                check(stored[name], now[name])
        elif isinstance(stored, list):
            for pair in zip(stored, now, strict=True):
                check(*pair)
        else:
            assert now == pytest.approx(stored)

    check(json.loads(STORED.read_text()), json.loads(json.dumps(report_of(RECORDS))))
