"""A wrong MTP head changes no answer, only how many drafts are accepted. So compare the head's own output."""

import copy
import json

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from baton_workers.engine.plan import Admission, PageGrant, Place, Plan, Row
from baton_workers.models.mtp import MTP_HIDDEN
from tests.support.engines import prompt_of, runner_for, sampler
from tests.support.families import checkpoint

# The prefix of its layer; then its norms of the embedding and the hidden state, its projection, and its last norm.
QWEN = "mtp.layers.0.", ["mtp.pre_fc_norm_embedding", "mtp.pre_fc_norm_hidden", "mtp.fc", "mtp.norm"]
ONE_LAYER = {
    "layer_types": lambda kinds: [next(kind for kind in kinds if kind != "linear_attention")],
    "num_hidden_layers": lambda _: 1,
    "first_k_dense_replace": lambda _: 0,
    "mlp_layer_types": lambda _: ["sparse"],
    "indexer_types": lambda _: ["full"],
}


def deepseek(layer):
    prefix = f"model.layers.{layer}."
    return prefix, [prefix + name for name in ("enorm", "hnorm", "eh_proj", "shared_head.norm")]


@torch.no_grad()
def heads_output(folder, model, names, tokens, scratch):
    """transformers runs the head's layer as a model of one layer."""
    stored, (prefix, around) = load_file(folder / "model.safetensors"), names
    embedding_norm, hidden_norm, merge, last_norm = (stored.pop(f"{name}.weight") for name in around)
    layer = {name.replace(prefix, "model.layers.0."): x for name, x in stored.items() if name.startswith(prefix)}
    tables = {"model.embed_tokens.weight": model.model.embed_tokens.weight, "lm_head.weight": model.lm_head.weight}
    save_file(layer | tables | {"model.norm.weight": last_norm}, scratch / "model.safetensors", {"format": "pt"})
    config = json.loads(model.config.to_json_string())
    config |= {key: edit(config[key]) for key, edit in ONE_LAYER.items() if key in config}
    (scratch / "config.json").write_text(json.dumps(config))

    def norm(x, weight):
        module = copy.deepcopy(model.model.norm)
        module.weight.copy_(weight)
        return module(x)

    ids = torch.tensor([tokens])
    hidden = model.model(ids[:, :-1], use_cache=False).last_hidden_state
    joined = torch.cat([norm(model.model.embed_tokens(ids[:, 1:]), embedding_norm), norm(hidden, hidden_norm)], dim=-1)
    head = transformers.AutoModelForCausalLM.from_pretrained(scratch).model
    return head(inputs_embeds=joined @ merge.T, use_cache=False).last_hidden_state[0, -1]


@pytest.mark.parametrize(
    ("name", "names"),
    [("qwen3.5-moe", QWEN), ("qwen3-next", QWEN), ("glm-5.2", deepseek(4)), ("deepseek-v3", deepseek(2))],
)
def test_the_head_computes_what_transformers_layers_do(name, names, tmp_path):
    (folder, oracle), prompt, place = checkpoint(name), prompt_of(30), Place(1, [1, 2, 3])
    runner = runner_for(folder, speculate="mtp:1", max_context=256)
    admission = Admission(1, prompt, len(prompt), 0, (), sampler())
    grants = [PageGrant(1, *page) for page in enumerate(place.pages)]
    (emitted,) = runner.submit(Plan([admission], grants, prefills=[Row(1, len(prompt))]))().rows
    actual = runner.read(next(spec for spec in runner.schema if spec.name == MTP_HIDDEN), place, range(1))[0]
    expected = heads_output(folder, oracle.model, names, [*prompt, *emitted.tokens], tmp_path)
    torch.testing.assert_close(torch.from_numpy(actual), expected, atol=1e-4, rtol=0)
