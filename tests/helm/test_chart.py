"""What the chart renders."""

import base64
import json
import re

import pytest
import typer
import yaml

from baton import __version__
from baton.cli import app
from tests.support.charts import CHART, EXAMPLES, IMAGE, MONITORED, ROOT, helm, render, template

DEFAULTS = yaml.safe_load((CHART / "values.yaml").read_text())
MIXED = "cuda-prefill-tpu-decode"


def group(**settings):
    return {"workerGroups": {"pool": {"role": "colocated", "backend": "cpu"} | settings}}


@pytest.mark.parametrize("example", [None, *EXAMPLES])
def test_lint(example):
    files = ["--values", EXAMPLES[example]] if example else []
    result = helm("lint", "--strict", CHART, *files, values=IMAGE | MONITORED if example else None)
    assert result.returncode == 0, result.stdout + result.stderr


def test_the_chart_is_of_this_version():
    assert yaml.safe_load((CHART / "Chart.yaml").read_text())["appVersion"] == __version__


def test_every_flag_of_serve_is_offered_or_is_the_charts_own():
    offered = json.loads((CHART / "values.schema.json").read_text())["properties"]["serve"]["properties"].keys()
    chart = render(gateway={"tlsSecret": "certificate"}, auth={"enabled": False}), render(store={"shards": 0})
    in_config = {key for each in chart for key in each.config} - {"version", "groups"}
    variables = [entry["name"] for entry in chart[1].container("gateway")["env"]]
    in_variables = {name.removeprefix("BATON_").lower() for name in variables if name.startswith("BATON_")}
    for_one_machine = {"prefill", "decode", "colocated", "store_disk", "store_disk_size", "cluster_address"}
    others = {"config", "no_dashboard", "token_file", "tensor_parallel"}  # The last is each group's own.
    flags = {flag.name for flag in typer.main.get_command(app).commands["serve"].params}
    assert flags - for_one_machine - others == offered | in_config | in_variables


@pytest.mark.parametrize(
    ("group", "devices", "workers"),
    [({"tensorParallel": 4, "workersPerPod": 2}, 8, 8), ({"tensorParallel": 16, "podsPerWorker": 2}, 8, 2)],
)
def test_a_pod_gets_a_device_for_each_rank(group, devices, workers):
    chart = render(MIXED, workerGroups={"prefill-cuda": group | {"replicas": 4}})
    assert chart.container("prefill-cuda")["resources"]["limits"]["nvidia.com/gpu"] == devices
    [entry] = [entry for entry in chart.config["groups"] if entry["name"] == "prefill-cuda"]
    assert (entry["replicas"], entry["tensor_parallel"]) == (workers, group["tensorParallel"])


def test_each_group_gets_its_devices_and_its_image():
    chart = render(MIXED, workerGroups={"prefill-cuda": {"workersPerPod": 4, "image": {"repository": "other/gpu"}}})
    for name, device, count, image in (
        ("prefill-cuda", "nvidia.com/gpu", 4, "other/gpu:v1-cuda"),
        ("decode-tpu", "google.com/tpu", 1, "registry.test/baton:v1-tpu"),
    ):
        container, pod = chart.container(name), chart.pods[name]["spec"]
        assert container["image"] == image
        assert container["resources"]["limits"] == {"memory": "48Gi", device: count}
        assert [toleration["key"] for toleration in pod["tolerations"]] == [device]
        assert {"name": "shared-mem", "emptyDir": {"medium": "Memory", "sizeLimit": "8Gi"}} in pod["volumes"]
    assert {entry["name"]: entry["replicas"] for entry in chart.config["groups"]} == {
        "prefill-cuda": 4,
        "decode-tpu": 2,
    }
    assert chart.container("gateway")["image"] == "registry.test/baton:v1"


@pytest.mark.parametrize("example", EXAMPLES)
def test_rays_autoscaler_finds_a_pod_for_every_worker(example):
    """By its own reading of the RayCluster."""
    from ray.autoscaler._private.kuberay.autoscaling_config import _derive_autoscaling_config_from_ray_cr

    chart = render(example, workerDefaults={"workersPerPod": 2})
    pods = _derive_autoscaling_config_from_ray_cr(chart.one("RayCluster"))["available_node_types"]
    for entry in chart.config["groups"]:
        needs = entry["resources"] | {"cuda": {"GPU": 1}, "tpu": {"TPU": 1}, "cpu": {}}[entry["backend"]]
        room = {name: min(pod["resources"].get(need, 0) // needs[need] for need in needs) for name, pod in pods.items()}
        own, per_pod = pods[entry["name"]], room.pop(entry["name"])
        assert not any(room.values())
        bounds = [entry.get(bound, entry.get("replicas")) for bound in ("min_replicas", "max_replicas")]
        assert [own["min_workers"] * per_pod, own["max_workers"] * per_pod] == bounds
    scales = example == "cuda"
    assert chart.ray["enableInTreeAutoscaling"] is chart.pods["head"]["spec"]["automountServiceAccountToken"] is scales


def test_every_count_at_zero_stays_zero():
    chart = render(
        **group(replicas=0, maxReplicas=0, drainSeconds=0),
        gateway={"replicas": 0, "graceSeconds": 0},
        store={"shards": 0},
        serve={"max_queue": 0},
        ray={"faultTolerance": {"reconnectSeconds": 0}},
        revision=0,
    )
    (pool,) = chart.ray["workerGroupSpecs"]
    assert (pool["replicas"], pool["minReplicas"], pool["maxReplicas"]) == (0, 0, 0)
    assert (
        chart.one("Deployment")["spec"]["replicas"] == chart.one("StatefulSet", "baton-store")["spec"]["replicas"] == 0
    )
    assert chart.config["groups"][0]["replicas"] == chart.config["grace"] == chart.config["max_queue"] == 0
    assert "store" not in chart.config and "lifecycle" not in chart.container("pool")
    assert chart.one("PodDisruptionBudget", "baton-worker-pool")["spec"]["minAvailable"] == 0
    variables = {entry["name"]: entry.get("value") for entry in chart.container("gateway")["env"]}
    assert variables["BATON_REVISION"] == variables["RAY_gcs_rpc_server_reconnect_timeout_s"] == "0"
    assert render("cuda", ray={"idleSeconds": 0}).ray["autoscalerOptions"]["idleTimeoutSeconds"] == 0


def test_every_switch_off_stays_off():
    def switched_off(values):
        nested = {key: switched_off(value) for key, value in values.items() if isinstance(value, dict)}
        return nested | {key: False for key, value in values.items() if isinstance(value, bool)}

    chart = render("cuda", **switched_off(DEFAULTS) | IMAGE | {"serve": {"random_weights": False, "speculate": False}})
    assert sorted((manifest["kind"], manifest["metadata"]["name"]) for manifest in chart) == [
        ("ConfigMap", "baton"),
        ("Deployment", "baton-gateway"),
        ("Pod", "baton-test"),
        ("RayCluster", "baton"),
        ("Secret", "baton"),
        ("Service", "baton"),
        ("Service", "baton-store"),
        ("StatefulSet", "baton-store"),
    ]
    assert "gcsFaultToleranceOptions" not in chart.ray
    assert (chart.config["random_weights"], chart.config["speculate"]) == (False, "off")
    assert chart.config["allow_unauthenticated"] and not re.search("BATON_(API_KEY|REDIS)|(?i:claim)", str(chart))
    assert chart.container("gateway")["securityContext"]["readOnlyRootFilesystem"] is False


@pytest.mark.parametrize("seconds", [DEFAULTS["loadSeconds"], 7201])
def test_no_probe_ends_a_pod_that_is_loading(seconds):
    chart = render(MIXED, loadSeconds=seconds)
    for name in chart.pods.keys() - {"test"}:
        container = chart.container(name)
        probe = container["startupProbe"]
        assert (probe["failureThreshold"] - 1) * probe["periodSeconds"] >= seconds  # The first try is at once.
        assert container["readinessProbe"] and container["livenessProbe"]
    assert chart.one("Deployment")["spec"]["progressDeadlineSeconds"] > seconds


def test_the_load_time_is_the_documented_one():
    assert f"`loadSeconds`, {DEFAULTS['loadSeconds'] // 60} minutes" in (ROOT / "docs" / "kubernetes.md").read_text()


def test_a_stopping_pod_has_time_to_drain():
    chart = render(**group(drainSeconds=500), gateway={"graceSeconds": 400})
    assert chart.container("pool")["lifecycle"]["preStop"]["exec"]["command"][-1] == "500"
    assert chart.pods["pool"]["spec"]["terminationGracePeriodSeconds"] > 500
    assert chart.config["grace"] == 400 < chart.pods["gateway"]["spec"]["terminationGracePeriodSeconds"] - 20


def matches(selector, labels):
    return selector.get("matchLabels", {}).items() <= labels.items() and all(
        labels.get(term["key"]) in term["values"] for term in selector.get("matchExpressions", ())
    )


def reachable(chart, source, port):
    """The pods that one with the labels `source`, in the same namespace, can connect to."""

    def admits(rule):
        peers = [peer["podSelector"] for peer in rule.get("from", [{"podSelector": {}}]) if "podSelector" in peer]
        ports = [entry["port"] for entry in rule.get("ports", [{"port": port}])]
        return port in ports and any(matches(peer, source) for peer in peers)

    def is_open(labels):
        specs = [policy["spec"] for policy in chart.all("NetworkPolicy")]
        policies = [spec for spec in specs if matches(spec["podSelector"], labels)]
        return not policies or any(admits(rule) for policy in policies for rule in policy["ingress"])

    return {name for name, pod in chart.pods.items() if name != "test" and is_open(pod["metadata"]["labels"])}


def test_only_the_gateways_ports_are_exposed():
    chart = render(**group())
    labels = {name: pod["metadata"]["labels"] for name, pod in chart.pods.items()}
    assert {service["spec"].get("type", "ClusterIP") for service in chart.all("Service")} == {"ClusterIP"}
    for port in (6379, 8080, 8265, 10001, 50052):
        assert reachable(chart, {}, port) == set()
    assert reachable(chart, {}, 8000) == reachable(chart, {}, 50051) == {"gateway"}
    assert reachable(chart, labels["pool"], 6379) == {"head", "pool", "gateway", "store"}
    assert "redis" in reachable(chart, labels["store"], 6379) and "ray-redis" in reachable(chart, labels["head"], 6379)

    chart = render(networkPolicy={"clients": [{"podSelector": {"matchLabels": {"app": "shop"}}}]})
    assert reachable(chart, {}, 8000) == set()
    assert reachable(chart, {"app": "shop"}, 8000) == reachable(chart, labels["test"], 50051) == {"gateway"}


def test_ray_and_the_catalog_each_have_a_redis():
    chart = render()
    catalog = next(entry["value"] for entry in chart.container("store")["env"] if entry["name"] == "BATON_REDIS")
    assert "@baton-redis." in catalog
    assert chart.ray["gcsFaultToleranceOptions"]["redisAddress"].startswith("baton-ray-redis.")

    chart = render(
        redis={"external": True},
        ray={"faultTolerance": {"externalAddress": "gcs.test:6379"}},
        secrets={"existingSecret": "mine"},
    )
    assert not {"redis", "ray-redis"} & chart.pods.keys() and not chart.all("Secret")
    assert chart.ray["gcsFaultToleranceOptions"]["redisAddress"] == "gcs.test:6379"
    assert set(re.findall(r"'secretKeyRef': \{'name': '(\w+)'", str(chart))) == {"mine"}


@pytest.mark.parametrize("text", ["010", "no", "1e3", "a: b #c", "{{ .Release.Name }}", "'\"\\ $(HOME) é 🙂", "- [x"])
def test_text_stays_text(text):
    word = re.sub(r"[^!-~]", "", text)
    chart = render(
        model=text,
        **group(podAnnotations={"note": text + "\nkind: Pod"}, env=[{"name": "NOTE", "value": text}]),
        secrets={"apiKeys": [word, "second"], "hubToken": word},
    )
    assert chart.config["model"] == chart.container("pool")["env"][-1]["value"] == text
    assert chart.pods["pool"]["metadata"]["annotations"] == {"note": text + "\nkind: Pod"}
    secret = {key: base64.b64decode(value).decode() for key, value in chart.one("Secret")["data"].items()}
    assert (secret["api-keys"], secret["hub-token"]) == (f"{word} second", word)


def test_large_numbers_stay_whole():
    assert "max_context: 1000000\n" in template(serve={"max_context": 1_000_000}).stdout


@pytest.mark.parametrize("release", ["1", "no", "a.b", "x" * 53])
def test_any_release_name_gives_names_that_kuberay_keeps(release):
    chart = render(release=release)
    name = chart.one("RayCluster")["metadata"]["name"]
    assert re.fullmatch("[a-z][a-z0-9-]{,49}", f"{name}-head-svc")
    assert chart.pods["head"]["metadata"]["labels"]["app.kubernetes.io/instance"] == release


@pytest.mark.parametrize(
    ("values", "complaint"),
    [
        ({"image": {}}, "image.repository is not set"),
        ({"image": {"repository": "mine"}}, "image.tag is not set"),
        ({"image": {"repository": "mine", "tag": 1.10}}, "tag"),
        ({"gateways": {}}, "gateways"),
        ({"serve": {"port": 1}}, "port"),
        (group(replica=2), "replica"),
        (group(role="both"), "role"),
        (group(nodeSelector={"spot": True}), "spot"),
        (group(replicas=3, maxReplicas=2), "less than replicas"),
        (group(replicas=0, maxReplicas=2), "cannot grow from 0"),
        (group(backend="cuda", resources={"limits": {"nvidia.com/gpu": 2}}), "workersPerPod"),
        ({"store": {"copies": 2}}, "more than store.shards"),
        ({"redis": {"external": True}}, "secrets.redisUrl"),
        ({"secrets": {"existingSecret": "mine", "hubToken": "x"}}, "replaces the other secrets"),
        ({"secrets": {"apiKeys": ["x"]}, "auth": {"enabled": False}}, "no effect"),
        ({"monitoring": {"podMonitor": {"enabled": True}}}, "networkPolicy.monitoring"),
        (
            {
                "redis": {"external": True},
                "secrets": {"redisUrl": "redis://:x@one.test:6379/0", "rayRedisPassword": "x"},
                "ray": {"faultTolerance": {"externalAddress": "one.test:6379"}},
            },
            "another Redis",
        ),
    ],
)
def test_mistakes_are_named(values, complaint):
    result = template(**values)
    assert result.returncode and complaint in result.stderr, result.stderr
