"""Llama, Qwen2 and Qwen3: attention in every layer. They differ in biases and in norms on q and k."""

from baton_workers.checkpoint.settings import Settings
from baton_workers.models.attention import Attention, Heads
from baton_workers.models.block import Block
from baton_workers.models.decoder import Model
from baton_workers.models.parts import Norm, SwiGlu
from baton_workers.models.rope import Rope


def llama(config: Settings) -> Model:
    bias = config.flag("attention_bias", False)
    return _model(config, qkv_bias=bias, output_bias=bias, mlp_bias=config.flag("mlp_bias", False))


def qwen2(config: Settings) -> Model:
    return _model(config, qkv_bias=True, output_bias=False)


def qwen3(config: Settings) -> Model:
    bias = config.flag("attention_bias", False)
    return _model(config, qkv_bias=bias, output_bias=bias, head_norms=True)


def _model(
    config: Settings, *, qkv_bias: bool, output_bias: bool, mlp_bias: bool = False, head_norms: bool = False
) -> Model:
    if config.flag("use_sliding_window", False):
        config.refuse("use_sliding_window", "is not supported")
    width, heads = config.size("hidden_size"), Heads.read(config)
    norm = Norm("model.norm", width, config.number("rms_norm_eps", 1e-6))

    def block(layer: int) -> Block:
        module = f"model.layers.{layer}"
        attention = Attention(
            f"{module}.self_attn",
            width,
            heads,
            layer,
            norms_like=norm if head_norms else None,
            qkv_bias=qkv_bias,
            output_bias=output_bias,
        )
        return Block(
            module, attention, SwiGlu(f"{module}.mlp", width, config.size("intermediate_size"), mlp_bias), norm
        )

    return Model(
        vocab_size=config.size("vocab_size"),
        max_context=config.size("max_position_embeddings"),
        tied=config.flag("tie_word_embeddings", False),
        blocks=[block(layer) for layer in range(config.size("num_hidden_layers"))],
        norm=norm,
        rope=Rope.read(config, heads.dim),
    )
