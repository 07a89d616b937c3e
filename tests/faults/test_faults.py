import subprocess
import sys

import pytest

from tests.support.namespaces import require_namespaces
from tests.support.programs import require


@pytest.mark.slow
@pytest.mark.timeout(1500)
def test_each_kind_of_fault_once():
    require("redis-server", "`apt-get install redis-server`")
    require_namespaces()
    alone = "unshare", "--map-root-user", "--net", "--pid", "--kill-child", "--mount-proc"
    run = [*alone, sys.executable, "-m", "tests.faults.run", "--requests", "154", "--rounds", "1"]
    result = subprocess.run(run, capture_output=True, text=True, timeout=1400)
    assert result.returncode == 0 and "All 154 answers are right" in result.stdout, result.stdout + result.stderr
