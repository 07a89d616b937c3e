"""HGRN2 and GLA, as flash-linear-attention stores them: no attention, no position encoding, and so no pages."""

from collections.abc import Callable
from typing import Any

from baton_workers.checkpoint.settings import Settings
from baton_workers.models.block import Block
from baton_workers.models.decoder import Model
from baton_workers.models.gated_linear import Gla, Hgrn2, Recurrence
from baton_workers.models.ops import GlaRule
from baton_workers.models.parts import Mixer, Norm, SwiGlu

_CONTEXT = 65_536  # A recurrence has no limit of its own, but each slot keeps room for this many token ids.
_GLA_SOFTNESS = 16


def hgrn2(config: Settings) -> Model:
    width, norm = config.size("hidden_size"), _norm(config)
    by_heads = "num_heads" in config and "expand_ratio" not in config
    dim = width // config.size("num_heads") if by_heads else config.size("expand_ratio", 128)
    if not dim or width % dim:
        config.refuse("num_heads" if by_heads else "expand_ratio", f"must divide the hidden size of {width}")
    bounded_layers = config.size("num_hidden_layers") if config.flag("use_lower_bound", True) else 0

    def mixer(module: str, layer: int) -> Mixer:
        return Hgrn2(module, Recurrence(layer, width // dim, dim, dim, GlaRule(dim**-0.5)), norm, bounded_layers)

    return _model(config, mixer, {"head_dim": dim})


def gla(config: Settings) -> Model:
    width, heads = config.size("hidden_size"), config.size("num_heads", 4)
    kv_heads = config.size("num_kv_heads", heads)
    if heads % kv_heads:
        config.refuse("num_kv_heads", f"must divide the {heads} heads")

    def head_dim(key: str, default: float) -> int:
        total = round(width * config.number(key, default))
        return total // heads if total > 0 and not total % heads else config.refuse(key, f"does not fit {heads} heads")

    keys, values, gated = head_dim("expand_k", 0.5), head_dim("expand_v", 1), config.flag("use_output_gate", True)
    rule = GlaRule(keys**-0.5, _GLA_SOFTNESS)
    if "clamp_min" in config:
        if config.number("clamp_min") > 0:
            config.refuse("clamp_min", "must not be positive")
        rule = rule._replace(min_log_decay=config.number("clamp_min"))
    norm_name = "g_norm_swish_gate" if gated and config.flag("fuse_norm", True) else "g_norm"

    def mixer(module: str, layer: int) -> Mixer:
        norm = _norm(config).named(f"{module}.{norm_name}", values)
        return Gla(module, width, Recurrence(layer, heads, keys, values, rule), kv_heads, norm, gated)

    return _model(config, mixer, {"clamp_min": config.values.get("clamp_min")})


def _norm(config: Settings) -> Norm:
    return Norm("model.norm", config.size("hidden_size"), config.number("norm_eps", 1e-6))


def _model(config: Settings, mixer: Callable[[str, int], Mixer], settings: dict[str, Any]) -> Model:
    for key in ("attn", "attnres_block_size", "feature_map", "use_short_conv"):
        if config.values.get(key):
            config.refuse(key, "is not supported")
    if not config.flag("elementwise_affine", True):
        config.refuse("elementwise_affine", "is not supported")
    norm = _norm(config)
    inner = int(norm.width * config.number("hidden_ratio", 4) * 2 / 3)
    inner = config.size("intermediate_size", -(-inner // 256) * 256)

    def block(layer: int) -> Block:
        module = f"model.layers.{layer}"
        feed_forward = SwiGlu(f"{module}.mlp", norm.width, inner)
        return Block(module, mixer(f"{module}.attn", layer), feed_forward, norm, ("attn_norm", "mlp_norm"))

    return Model(
        vocab_size=config.size("vocab_size"),
        max_context=max(config.size("max_position_embeddings", _CONTEXT), _CONTEXT),
        tied=config.flag("tie_word_embeddings", False),
        blocks=[block(layer) for layer in range(config.size("num_hidden_layers"))],
        norm=norm,
        embeddings="model.embeddings.weight",
        settings=settings,
    )
