"""Flags, variables and the config file."""

import sys
from pathlib import Path

import pytest

from baton import cli
from baton.cluster.config import ClusterConfig
from baton.cluster.groups import WorkerGroup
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
        ("generate hi --model demo --server a:1", "not both"),
        ("generate hi --dtype float32", "--dtype goes with --model"),
        ("generate hi --model demo --temperature nan", "temperature must be from 0 to 100"),
    ],
)
def test_bad_flags(run, command, complaint):
    assert complaint in run(*command.split())
