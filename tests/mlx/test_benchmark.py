import pytest

from benchmarks.host import PEERS, compare
from benchmarks.workloads import Workload
from tests.support import checkpoints


@pytest.mark.parametrize("backend", PEERS)
def test_the_engine_and_its_peer_do_the_same_work(tmp_path, backend):
    result = compare(backend, checkpoints.write_text_model(tmp_path, "llama"), Workload(1, 9, 6), repeats=2)
    assert result["same_tokens"] and [len(runs) for runs in result["runs"].values()] == [2, 2]
