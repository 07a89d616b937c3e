"""Flags, variables and the config file."""

import re
import sys
from pathlib import Path

import pytest
import typer

from baton import cli
from baton.cluster.config import ClusterConfig
from baton.cluster.groups import WorkerGroup
from baton.cluster.scaling import Targets
from baton.gateway.config import GatewayConfig
from baton.router.config import RouterConfig
from baton_workers.config import Speculation

STORED = Path(__file__).parent.parent / "stored" / "config-v1.yaml"


class Started(Exception):
    pass


@pytest.fixture
def run(monkeypatch, capsys):
    """The configuration that the command would start, or its complaint."""

    def start(config):
        raise Started(config)

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["baton", *map(str, arguments)])
        try:
            cli.main()
        except Started as started:
            return started.args[0]
        except SystemExit as exit:
            assert exit.code
            return capsys.readouterr().err

    for module in ("serve", "generate"):
        monkeypatch.setattr(sys.modules[f"baton.cli.{module}"], "ready_cluster", start)
    return run


def test_a_config_file_of_version_1_still_opens(run):
    groups = [("prefill", "cuda", 2), ("decode", "cuda", 4), ("decode", "cpu", 1), ("colocated", "cpu", 1)]
    assert run("serve", "--config", STORED) == ClusterConfig(
        model="demo",
        groups=[WorkerGroup(*group) for group in groups],
        host="127.0.0.2",
        port=50052,
        http_port=8001,
        dtype="float32",
        speculation=Speculation(),
        disaggregate="always",
        max_context=1024,
        max_requests=32,
        max_queue=0,
        worker_memory=40 * 10**9,
        store_memory=512 << 20,
        redis="redis://127.0.0.1:6379/1",
        dashboard=False,
        cluster_address=("127.0.0.3", 6380),
        mixed_weights=True,
    )


def test_a_config_file_with_groups_still_opens(run):
    config = run("serve", "--config", STORED.with_name("config-v1-groups.yaml"))
    assert config.groups == [
        WorkerGroup("prefill", "cuda", 1, 4, "readers", {"h100-pod": 1}, {}, 2, 16, 40 * 10**9),
        WorkerGroup("decode", "tpu", 8, labels={"zone": "east"}),
        WorkerGroup("colocated", "cpu", 0),
    ]
    assert (config.ray_address, config.revision, config.ray_metrics_port) == (("ray-head", 6379), 3, 8080)
    assert (config.stores, config.store_replicas) == ((("store-0", 50052), ("store-1", 50052)), 2)
    assert (config.targets, config.grace, config.sparse_pages) == (Targets(1.5, 0.03, 10, 300), 45, 32)
    assert config.router == RouterConfig(prefix_cache=False, snapshot_every=0, worker_timeout=20, recovery_timeout=60)
    assert (config.cluster_key, config.allow_unauthenticated) == ("three", True)
    assert config.gateway == GatewayConfig(("qwen", "default"), ("one",), "two", None, None, "hermes", "off", 100)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_file_saved_on_windows(run, tmp_path, encoding):
    (path := tmp_path / "baton.yaml").write_text(STORED.read_text(), encoding=encoding, newline="\r\n")
    assert run("serve", "--config", path) == run("serve", "--config", STORED)


@pytest.mark.parametrize(
    ("text", "size"),
    [("8GiB", 8 << 30), ("8Gi", 8 << 30), ("8 GB", 8e9), ("8g", 8e9), ("1.5 mib", 3 << 19), ("80", 80)],
)
def test_sizes(run, tmp_path, text, size):
    (path := tmp_path / "baton.yaml").write_text(f"worker_memory: {text}")
    assert run("serve", "demo", "--config", path).worker_memory == size


@pytest.mark.parametrize(
    "text",
    [
        "api_key:hunter2\nport: 1",
        "api_key: hunter2 and more",
        "cluster_key: hunter2é",
        "cluster_key: [hunter2]",
        "admin_key: hunter2\napi_key: hunter2",
        "admin_key: *hunter2",
        "admin_key: !hunter2",
        "admin_key: &hunter2",
        "admin_key: #hunter2",
        'redis: "redis://:hunter2@host',
    ],
)
def test_a_complaint_never_quotes_a_secret(run, tmp_path, text):
    (path := tmp_path / "baton.yaml").write_text(text)
    complaint = run("serve", "demo", "--config", path)
    assert complaint.startswith("error: ") and "hunter2" not in complaint


def test_keys_can_come_from_variables_and_stay_out_of_reprs(run, monkeypatch):
    for name, value in {"API_KEY": "hunter1 hunter2", "CLUSTER_KEY": "hunter3", "REDIS": "redis://:hunter4@a"}.items():
        monkeypatch.setenv(f"BATON_{name}", value)
    config = run("serve", "demo", "--host", "192.0.2.1", "--tensor-parallel", 1)
    assert (config.gateway.api_keys, config.cluster_key) == (("hunter1", "hunter2"), "hunter3")
    assert "hunter" not in repr(config)


def test_shared_memory_can_be_turned_off(run):
    assert run("serve", "demo").shared_memory and not run("serve", "demo", "--no-shared-memory").shared_memory


def test_the_docs_name_every_flag():
    pages = ("cli.md", "store.md", "bench.md", "large-models.md")
    docs = "".join((STORED.parents[2] / "docs" / name).read_text() for name in pages)
    commands = typer.main.get_command(cli.app).commands.values()
    flags = {name for command in commands for flag in command.params for name in flag.opts if name.startswith("--")}
    assert {flag for flag in flags if not re.search(rf"{flag}(?![\w-])", docs)} == set()


def test_flags_come_before_variables_and_variables_before_the_file(run, monkeypatch):
    for name, value in {
        "CONFIG": str(STORED),
        "PORT": "1",
        "HTTP_PORT": "2",
        "DECODE": "cpu:3 cuda",
        "NO_DASHBOARD": "0",
    }.items():
        monkeypatch.setenv(f"BATON_{name}", value)
    config = run("serve", "other", "--port", 3)
    assert (config.model, config.port, config.http_port, config.max_context, config.dashboard) == (
        "other",
        3,
        2,
        1024,
        True,
    )
    assert [str(group) for group in config.groups if group.role == "decode"] == ["--decode cpu:3", "--decode cuda:1"]


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("prot: 1", "line 1: there is no setting 'prot'; did you mean port?"),
        ("port: 1\nport: 2", "line 2: port is set twice"),
        ("port: [1]", "port must be a single value"),
        ("port: many", "line 1: port: "),
        ("decode: {cpu: 2}", "a list such as"),
        ("port: 1\nstore_memory: 8 gigs", "line 2: store_memory must be a size"),
        ("decode:\n- cpu\n- gpu", "line 3: there is no back end 'gpu'"),
        ("decode:\n\t- cpu", "plain spaces"),
        ("port:\xa01\nhost: a", "plain spaces"),
        ("store: [a:1, b]", "line 1: store must be HOST:PORT"),
        ("Max-Context: 1", "did you mean max_context?"),
        (
            "groups:\n- role: decode\n  backend: cpu\n  replica: 2",
            "line 4: there is no setting 'replica'; did you mean",
        ),
        ("groups: [{role: decode}]", "needs a role and a backend"),
        ("groups: [{role: decode, backend: cpu, replicas: 0}]", "every group has 0 replicas"),
        ("groups: [{role: decode, backend: cpu, min_replicas: 3, max_replicas: 2}]", "from its minimum to 64"),
        ("groups: [{role: decode, backend: cpu, resources: {pod: 1}}]", "needs --ray-address"),
        ("groups: [{role: decode, backend: cpu, resources: {pod: 1.5}}]", "or a whole number"),
        ("groups: [{role: decode, backend: cpu, name: a}, {role: decode, backend: mlx, name: a}]", "named a"),
        ("groups: [{role: decode, backend: cpu}]\ndecode: cpu", "line 2: give decode or groups"),
        ("version: 2", "this release reads version 1"),
        ("- port", "lines of `setting: value`"),
        ("port: 1\n  host: a: b", "line 2: not valid YAML"),
        ("[" * 30_000, "nested too deeply"),
        ("#" * 70_000, "larger than 65536 bytes"),
    ],
    ids=lambda text: text[:20],
)
def test_a_bad_config_file(run, tmp_path, text, complaint):
    (path := tmp_path / "baton.yaml").write_text(text)
    assert complaint in run("serve", "demo", "--config", path)


@pytest.mark.parametrize(
    ("command", "complaint"),
    [
        ("serve demo --prefill cpu", "add --decode or --colocated"),
        ("serve demo --decode cpu --disaggregate always", "needs a --prefill worker"),
        ("serve demo --decode gpu", "no back end 'gpu'"),
        ("serve demo --decode cpu:0", "from 1 to 64"),
        ("serve demo --speculate mtp:8", "K from 0 to 7"),
        ("serve demo --cluster-address 0.0.0.0:6379", "must be HOST:PORT"),
        ("serve demo --allow-mixed-weights", "needs --cluster-address"),
        ("serve demo --worker-memory lots", "a size such as"),
        ("serve demo --decode cpu:4-2", "from its minimum to 64"),
        ("serve demo --tensor-parallel 2 --decode mlx", "cannot work on the mlx back end"),
        ("serve demo --quantize awq", "must be fp8 or off, not 'awq'"),
        ("serve demo --host 192.0.2.1", "give --api-key, or --allow-unauthenticated"),
        ("serve demo --host :: --admin-key a", "give --api-key, or --allow-unauthenticated"),
        ("serve demo --store a:1 --redis redis://b", "--redis is for the built-in store"),
        ("serve demo --store a:1 --store-replicas 2", "at least as many --store shards"),
        ("serve demo --store-disk folder", "go together"),
        ("serve demo --ray-address ray://head:10001", "not a URL"),
        ("serve demo --revision 2", "needs --ray-address"),
        ("serve demo --grace nan", "--grace"),
        ("drain", "either WORKER_ID or --local"),
        ("drain --local", "needs --run-dir"),
        ("generate hi --model demo --server a:1", "not both"),
        ("generate hi --dtype float32", "--dtype goes with --model"),
        ("generate hi --model demo --temperature nan", "temperature must be from 0 to 100"),
    ],
)
def test_bad_flags(run, command, complaint):
    assert complaint in run(*command.split())
