"""The programs in examples/, against the bundled model."""

import re
import runpy
from pathlib import Path

import pytest

from baton_workers.checkpoint.locate import DEMO_FOLDER
from tests.support.clusters import in_process

OUTPUTS = {
    "chat.py": r"\d+ tokens in, \d+ out",
    "grpc_client.py": r"prefill-0 read the prompt.\n-[\d.]+  This is.*\n-[\d.]+  File",
    "structured_output.py": r"Review\(sentiment='(positive|negative)', stars=[1-5]\)",
    "tool_calls.py": r"The model calls Forecast\(city='(Lima|Oslo)'\)",
}


@pytest.fixture(scope="module")
def service():
    with in_process(DEMO_FOLDER) as service:
        yield service


@pytest.mark.parametrize("program", sorted((Path(__file__).parents[2] / "examples").glob("*.py")), ids=lambda p: p.name)
def test_example(service, program, monkeypatch, capsys):
    monkeypatch.setenv("OPENAI_BASE_URL", f"http://127.0.0.1:{service.http_port}/v1")
    monkeypatch.setenv("BATON_SERVER", service.address)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    runpy.run_path(str(program), run_name="__main__")
    assert re.search(OUTPUTS[program.name], capsys.readouterr().out)
