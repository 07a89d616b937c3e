"""A small checkpoint of each family beyond dense Qwen3.5 and Llama, written by the library that judges it."""

import atexit
import functools
import shutil
import tempfile
from pathlib import Path

import torch
import transformers

from tests.support import checkpoints, fla
from tests.support.oracle import Oracle

# A first token's output is the norm of (q·k)·v. With the usual epsilon, that magnifies rounding wherever q·k is near 0.
FLA = {
    "vocab_size": checkpoints.VOCAB,
    "norm_eps": 1e-3,
    "hidden_size": 48,
    "num_hidden_layers": 2,
    "eos_token_id": 256,
}
FLA_MODELS = {
    "hgrn2": ("hgrn2", {"expand_ratio": 24, "num_hidden_layers": 3, "hidden_ratio": 2}),
    "hgrn2-unbounded": ("hgrn2", {"expand_ratio": None, "num_heads": 3, "use_lower_bound": False}),
    "gla": ("gla", {"num_heads": 2, "intermediate_size": 80}),
    "gla-grouped": ("gla", {"num_kv_heads": 2, "expand_k": 1, "expand_v": 1.5, "clamp_min": -0.2, "fuse_norm": False}),
    "gla-ungated": ("gla", {"num_heads": 2, "use_output_gate": False, "tie_word_embeddings": True}),
}


EXPERTS = {
    "num_experts": 6,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 20,
    "shared_expert_intermediate_size": 28,
}
QWEN_NEXT = {
    "layer_types": None,
    "full_attention_interval": 2,
    "mlp_only_layers": [1],
    "norm_topk_prob": False,
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 0.25},
}
LATENT = checkpoints.COMMON | {
    "num_hidden_layers": 2,
    "num_attention_heads": 3,
    "num_key_value_heads": 3,
    "q_lora_rank": 28,
    "kv_lora_rank": 20,
    "qk_nope_head_dim": 12,
    "qk_rope_head_dim": 8,
    "v_head_dim": 10,
    "first_k_dense_replace": 1,
    "n_routed_experts": 9,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 20,
    "n_group": 3,
    "topk_group": 2,
}
TOP_K = 12
# With few heads, ReLU would leave many scores at exactly 0, and transformers breaks such ties in no fixed way.
INDEXER = {"index_topk": TOP_K, "index_n_heads": 32, "index_head_dim": 16}
YARN = {"rope_type": "yarn", "rope_theta": 1e3, "factor": 64.0, "original_max_position_embeddings": 64}
INDEX_SHARE = {"num_hidden_layers": 4, "indexer_types": ["full", "shared", "full", "shared"]}


def write_qwen3_5_moe(folder, fused=True, **settings):
    """As 35B-A3B is published: fused experts, but split ones in the MTP layer."""
    text = checkpoints.HYBRID | EXPERTS | {"mtp_num_hidden_layers": 1} | settings
    config = transformers.Qwen3_5MoeConfig(text_config=text, vision_config=checkpoints.VISION)
    torch.manual_seed(0)
    model = checkpoints.randomised(transformers.Qwen3_5MoeForConditionalGeneration(config))
    model.save_pretrained(folder, save_original_format=not fused)
    _add_qwen_head(folder, model.model.language_model.layers[1].self_attn, model.model.language_model.layers[0].mlp)
    return folder


def write_qwen3_next(folder, **settings):
    config = transformers.Qwen3NextConfig(**checkpoints.HYBRID | EXPERTS | QWEN_NEXT | settings)
    model = checkpoints.randomised(transformers.Qwen3NextForCausalLM(config))
    model.save_pretrained(folder)
    _add_qwen_head(folder, model.model.layers[1].self_attn, model.model.layers[0].mlp)
    return folder


def write_latent(family, folder, **settings):
    """With the MTP layer stored as one more, beside copies of the embeddings and of the output matrix."""
    config = transformers.AutoConfig.for_model(family, **LATENT | settings)
    model = checkpoints.randomised(transformers.AutoModelForCausalLM.from_config(config))
    for name, bias in model.named_buffers():
        if name.endswith("e_score_correction_bias"):
            bias.normal_(std=0.2)
    model.save_pretrained(folder)
    layers, width = model.model.layers, config.hidden_size
    norms = "enorm", "hnorm", "shared_head.norm", "input_layernorm", "post_attention_layernorm"
    shapes = _shapes("self_attn", layers[0].self_attn) | _shapes("mlp", layers[-1].mlp)
    shapes |= {f"{name}.weight": (width,) for name in norms} | {"eh_proj.weight": (width, 2 * width)}
    shapes |= {f"{name}.weight": (config.vocab_size, width) for name in ("embed_tokens", "shared_head.head")}
    _add_random(folder, f"model.layers.{len(layers)}", shapes, norms_from=1)
    return folder


def _add_qwen_head(folder, attention, mlp):
    width = attention.o_proj.out_features
    norms = ["layers.0.input_layernorm", "layers.0.post_attention_layernorm"]
    norms += ["pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm"]
    shapes = _shapes("layers.0.self_attn", attention) | _shapes("layers.0.mlp", mlp) | {"fc.weight": (width, 2 * width)}
    _add_random(folder, "mtp", shapes | {f"{name}.weight": (width,) for name in norms})


def _shapes(prefix, module):
    """Of its tensors, with experts split."""
    shapes = {}
    for name, tensor in module.state_dict(prefix=f"{prefix}.").items():
        owner, _, last = name.rpartition(".")
        parts = {"gate_up_proj": ["gate_proj", "up_proj"], "down_proj": ["down_proj"]}.get(last)
        if parts:
            count, rows, columns = tensor.shape
            shapes |= {f"{owner}.{e}.{p}.weight": (rows // len(parts), columns) for e in range(count) for p in parts}
        else:
            shapes[name] = tensor.shape
    return shapes


def _add_random(folder, prefix, shapes, norms_from=0):
    """transformers does not write MTP heads."""
    generator = torch.Generator().manual_seed(1)
    added = {
        f"{prefix}.{name}": torch.randn(shape, generator=generator) * shape[-1] ** -0.5 + norms_from * (len(shape) == 1)
        for name, shape in shapes.items()
    }
    checkpoints.edit_tensors(folder / "model.safetensors", lambda tensors: tensors.update(added))


WRITERS = {
    "qwen3.5-moe": write_qwen3_5_moe,
    "qwen3-next": write_qwen3_next,
    "glm-5.2": functools.partial(write_latent, "glm_moe_dsa", **INDEXER, **INDEX_SHARE, n_group=1, topk_group=1),
    "deepseek-v3.2": functools.partial(
        write_latent, "deepseek_v32", **INDEXER, rope_parameters=YARN | {"mscale": 1.0, "mscale_all_dim": 0.7}
    ),
    "deepseek-v3": functools.partial(write_latent, "deepseek_v3", rope_parameters=YARN, n_shared_experts=2),
    "deepseek-v3-full-rank": functools.partial(
        write_latent, "deepseek_v3", q_lora_rank=None, rope_interleave=False, norm_topk_prob=False
    ),
}


@functools.cache
def checkpoint(name):
    """Its folder, and its oracle."""
    folder = Path(tempfile.mkdtemp(prefix=f"baton-{name}-"))
    atexit.register(shutil.rmtree, folder)
    checkpoints.write_tokenizer(folder)
    if name in FLA_MODELS:
        family, settings = FLA_MODELS[name]
        fla.call("write", folder, family, FLA | settings)
        return folder, fla.FlaOracle(folder)
    torch.manual_seed(0)
    return WRITERS[name](folder), Oracle(folder)
