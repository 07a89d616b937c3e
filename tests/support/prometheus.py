"""A real Prometheus, set up from the chart's monitors and rules as the Prometheus Operator would."""

import json
import subprocess
from contextlib import contextmanager

import yaml

from tests.support.programs import eventually, require

_ADDRESS = "127.0.0.1:9090"  # In the pods' own network.


class Prometheus:
    def __init__(self, network):
        self._network = network

    def get(self, path, *flags):
        result = self._network.curl(f"http://{_ADDRESS}/api/v1/{path}", *flags)
        assert result.returncode == 0, result.stdout + result.stderr
        return json.loads(result.stdout)["data"]

    def query(self, text):
        """The value of each series, by its labels' values."""
        series = self.get("query", "--data-urlencode", f"query={text}")["result"]
        return {" ".join(entry["metric"].values()): float(entry["value"][1]) for entry in series}


def _job(network, monitor, endpoint, pods, job):
    labels = {"namespace": monitor["metadata"]["namespace"], "job": job}
    targets = [f"{pod.address}:{pod.port(endpoint['port'])}" for pod in pods]
    config = {"job_name": job, "metrics_path": endpoint.get("path", "/metrics")}
    if "authorization" in endpoint:
        config["authorization"] = {"credentials": network.secrets[endpoint["authorization"]["credentials"]["key"]]}
    return config | {"static_configs": [{"targets": targets, "labels": labels}]}


@contextmanager
def scraping(network, gateways, ray_nodes):
    chart, folder = network.chart, network.folder / "prometheus"
    service, pods = chart.one("ServiceMonitor"), chart.one("PodMonitor")
    selector = service["spec"]["selector"]["matchLabels"].items()
    (name,) = [
        found["metadata"]["name"] for found in chart.all("Service") if selector <= found["metadata"]["labels"].items()
    ]
    config = {
        "global": {"scrape_interval": "3s", "evaluation_interval": "3s"},
        "rule_files": ["rules.yaml"],
        "scrape_configs": [
            _job(network, service, service["spec"]["endpoints"][0], gateways, name),
            _job(network, pods, pods["spec"]["podMetricsEndpoints"][0], ray_nodes, "ray"),
        ],
    }
    folder.mkdir()
    (folder / "config.yaml").write_text(yaml.safe_dump(config))
    (folder / "rules.yaml").write_text(yaml.safe_dump(chart.one("PrometheusRule")["spec"]))
    command = [*network.within, require("prometheus", "`apt-get install prometheus`"), "--log.level=warn"]
    command += [
        f"--config.file={folder}/config.yaml",
        f"--storage.tsdb.path={folder}",
        f"--web.listen-address={_ADDRESS}",
    ]
    with subprocess.Popen(command) as process:
        try:
            eventually(lambda: network.curl(f"http://{_ADDRESS}/-/ready").returncode == 0, seconds=100, interval=0.5)
            yield Prometheus(network)
        finally:
            process.kill()
