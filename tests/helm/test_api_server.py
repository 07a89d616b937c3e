"""Installs the chart into a real kube-apiserver. With no operator and no kubelet, nothing comes of what it stores."""

import json
import os
import secrets
import subprocess
from contextlib import ExitStack, contextmanager

import pytest
import yaml

from tests.support.charts import CHART, EXAMPLES, IMAGE, Manifests, conda_program, helm
from tests.support.programs import eventually, free_port, require

pytestmark = pytest.mark.slow


@contextmanager
def running(program, log, **flags):
    command = [program, *(f"--{name.replace('_', '-')}={value}" for name, value in flags.items())]
    with log.open("w") as output, subprocess.Popen(command, stdout=output, stderr=output) as process:
        try:
            yield process
        finally:
            process.kill()


class Kubernetes:
    def __init__(self, folder, port, token):
        self._config = folder / "kubeconfig"
        cluster = {"server": f"https://127.0.0.1:{port}", "certificate-authority": str(folder / "apiserver.crt")}
        self._config.touch(0o600)
        config = {
            "clusters": [{"name": "test", "cluster": cluster}],
            "users": [{"name": "test", "user": {"token": token}}],
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
            "current-context": "test",
        }
        self._config.write_text(json.dumps(config))
        self._kubectl = [conda_program("kubectl", "kubernetes-client"), f"--kubeconfig={self._config}"]
        self._kubectl.append(f"--cache-dir={folder / 'cache'}")

    def attempt(self, *arguments, stdin=None):
        return subprocess.run([*self._kubectl, *arguments], input=stdin, capture_output=True, text=True, timeout=120)

    def kubectl(self, *arguments, stdin=None):
        result = self.attempt(*arguments, stdin=stdin)
        assert result.returncode == 0 and "Warning" not in result.stderr, result.stderr
        return result.stdout

    def get(self, namespace, name):
        return json.loads(self.kubectl("get", name, "--namespace", namespace, "--output=json"))

    def helm(self, namespace, *arguments, values=None):
        result = helm(*arguments, "--namespace", namespace, f"--kubeconfig={self._config}", values=values)
        assert result.returncode == 0 and "warning" not in result.stderr.lower(), result.stderr
        return result.stdout

    def install(self, namespace, example, **values):
        self.kubectl("create", "namespace", namespace)
        self.kubectl("label", "namespace", namespace, "pod-security.kubernetes.io/enforce=restricted")
        return self.helm(namespace, "install", "baton", CHART, "--values", EXAMPLES[example], values=IMAGE | values)


@pytest.fixture(scope="module")
def kubernetes(tmp_path_factory):
    if not (crd := os.environ.get("RAYCLUSTER_CRD")):
        pytest.skip(
            "set RAYCLUSTER_CRD to a copy of ray-operator/config/crd/bases/ray.io_rayclusters.yaml "
            "from the repository ray-project/kuberay"
        )
    etcd, server = conda_program("etcd", "etcd"), conda_program("kube-apiserver", "kubernetes-server")
    folder, token, port = tmp_path_factory.mktemp("kubernetes"), secrets.token_hex(), free_port()
    (folder / "tokens").write_text(f"{token},admin,1,system:masters\n")
    key = folder / "accounts.key"
    subprocess.run([require("openssl", "`apt-get install openssl`"), "genrsa", "-out", key, "2048"], check=True)
    clients, peers = (f"http://127.0.0.1:{free_port()}" for _ in range(2))
    with ExitStack() as stack:
        urls = {"listen_client_urls": clients, "advertise_client_urls": clients, "listen_peer_urls": peers}
        stack.enter_context(running(etcd, folder / "etcd.log", data_dir=folder / "etcd", **urls))
        process = stack.enter_context(
            running(
                server,
                log := folder / "server.log",
                etcd_servers=clients,
                bind_address="127.0.0.1",
                advertise_address="127.0.0.1",
                secure_port=port,
                cert_dir=folder,
                token_auth_file=folder / "tokens",
                endpoint_reconciler_type="none",
                service_cluster_ip_range="192.0.2.0/24",
                service_account_issuer="test",
                service_account_key_file=key,
                service_account_signing_key_file=key,
                disable_admission_plugins="ServiceAccount",  # No controller is there to make a namespace's default.
            )
        )
        cluster = Kubernetes(folder, port, token)
        eventually(lambda: process.poll() or cluster.attempt("get", "--raw=/readyz").returncode == 0, seconds=200)
        assert process.poll() is None, log.read_text()
        cluster.kubectl("apply", "--server-side", "--filename", crd)
        eventually(lambda: cluster.attempt("get", "rayclusters").returncode == 0, seconds=100)
        yield cluster


OPTIONS = {
    "image": IMAGE["image"] | {"pullSecrets": ["registry"]},
    "gateway": {"tlsSecret": "certificate", "service": {"type": "LoadBalancer"}},
    "store": {"shards": 0},
    "ray": {"upgradeStrategy": "Recreate"},
    "modelCache": {"existingClaim": "models"},
    "monitoring": {"dashboard": {"enabled": True}, "otlpEndpoint": "http://collector.test:4318/v1/traces"},
    "networkPolicy": {
        peers: [{"ipBlock": {"cidr": "192.0.2.0/24"}}] for peers in ("clients", "monitoring", "machines")
    },
}


@pytest.mark.parametrize("namespace", [*EXAMPLES, "options"])
def test_an_example_installs_and_its_pods_would_be_admitted(kubernetes, namespace):
    example, values = (namespace, {}) if namespace in EXAMPLES else ("cpu", OPTIONS)
    assert "port-forward service/baton-head-svc" in kubernetes.install(namespace, example, **values)
    text = kubernetes.helm(namespace, "get", "manifest", "baton") + kubernetes.helm(namespace, "get", "hooks", "baton")
    chart = Manifests(filter(None, yaml.safe_load_all(text)))
    strictly = "--dry-run=server", "--validate=strict", f"--namespace={namespace}", "--filename=-"
    kubernetes.kubectl("apply", "--server-side", "--force-conflicts", *strictly, stdin=text)

    # The CRD checks only the form of a pod's template. As pods, they face all of Kubernetes' rules.
    pods = []
    for name, pod in chart.pods.items():
        if name in ("store", "ray-redis"):
            claims = chart.one("StatefulSet", f"baton-{name}")["spec"].get("volumeClaimTemplates", ())
            volumes = [{"name": claim["metadata"]["name"], "emptyDir": {}} for claim in claims]
            pod["spec"]["volumes"] = pod["spec"].get("volumes", []) + volumes
        pods.append(pod | {"apiVersion": "v1", "kind": "Pod", "metadata": pod["metadata"] | {"name": name}})
    assert kubernetes.kubectl("create", *strictly, stdin=yaml.safe_dump_all(pods)).count("created") == len(pods) >= 8


def test_an_upgrade_keeps_the_keys_and_the_size_that_a_pool_has_reached(kubernetes):
    def sizes():
        groups = kubernetes.get("upgraded", "raycluster/baton")["spec"]["workerGroupSpecs"]
        return {group["groupName"]: group["replicas"] for group in groups}

    def upgrade(**values):
        # Helm 4 applies on the server, in whose eyes the list of groups belongs to whoever changed it last.
        force = [] if helm("version", "--short").stdout.startswith("v3") else ["--force-conflicts"]
        arguments = "upgrade", "baton", CHART, "--values", EXAMPLES["cuda"], *force
        kubernetes.helm("upgraded", *arguments, values=IMAGE | values)

    kubernetes.install("upgraded", "cuda")
    keys = kubernetes.get("upgraded", "secret/baton")["data"]
    assert len(set(keys.values())) == len(keys) == 7
    growth = [{"op": "replace", "path": "/spec/workerGroupSpecs/0/replicas", "value": 5}]  # As Ray's autoscaler does.
    kubernetes.kubectl("patch", "raycluster/baton", "--namespace=upgraded", "--type=json", "-p", json.dumps(growth))

    upgrade(gateway={"replicas": 3})
    assert kubernetes.get("upgraded", "secret/baton")["data"] == keys
    assert sizes() == {"decode-cuda": 5, "prefill-cuda": 1}

    upgrade(workerGroups={"decode-cuda": {"maxReplicas": 4}}, secrets={"adminKey": "new"})
    assert kubernetes.get("upgraded", "secret/baton")["data"] == keys | {"admin-key": "bmV3"}
    assert sizes() == {"decode-cuda": 4, "prefill-cuda": 1}
