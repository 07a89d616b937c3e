"""DeepSeek-V3, DeepSeek-V3.2 and GLM-5: latent attention, dense in the first and sparse in the others, and experts."""

from baton_workers.checkpoint.settings import Settings
from baton_workers.models.block import Block
from baton_workers.models.decoder import Model
from baton_workers.models.experts import Experts, read_routing
from baton_workers.models.indexer import Indexer
from baton_workers.models.latent_attention import LatentAttention, LatentHeads
from baton_workers.models.mtp import HeadNames, MtpHead
from baton_workers.models.ops import MOST_SCORES, Routing
from baton_workers.models.parts import FeedForward, Norm, SwiGlu
from baton_workers.models.rope import Rope

_FULL, _SHARED = "full", "shared"


def deepseek_v3(config: Settings) -> Model:
    return _model(config, [False] * config.size("num_hidden_layers"))


def deepseek_v32(config: Settings) -> Model:
    return _model(config, [True] * config.size("num_hidden_layers"))


def glm_moe_dsa(config: Settings) -> Model:
    return _model(config, _indexed_layers(config), config.flag("indexer_rope_interleave", True), eps=1e-5)


def _model(config: Settings, indexed: list[bool], indexer_adjacent: bool = False, eps: float = 1e-6) -> Model:
    """`indexed` says which layers have an indexer."""
    for key in ("attention_bias", "mlp_bias"):
        if config.flag(key, False):
            config.refuse(key, "is not supported")
    width, heads, routing = config.size("hidden_size"), LatentHeads.read(config), _routing(config)
    norm, rope = Norm("model.norm", width, config.number("rms_norm_eps", eps)), Rope.read(config, heads.rotary)
    scale = (heads.plain + heads.rotary) ** -0.5 * (rope.yarn.score_gain if rope.yarn else 1)
    sparse, layers = any(indexed), len(indexed)
    if sparse and config.size("index_head_dim") < heads.rotary:
        config.refuse("index_head_dim", f"is less than the {heads.rotary} dimensions that rotate")

    def indexer(module: str, pool: str, layer: int) -> Indexer:
        query_rank, count, dim, top_k = map(
            config.size, ("q_lora_rank", "index_n_heads", "index_head_dim", "index_topk")
        )
        return Indexer(module, width, query_rank, count, dim, top_k, indexer_adjacent, pool, layer)

    def feed_forward(module: str, dense: bool) -> FeedForward:
        if dense:
            return SwiGlu(module, width, config.size("intermediate_size"))
        inner = config.size("moe_intermediate_size")
        shared = SwiGlu(f"{module}.shared_experts", width, inner * config.size("n_shared_experts", 1))
        return Experts(module, width, inner, routing, shared, biased=True)

    def block(index: int, dense: bool) -> Block:
        """The MTP layer is stored as one more. It has pools of its own."""
        module, is_head = f"model.layers.{index}", index == layers
        pools, layer, indexed_before = ("mtp", 0, 0) if is_head else ("attention", index, sum(indexed[:index]))
        own = None
        if sparse and (is_head or indexed[index]):
            own = indexer(f"{module}.self_attn.indexer", f"{pools}.index_keys", indexed_before)
        attention = LatentAttention(f"{module}.self_attn", width, heads, scale, f"{pools}.latents", layer, own)
        return Block(module, attention, feed_forward(f"{module}.mlp", dense), norm)

    head_names = HeadNames(f"model.layers.{layers}", "enorm", "hnorm", "eh_proj", "shared_head.norm")
    selection = [config.size("index_topk"), indexer_adjacent] if sparse else None
    return Model(
        vocab_size=config.size("vocab_size"),
        max_context=config.size("max_position_embeddings"),
        tied=config.flag("tie_word_embeddings", False),
        blocks=[block(index, dense) for index, dense in enumerate(_dense_layers(config))],
        norm=norm,
        rope=rope,
        head=MtpHead(block(layers, dense=False), norm, head_names),
        head_prefix=f"{head_names.module}.",
        settings={"routing": routing, "adjacent": heads.adjacent, "selection": selection},
        scratch_bytes=3 * 4 * MOST_SCORES,
    )


def _routing(config: Settings) -> Routing:
    config.choice("scoring_func", ["sigmoid"], "sigmoid")
    config.choice("topk_method", ["noaux_tc"], "noaux_tc")
    routing = read_routing(config, "n_routed_experts")
    groups, chosen_groups = config.size("n_group", 1), config.size("topk_group", 1)
    if routing.experts % groups or routing.experts < 2 * groups:
        config.refuse("n_group", f"must divide the {routing.experts} experts into groups of two or more")
    if chosen_groups > groups or chosen_groups * routing.experts // groups < routing.chosen:
        config.refuse("topk_group", f"must be at most {groups}, and leave {routing.chosen} experts to choose")
    scale = config.number("routed_scaling_factor", 2.5)
    return routing._replace(scale=scale, groups=groups, chosen_groups=chosen_groups)


def _dense_layers(config: Settings) -> list[bool]:
    if config.size("moe_layer_freq", 1) != 1:
        config.refuse("moe_layer_freq", "is not supported")
    layers, leading = config.size("num_hidden_layers"), config.number("first_k_dense_replace", 3)
    kinds = config.items("mlp_layer_types", ["dense" if index < leading else "sparse" for index in range(layers)])
    if len(kinds) != layers or any(kind not in ("dense", "sparse") for kind in kinds):
        config.refuse("mlp_layer_types", f"must name dense or sparse for each of the {layers} layers")
    return [kind == "dense" for kind in kinds]


def _indexed_layers(config: Settings) -> list[bool]:
    """IndexShare: a layer with no indexer uses the last one's selection. Configs say which in three ways."""
    layers = config.size("num_hidden_layers")
    key = next((key for key in ("indexer_types", "index_topk_pattern") if key in config), "index_skip_topk_offset")
    if key == "index_skip_topk_offset":
        offset, period = config.number(key, 2), config.size("index_topk_freq", 1)
        kinds = [_SHARED if max(index - offset + 1, 0) % period else _FULL for index in range(layers)]
    elif isinstance(config.values[key], str):
        kinds = [{"F": _FULL, "S": _SHARED}.get(letter, letter) for letter in config.text(key)]
    else:
        kinds = config.items(key)
    if len(kinds) != layers or kinds[0] != _FULL or any(kind not in (_FULL, _SHARED) for kind in kinds):
        config.refuse(key, f"must make each of the {layers} layers {_FULL} or {_SHARED}, and the first {_FULL}")
    return [kind == _FULL for kind in kinds]
