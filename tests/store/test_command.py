"""`baton store`."""

import signal

import pytest
from typer.testing import CliRunner

from baton.cli import app
from baton_store.errors import StoreError
from baton_workers.errors import SetupError
from tests.support.programs import eventually, free_port


def test_it_takes_variables_starts_without_redis_and_ends_cleanly(stores, tmp_path):
    variables = {
        "BATON_MEMORY": "8 MiB",
        "BATON_DISK": str(tmp_path / "new"),
        "BATON_DISK_SIZE": "1GB",
        "BATON_CLUSTER_KEY": "swordfish",
        "BATON_REDIS": f"redis://:hunter2@127.0.0.1:{free_port()}",
    }
    shard = stores.process("--advertise=localhost:9", environment=variables)
    with pytest.raises(StoreError, match="needs the cluster's key"):
        stores.client(shard).status()
    store = stores.client(shard, key="swordfish")
    eventually(lambda: store.status().catalog_away)
    status = store.status()
    assert (status.budget_bytes, status.disk_budget_bytes, status.catalog) == (8 << 20, 10**9, "redis")

    assert shard.stop(signal.SIGTERM) == 0
    assert "on localhost:9," in shard.log and "cannot use Redis" in shard.log
    assert not any(secret in f"{shard.log} {status}" for secret in ("hunter2", "swordfish"))


@pytest.mark.parametrize(
    ("flag", "complaint"),
    [
        ("--host=0.0.0.0", "--allow-unauthenticated"),
        ("--cluster-key=two words", "--cluster-key must be"),
        ("--memory=lots", "--memory must be a size"),
        ("--disk-size=1GB", "go together"),
        ("--disk=folder", "go together"),
        ("--advertise=nowhere", "--advertise must be HOST:PORT"),
        ("--redis=localhost", "Redis URL must look like"),
        ("--no-shared-memory", "cannot listen on 127.0.0.1"),
    ],
)
def test_refusals(stores, monkeypatch, flag, complaint):
    monkeypatch.setattr(signal, "signal", lambda *_: None)
    taken = stores.server().address.rpartition(":")[2]
    with pytest.raises(SetupError, match=complaint):
        CliRunner().invoke(app, ["store", f"--port={taken}", flag], catch_exceptions=False)
