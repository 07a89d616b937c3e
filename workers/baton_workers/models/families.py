"""From a config.json to a model."""

from collections.abc import Callable, Collection
from dataclasses import replace

from baton_workers.checkpoint.quantised import check_quantisation
from baton_workers.checkpoint.settings import Settings
from baton_workers.errors import SetupError
from baton_workers.models import deepseek, fla, llama, qwen3_5
from baton_workers.models.decoder import LM_HEAD, Model

FAMILIES: dict[str, Callable[[Settings], Model]] = {
    "deepseek_v3": deepseek.deepseek_v3,
    "deepseek_v32": deepseek.deepseek_v32,
    "glm_moe_dsa": deepseek.glm_moe_dsa,
    "gla": fla.gla,
    "hgrn2": fla.hgrn2,
    "llama": llama.llama,
    "qwen2": llama.qwen2,
    "qwen3": llama.qwen3,
    "qwen3_5": qwen3_5.qwen3_5,
    "qwen3_5_text": qwen3_5.qwen3_5,
    "qwen3_5_moe": qwen3_5.qwen3_5_moe,
    "qwen3_5_moe_text": qwen3_5.qwen3_5_moe,
    "qwen3_next": qwen3_5.qwen3_next,
}


def text_settings(config: Settings) -> Settings:
    """The language model's settings. A multimodal config nests them, but decides itself whether embeddings are tied."""
    if "text_config" not in config:
        return config
    text = config.section("text_config")
    tied = config.flag("tie_word_embeddings", text.flag("tie_word_embeddings", False))
    return Settings(text.values | {"tie_word_embeddings": tied}, text.origin)


def build_model(config: Settings, stored_names: Collection[str] | None = None) -> Model:
    """Where the checkpoint's tensor names are given, they settle what configs often leave open."""
    family = config.choice("model_type", FAMILIES)
    for architecture in config.items("architectures", []):
        if not str(architecture).endswith(("ForCausalLM", "ForConditionalGeneration")):
            raise SetupError(f"{config.origin}: the architecture {architecture} does not generate text")
    check_quantisation(config)
    text = text_settings(config)
    text.choice("hidden_act", ["silu", "swish"], "silu")

    model = FAMILIES[family](text)
    if stored_names is None:
        has_head = any(map(text.values.get, ("mtp_num_hidden_layers", "num_nextn_predict_layers")))
        return model if has_head else replace(model, head=None)
    has_head = any(name.startswith(model.head_prefix) for name in stored_names)
    return replace(model, tied=model.tied and LM_HEAD not in stored_names, head=model.head if has_head else None)
