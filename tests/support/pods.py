"""Runs a rendered chart's pods as local processes: a stand-in for the kubelet, the cluster's DNS and KubeRay.

Each pod has its own address, host name, process ids and temporary folders, in namespaces of a network that leads
nowhere else. Commands, variables, secrets, config files and probes are the manifests' own, but for one thing: a volume
is a local folder, and the paths that point into it are rewritten.
"""

import base64
import os
import re
import shlex
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import psutil

from tests.support.programs import eventually, require

_PASSED_ON = ("PYTHONPATH", "LD_LIBRARY_PATH")
_PATH = f"{Path(sys.executable).parent}:{os.environ['PATH']}"


def _enter(pid, *kinds):
    return ["nsenter", "--preserve-credentials", "--user", "--net", "--mount", *kinds, "--target", str(pid)]


class Network:
    """The pods of `chart`. `within` runs a command where the kubelet would be."""

    def __init__(self, chart, stack):
        for program, package in (("unshare", "util-linux"), ("ip", "iproute2"), ("curl", "curl")):
            require(program, f"on Linux, `apt-get install {package}`")
        self.chart, self.stack, self.meant_to_run = chart, stack, set()
        self.folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="pods")))  # Short: Ray has sockets.
        self.secrets = {key: base64.b64decode(value).decode() for key, value in chart.one("Secret")["data"].items()}
        self._names, self._count = {"localhost": "127.0.0.1"}, 1
        (self.folder / "tmp").mkdir()
        self._publish()
        script = (
            f"mount --bind {self.folder}/hosts /etc/hosts && ip link set lo up && ip link add name pods type bridge && "
            "ip address add 192.0.2.1/24 dev pods && ip link set pods up && echo && exec cat"
        )
        holder = subprocess.Popen(
            ["unshare", "-rnm", "sh", "-c", script], stdin=subprocess.PIPE, stdout=subprocess.PIPE
        )
        assert stack.enter_context(holder).stdout.readline(), "this test needs unprivileged user namespaces"
        self.within = _enter(holder.pid)

    def start(self, kind, name):
        self._count += 1
        metadata = self.chart.one("RayCluster")["metadata"]
        release, domain, address = metadata["name"], f"{metadata['namespace']}.svc.cluster.local", self._count
        services = {
            "head": [f"{release}-head-svc"],
            "gateway": [release],
            "store": [f"{name}.{release}-store"],
        }.get(kind, [f"{release}-{kind}"])
        self._names |= dict.fromkeys([name, *(f"{service}.{domain}" for service in services)], f"192.0.2.{address}")
        self._publish()
        container = _as_kuberay_runs_it(self.chart, kind, f"{release}-head-svc.{domain}") or self.chart.container(kind)
        pod = Pod(self, name, f"192.0.2.{address}", container, self.chart.pods[kind]["spec"].get("volumes", ()))
        self.stack.callback(pod.kill)
        if kind != "test":
            self.meant_to_run.add(pod)
        return pod

    def check(self):
        for pod in self.meant_to_run:
            assert pod.process.poll() is None, f"{pod.name} has ended:\n{pod.log}"

    def curl(self, url, *flags):
        command = [*self.within, "curl", "--silent", "--show-error", "--fail-with-body", "--noproxy", "*", *flags, url]
        return subprocess.run(command, capture_output=True, text=True, timeout=400)

    def _publish(self):
        """In place, since the file is mounted."""
        with (self.folder / "hosts").open("r+" if self._count > 1 else "w") as hosts:
            hosts.write("".join(f"{address:15} {name}\n" for name, address in self._names.items()))


@contextmanager
def network(chart):
    with ExitStack() as stack:
        yield Network(chart, stack)


def _as_kuberay_runs_it(chart, kind, head):
    """What the operator adds to a Ray container, after its pod.go. None for other containers."""
    groups = {group["groupName"]: group for group in chart.ray["workerGroupSpecs"]}
    if not (group := (groups | {"head": chart.ray["headGroupSpec"]}).get(kind)):
        return None
    container, variables = chart.container(kind), []
    flags = {"metrics-export-port": "8080", "dashboard-agent-listen-port": "52365"}
    if kind != "head":
        flags["address"] = f"{head}:6379"
    else:
        flags["dashboard-host"] = "0.0.0.0"
        if options := chart.ray.get("gcsFaultToleranceOptions"):
            flags["redis-password"] = "$REDIS_PASSWORD"
            variables = [
                {"name": "RAY_REDIS_ADDRESS", "value": options["redisAddress"]},
                {"name": "RAY_external_storage_namespace", "value": "the-clusters-uid"},
                {"name": "REDIS_PASSWORD", **options["redisPassword"]},
            ]
    words = [f"--{name}={value}" for name, value in (flags | group["rayStartParams"]).items()]
    script = " ".join(["ray start --block", *(["--head"] if kind == "head" else []), *words])
    return container | {"command": ["bash", "-c", script], "env": container["env"] + variables}


class Pod:
    def __init__(self, network, name, address, container, volumes):
        self.name, self.address, self._network, self._container = name, address, network, container
        self._folder = folder = network.folder / name
        (folder / "tmp").mkdir(parents=True)
        self._moved = self._mount({volume["name"]: volume for volume in volumes})
        self._variables = self._environment()
        script = (
            f"hostname {name} && mount -t tmpfs tmpfs /dev/shm && mount --bind {folder}/tmp {network.folder}/tmp && "
            f'read wired && exec "$@" </dev/null'
        )
        namespaces = ["unshare", "--net", "--uts", "--pid", "--fork", "--kill-child", "--mount-proc"]
        command = [*network.within, *namespaces, "sh", "-c", script, "sh", *map(self._expand, container["command"])]
        with (folder / "log").open("w") as log:
            self.process = subprocess.Popen(command, env=self._variables, stdin=subprocess.PIPE, stdout=log, stderr=log)
        (self._first,) = eventually(psutil.Process(self.process.pid).children)
        number, cores = int(address.rpartition(".")[2]), self._first.cpu_affinity()
        if container["name"] == "ray-worker":  # In place of a CPU limit. Or each would start a thread for every core.
            self._first.cpu_affinity([cores[number % len(cores)]])
        wire = f"wire{number}"
        outside = f"ip link add name {wire} up master pods type veth peer name eth0 netns {self._first.pid}"
        inside = f"ip link set lo up && ip address add {address}/24 dev eth0 && ip link set eth0 up"
        subprocess.run([*network.within, *shlex.split(outside)], check=True)
        subprocess.run([*_enter(self._first.pid), "sh", "-c", inside], check=True)
        with self.process.stdin as go:
            go.write(b"\n")

    @property
    def log(self):
        return (self._folder / "log").read_text()

    def execute(self, *command):
        within = _enter(self._first.pid, "--pid", "--uts")
        return subprocess.run([*within, *command], env=self._variables, capture_output=True, text=True, timeout=400)

    def passes(self, probe):
        """`probe` is "startup", "readiness" or "liveness"."""
        probe = self._container[f"{probe}Probe"]
        if "exec" in probe:
            return self.execute(*probe["exec"]["command"]).returncode == 0
        action = probe.get("httpGet") or probe.get("tcpSocket") or probe["grpc"]
        port = self.port(action["port"])
        if "httpGet" in probe:
            url = f"http://{self.address}:{port}{action['path']}"
            return self._network.curl(url, "--max-time", str(probe["timeoutSeconds"])).returncode == 0
        code = _GRPC_HEALTH if "grpc" in probe else "import socket, sys; socket.create_connection(sys.argv[1:], 5)"
        command = [*self._network.within, sys.executable, "-c", code, self.address, str(port)]
        return subprocess.run(command, env=self._variables, capture_output=True).returncode == 0

    def port(self, name):
        return next((port["containerPort"] for port in self._container["ports"] if port["name"] == name), name)

    def wait_until_ready(self):
        for probe in ("startup", "readiness", "liveness"):
            self.wait_for(probe)

    def wait_for(self, probe):
        deadline = time.monotonic() + 400
        while not self.passes(probe):
            self._network.check()
            assert time.monotonic() < deadline, f"{self.name} fails its {probe} probe:\n{self.log}"
            time.sleep(1)

    def stop(self):
        """As the kubelet does. Gives the exit status."""
        hook = self.execute(*self._container["lifecycle"]["preStop"]["exec"]["command"])
        assert hook.returncode == 0, hook.stderr
        self._network.meant_to_run.discard(self)
        self._first.send_signal(signal.SIGTERM)
        return self.process.wait(timeout=200)

    def kill(self):
        """The kernel ends all of a namespace's processes with its first."""
        self._network.meant_to_run.discard(self)
        with suppress(psutil.NoSuchProcess):
            self._first.kill()
        self.process.wait()

    def _mount(self, volumes):
        moved = {}
        for mount in self._container.get("volumeMounts", ()):
            if (path := mount["mountPath"]) in ("/tmp", "/dev/shm"):
                continue
            local = moved[path] = self._folder / path.lstrip("/")
            source = volumes.get(mount["name"], {}).get("configMap")
            files = self._network.chart.one("ConfigMap", source["name"])["data"] if source else {}
            if "subPath" in mount:
                local.write_text(files[mount["subPath"]])
                continue
            local.mkdir(parents=True)
            for name, text in files.items():
                (local / name).write_text(text)
        return moved

    def _environment(self):
        self._variables = {name: os.environ[name] for name in _PASSED_ON if name in os.environ}
        self._variables |= {"PATH": _PATH, "TMPDIR": str(self._network.folder / "tmp"), "PYTHONUNBUFFERED": "1"}
        for entry in self._container.get("env", ()):
            match entry:
                case {"value": value}:
                    self._variables[entry["name"]] = self._expand(value)
                case {"valueFrom": {"fieldRef": {"fieldPath": "metadata.name"}}}:
                    self._variables[entry["name"]] = self.name
                case {"valueFrom": {"secretKeyRef": source}}:
                    if source["key"] in self._network.secrets or not source.get("optional"):
                        self._variables[entry["name"]] = self._network.secrets[source["key"]]
                case _:
                    raise NotImplementedError(entry)
        return self._variables

    def _expand(self, text):
        for path, local in self._moved.items():
            text = re.sub(rf"(^|=){re.escape(path)}(?=/|$)", rf"\g<1>{local}", text)
        return re.sub(r"\$\((\w+)\)", lambda match: self._variables[match[1]], text)


_GRPC_HEALTH = """
import sys, grpc
from grpc_health.v1 import health_pb2 as messages, health_pb2_grpc as stubs
answer = stubs.HealthStub(grpc.insecure_channel(":".join(sys.argv[1:]))).Check(messages.HealthCheckRequest(), 5)
sys.exit(answer.status != answer.SERVING)
"""
