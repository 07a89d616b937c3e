"""The example in the docs is a working family."""

import re
import shutil
from pathlib import Path

from baton_workers.models import families, fla, gated_linear
from tests.support.checkpoints import edit_json
from tests.support.engines import Worker, prompt_of, runner_for, sampler
from tests.support.families import checkpoint

PAGE = Path(__file__).parents[2] / "docs/adding-a-model.md"


def test_the_example_answers_as_flash_linear_attention_does(tmp_path, monkeypatch):
    names = vars(fla) | vars(gated_linear)
    exec("\n".join(re.findall(r"```python\n(.*?)```", PAGE.read_text(), re.DOTALL)), names)
    monkeypatch.setitem(families.FAMILIES, "example", names["hgrn2"])
    original, oracle = checkpoint("hgrn2-unbounded")
    folder = shutil.copytree(original, tmp_path / "model")
    spelled_out = {"model_type": "example", "expand_ratio": 16, "intermediate_size": 256}
    edit_json(folder / "config.json", lambda config: config.update(spelled_out))
    with Worker(runner_for(folder, speculate="ngram:2", max_context=256)) as worker:
        answer = worker.run(prompt_of(21), sampler(3))
    oracle.check(answer.prompt, answer.tokens)
