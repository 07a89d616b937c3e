"""Qwen3.5 and Qwen3-Next: gated delta rule in most layers, gated attention in the rest, and an MTP head."""

from baton_workers.checkpoint.settings import Settings
from baton_workers.models.attention import Attention, Heads
from baton_workers.models.block import Block
from baton_workers.models.decoder import Model
from baton_workers.models.experts import Experts, read_routing
from baton_workers.models.gated_delta import GatedDelta
from baton_workers.models.mtp import MTP_CACHE, MtpHead
from baton_workers.models.ops import Routing
from baton_workers.models.parts import FeedForward, Mixer, Norm, SwiGlu
from baton_workers.models.rope import Rope

_LINEAR, _FULL = "linear_attention", "full_attention"


def qwen3_5(config: Settings) -> Model:
    return _model(config, None)


def qwen3_5_moe(config: Settings) -> Model:
    return _model(config, read_routing(config, "num_experts")._replace(normalises=True))


def qwen3_next(config: Settings) -> Model:
    return _model(config, read_routing(config, "num_experts"), by_key_head=True)


def _model(config: Settings, routing: Routing | None, by_key_head: bool = False) -> Model:
    if not config.flag("attn_output_gate", True):
        config.refuse("attn_output_gate", "is not supported")
    width, heads, bias = config.size("hidden_size"), Heads.read(config), config.flag("attention_bias", False)
    norm = Norm("model.norm", width, config.number("rms_norm_eps", 1e-6), offset=1)

    def feed_forward(module: str, dense: bool) -> FeedForward:
        if dense or not routing:
            return SwiGlu(module, width, config.size("intermediate_size"))
        shared = SwiGlu(f"{module}.shared_expert", width, config.size("shared_expert_intermediate_size"))
        return Experts(module, width, config.size("moe_intermediate_size"), routing, shared, gates_shared=True)

    def block(module: str, kind: str, layer: int, dense: bool = False, pool: str = "attention.kv") -> Block:
        mixer: Mixer
        if kind == _LINEAR:
            mixer = GatedDelta(f"{module}.linear_attn", config, layer, norm.eps, by_key_head)
        else:
            name = f"{module}.self_attn"
            mixer = Attention(
                name, width, heads, layer, pool=pool, norms_like=norm, gated=True, qkv_bias=bias, output_bias=bias
            )
        return Block(module, mixer, feed_forward(f"{module}.mlp", dense), norm)

    def is_dense(index: int) -> bool:
        return index in config.items("mlp_only_layers", []) or (index + 1) % config.size("decoder_sparse_step", 1) > 0

    kinds = _layer_kinds(config)
    return Model(
        vocab_size=config.size("vocab_size"),
        max_context=config.size("max_position_embeddings"),
        tied=config.flag("tie_word_embeddings", False),
        blocks=[
            block(f"model.layers.{index}", kind, kinds[:index].count(kind), is_dense(index))
            for index, kind in enumerate(kinds)
        ],
        norm=norm,
        rope=Rope.read(config, heads.dim, rotary_share=0.25),
        head=MtpHead(block("mtp.layers.0", _FULL, 0, pool=MTP_CACHE), norm),
        settings={"routing": routing} if routing else {},
    )


def _layer_kinds(config: Settings) -> list[str]:
    layers, interval = config.size("num_hidden_layers"), config.size("full_attention_interval", 4)
    kinds = config.items("layer_types", [_LINEAR if (index + 1) % interval else _FULL for index in range(layers)])
    if len(kinds) != layers or any(kind not in (_LINEAR, _FULL) for kind in kinds):
        config.refuse("layer_types", f"must name {_LINEAR} or {_FULL} for each of the {layers} layers")
    return kinds
