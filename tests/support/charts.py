"""Renders the Helm chart."""

import json
import subprocess
from pathlib import Path

import yaml

from tests.support.programs import require

ROOT = Path(__file__).parents[2]
CHART = ROOT / "helm" / "baton"
EXAMPLES = {path.stem: path for path in sorted((CHART / "examples").glob("*.yaml"))}
IMAGE = {"image": {"repository": "registry.test/baton", "tag": "v1"}}
MONITORED = {
    "monitoring": {name: {"enabled": True} for name in ("serviceMonitor", "podMonitor", "alerts", "dashboard")},
    "networkPolicy": {"monitoring": [{"namespaceSelector": {"matchLabels": {"team": "monitoring"}}}]},
}


def conda_program(name, package):
    return require(name, f"`micromamba install -c conda-forge {package}`")


def helm(*arguments, values=None):
    command = [conda_program("helm", "kubernetes-helm"), *map(str, arguments)]
    if values is not None:
        command += ["--values", "-"]
    text = json.dumps(values, ensure_ascii=False)
    return subprocess.run(command, input=text, capture_output=True, text=True, timeout=300)


def template(example=None, release="baton", **values):
    files = ["--values", EXAMPLES[example]] if example else []
    return helm("template", release, CHART, "--namespace", "serving", *files, values=IMAGE | values)


class Manifests(list):
    def all(self, kind):
        return [manifest for manifest in self if manifest["kind"] == kind]

    def one(self, kind, name=None):
        (found,) = [manifest for manifest in self.all(kind) if name in (None, manifest["metadata"]["name"])]
        return found

    @property
    def ray(self):
        return self.one("RayCluster")["spec"]

    @property
    def config(self):
        return yaml.safe_load(self.one("ConfigMap", self.one("RayCluster")["metadata"]["name"])["data"]["baton.yaml"])

    @property
    def pods(self):
        """Every pod's template, by the name of its worker group or component."""
        templates = [manifest["spec"]["template"] for manifest in self.all("Deployment") + self.all("StatefulSet")]
        templates += [*self.all("Pod"), self.ray["headGroupSpec"]["template"]]
        pods = {pod["metadata"]["labels"]["app.kubernetes.io/component"]: pod for pod in templates}
        return pods | {group["groupName"]: group["template"] for group in self.ray["workerGroupSpecs"]}

    def container(self, pod):
        (container,) = self.pods[pod]["spec"]["containers"]
        return container


def render(example=None, **values):
    result = template(example, **values)
    assert result.returncode == 0, result.stderr
    return Manifests(filter(None, yaml.load_all(result.stdout, yaml.CSafeLoader)))


def dashboard_queries(prefix):
    """As Grafana sends them, with every namespace and job chosen."""
    panels = json.loads((CHART / "files" / "dashboard.json").read_text())["panels"]
    variables = {"${prefix}": prefix, "$namespace": ".*", "$job": ".*", "$__rate_interval": "10m"}
    queries = {}
    for panel in panels:
        for target in panel.get("targets", ()):
            query = target["expr"]
            for name, value in variables.items():
                query = query.replace(name, value)
            queries[panel["title"], target["legendFormat"]] = query
    return queries
