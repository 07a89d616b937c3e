"""Prometheus's own rule tester: each alert fires on the fault that it is for, and none without one."""

import re
import subprocess

import yaml

from tests.support.charts import MONITORED, ROOT, render
from tests.support.programs import require

STEPS = 45  # Of a minute.


def level(value):
    return f"{value}+0x{STEPS}"


def rising(step):
    return f"0+{step}x{STEPS}"


WELL = {
    "ready{}": level(1),
    'requests_total{status="OK"}': rising(1000),
    'requests_total{status="UNAVAILABLE"}': rising(1),
    'requests_total{status="RESOURCE_EXHAUSTED"}': rising(1),
    'requests_total{status="INVALID_ARGUMENT"}': rising(500),
    'time_to_first_token_seconds_bucket{le="1.0"}': rising(1000),
    'time_to_first_token_seconds_bucket{le="60.0"}': rising(1000),
    'time_to_first_token_seconds_bucket{le="+Inf"}': rising(1000),
    'time_between_tokens_seconds_bucket{le="0.05"}': rising(1000),
    'time_between_tokens_seconds_bucket{le="1.0"}': rising(1000),
    'time_between_tokens_seconds_bucket{le="+Inf"}': rising(1000),
    'worker_state{worker="w",state="ready"}': level(1),
    'worker_state{worker="w",state="stalled"}': level(0),
    'worker_state{worker="w",state="loading"}': level(0),
    'worker_preemptions_total{worker="w"}': rising(4),  # Two gateways' reports of it would add up to an alert.
    'worker_kernels_failed{worker="w"}': level(0),
    "failovers_total{}": level(3),
    'store_up{shard="s"}': level(1),
    'store_reserved_bytes{shard="s"}': level(80),
    'store_budget_bytes{shard="s"}': level(100),
    'store_disk_errors_total{shard="s"}': level(2),
    'store_catalog_away{shard="s"}': level(0),
}
FAULTS = {
    "BatonDown": {"ready{}": level(0)},
    "BatonRequestsFailing": {'requests_total{status="UNAVAILABLE"}': rising(50)},
    "BatonRefusingRequests": {'requests_total{status="RESOURCE_EXHAUSTED"}': rising(50)},
    "BatonSlowFirstToken": {'time_to_first_token_seconds_bucket{le="1.0"}': rising(800)},
    "BatonSlowTokens": {'time_between_tokens_seconds_bucket{le="0.05"}': rising(800)},
    "BatonWorkerUnwell": {'worker_state{worker="w",state="stalled"}': level(1)},
    "BatonWorkerLoadingTooLong": {'worker_state{worker="w",state="loading"}': level(1)},
    "BatonFailovers": {"failovers_total{}": rising(1)},
    "BatonPreempting": {'worker_preemptions_total{worker="w"}': rising(60)},
    "BatonKernelsFailed": {'worker_kernels_failed{worker="w"}': level(1)},
    "BatonStoreDown": {'store_up{shard="s"}': level(0)},
    "BatonStoreFull": {'store_reserved_bytes{shard="s"}': level(95)},
    "BatonStoreDiskErrors": {'store_disk_errors_total{shard="s"}': rising(1)},
    "BatonCatalogAway": {'store_catalog_away{shard="s"}': level(1)},
}


def scenario(series, alert):
    scraped = [f'{{namespace="serving",job="baton",instance="{gateway}",' for gateway in ("one", "two")]
    firing = [{"labels": f'{{alertname="{alert}"}}', "value": 1}] if alert else []
    return {
        "interval": "1m",
        "input_series": [
            {"series": "baton_" + name.replace("{", labels), "values": values}
            for name, values in series.items()
            for labels in scraped
        ],
        "promql_expr_test": [
            {"expr": 'count by (alertname) (ALERTS{alertstate="firing"})', "eval_time": "40m", "exp_samples": firing}
        ],
    }


def test_each_alert_fires_on_its_own_fault_and_is_documented(tmp_path):
    rules = render(**MONITORED).one("PrometheusRule")["spec"]
    alerts = {rule["alert"] for rule in rules["groups"][0]["rules"]}
    assert alerts == FAULTS.keys() == set(re.findall(r"`(Baton\w+)`", (ROOT / "docs" / "operations.md").read_text()))

    tests = [scenario(WELL, None), *(scenario(WELL | fault, alert) for alert, fault in FAULTS.items())]
    (tmp_path / "rules.yaml").write_text(yaml.safe_dump(rules))
    (tmp_path / "tests.yaml").write_text(yaml.safe_dump({"rule_files": ["rules.yaml"], "tests": tests}))
    command = [require("promtool", "`apt-get install prometheus`"), "test", "rules", tmp_path / "tests.yaml"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
