"""The demonstration model: transformers' Qwen3.5 classes, a multi-token prediction (MTP) head, and their checkpoint."""

# ruff: noqa: E402

import sys

# transformers binds flash-linear-attention's kernels on import if it can. Their autotuning outlasts the whole
# training run, so make that import fail, which selects the plain torch implementation.
sys.modules["fla"] = None  # type: ignore[assignment]

import json
import math
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save
from tokenizers import Tokenizer
from torch import nn
from transformers import DynamicCache
from transformers.models.qwen3_5 import modeling_qwen3_5 as qwen
from transformers.models.qwen3_5.configuration_qwen3_5 import Qwen3_5TextConfig

from training.corpus import END_OF_TEXT

DRAFT_DEPTH = 3
MAX_POSITIONS = 4096
FLOAT32_SUFFIXES = ("A_log", "linear_attn.norm.weight")
RESIDUAL_PROJECTIONS = ("out_proj", "o_proj", "down_proj")
# The model completes code and knows no roles, so a conversation is just its texts in order.
CHAT_TEMPLATE = "{% for message in messages %}{{ message['content'] or '' }}{% endfor %}"


def text_settings(tokenizer: Tokenizer) -> dict[str, Any]:
    """Return the `text_config` of config.json.

    Key and value widths differ and heads are grouped in both layer types, so a server that confuses them fails here.
    """
    return {
        "model_type": "qwen3_5_text",
        "dtype": "bfloat16",
        "mamba_ssm_dtype": "float32",
        "vocab_size": tokenizer.get_vocab_size(),
        "eos_token_id": tokenizer.token_to_id(END_OF_TEXT),
        "tie_word_embeddings": True,
        "max_position_embeddings": MAX_POSITIONS,
        "hidden_size": 256,
        "intermediate_size": 640,
        "hidden_act": "silu",
        "rms_norm_eps": 1e-6,
        "num_hidden_layers": 4,
        "full_attention_interval": 4,
        "layer_types": ["linear_attention"] * 3 + ["full_attention"],
        "linear_conv_kernel_dim": 4,
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 4,
        "linear_key_head_dim": 32,
        "linear_value_head_dim": 64,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 64,
        "attention_bias": False,
        "attn_output_gate": True,
        "rope_parameters": {
            "rope_type": "default",
            "rope_theta": 10000.0,
            "partial_rotary_factor": 0.25,
            "mrope_interleaved": True,
            "mrope_section": [3, 3, 2],  # sums to the 8 rotated pairs
        },
        "mtp_num_hidden_layers": 1,
        "mtp_use_dedicated_embeddings": False,
    }


class MtpHead(nn.Module):
    """One attention layer that predicts a token further ahead. Attribute names are the checkpoint's, after `mtp.`."""

    def __init__(self, config: Qwen3_5TextConfig) -> None:
        super().__init__()
        width = config.hidden_size
        self.pre_fc_norm_embedding = qwen.Qwen3_5RMSNorm(width, config.rms_norm_eps)
        self.pre_fc_norm_hidden = qwen.Qwen3_5RMSNorm(width, config.rms_norm_eps)
        self.fc = nn.Linear(2 * width, width, bias=False)
        self.layers = nn.ModuleList([qwen.Qwen3_5DecoderLayer(config, config.layer_types.index("full_attention"))])
        self.norm = qwen.Qwen3_5RMSNorm(width, config.rms_norm_eps)

    def forward(
        self,
        embeddings: torch.Tensor,
        hidden: torch.Tensor,
        rotation: tuple[torch.Tensor, torch.Tensor],
        visible: torch.Tensor,
        cache: DynamicCache,
    ) -> torch.Tensor:
        """Map states and their next tokens' embeddings, both [batch, length, width], to states one token later."""
        joined = torch.cat([self.pre_fc_norm_embedding(embeddings), self.pre_fc_norm_hidden(hidden)], dim=-1)
        # Positional, because the cache's keyword differs between transformers versions. None is the position ids.
        return self.norm(self.layers[0](self.fc(joined), rotation, visible, None, cache))


class DemoModel(nn.Module):
    """The main model and its head, which share one embedding table for input and output."""

    def __init__(self, settings: dict[str, Any], dropout: float) -> None:
        super().__init__()
        self.settings = settings
        config = Qwen3_5TextConfig(**{**settings, "dtype": "float32"}, attn_implementation="sdpa")
        self.language_model = qwen.Qwen3_5TextModel(config)
        self.mtp = MtpHead(config)
        # At the default of 0.02 the layers' outputs drown the embeddings, and training lingers at unigram statistics.
        nn.init.normal_(self.language_model.embed_tokens.weight, std=0.06)

        # Qwen3.5 has no residual dropout. Hooks add it without changing any tensor's name.
        self.dropout = nn.Dropout(dropout)
        for name, module in self.language_model.named_modules():
            if name.endswith(RESIDUAL_PROJECTIONS):
                module.register_forward_hook(lambda _module, _inputs, output: self.dropout(output))
            if isinstance(module, qwen.Qwen3_5GatedDeltaNet):
                initialize_linear_layer(module)

    def hidden_states(self, tokens: torch.Tensor) -> torch.Tensor:
        """Map tokens [batch, length] to the main model's states after its final norm, [batch, length, width]."""
        return self.language_model(input_ids=tokens, use_cache=False).last_hidden_state

    def logits(self, hidden: torch.Tensor) -> torch.Tensor:
        return nn.functional.linear(hidden, self.language_model.embed_tokens.weight)

    def forward(self, tokens: torch.Tensor) -> tuple[torch.Tensor, list[torch.Tensor]]:
        """Return the main logits [batch, length, vocabulary] and the teacher-forced logits of each chained draft.

        Draft d (from 1) has length - d slots. Its slot t has read the tokens up to t + d, so it predicts the same
        token as the main model's position t + d.
        """
        batch, length = tokens.shape
        hidden = self.hidden_states(tokens)
        main_logits = self.logits(hidden)

        slots = torch.arange(length, device=tokens.device)
        # As in serving, a chain that starts at slot t sees the first-depth slots up to t and then only its own links.
        # The cache appends each depth's keys, so the mask [length, depth * length] gains one diagonal block a depth.
        visible = slots[:, None] >= slots
        own_link = slots[:, None] == slots
        cache = DynamicCache()
        draft_logits = []
        for depth in range(1, DRAFT_DEPTH + 1):
            # Tokens that wrap around land in the last `depth` slots, which no earlier slot sees and which are cut off.
            embeddings = self.language_model.embed_tokens(tokens.roll(-depth, dims=1))
            rotation = self.language_model.rotary_emb(hidden, (slots + depth).expand(3, batch, length))
            hidden = self.mtp(embeddings, hidden, rotation, visible[None, None], cache)
            draft_logits.append(self.logits(hidden[:, :-depth]))
            visible = torch.cat([visible, own_link], dim=1)
        return main_logits, draft_logits


@torch.no_grad()
def initialize_linear_layer(layer: qwen.Qwen3_5GatedDeltaNet) -> None:
    """Replace transformers' initial values, under which the state forgets almost everything at every token."""
    half_lives = torch.logspace(math.log10(4), math.log10(256), len(layer.A_log))  # tokens, one for each value head
    layer.A_log.uniform_(1, 4).log_()
    step_sizes = math.log(2) / half_lives / layer.A_log.exp()
    layer.dt_bias.copy_(step_sizes.expm1().log())  # the inverse of softplus
    layer.conv1d.weight.uniform_(-0.5, 0.5)


def stored_dtype(name: str) -> torch.dtype:
    return torch.float32 if name.endswith(FLOAT32_SUFFIXES) else torch.bfloat16


def round_to_stored_precision(model: DemoModel) -> None:
    """Give the model the values that its checkpoint holds, so that measurements describe the saved weights."""
    model.load_state_dict({name: tensor.to(stored_dtype(name)) for name, tensor in model.state_dict().items()})


def write_json(path: Path, content: dict[str, Any]) -> None:
    path.write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")


def save_checkpoint(model: DemoModel, tokenizer: Tokenizer, folder: Path) -> None:
    """Write the model in the layout of a released Qwen3.5 checkpoint, without the vision tower."""
    tensors = {
        name if name.startswith("mtp.") else f"model.{name}": tensor.to("cpu", stored_dtype(name)).contiguous()
        for name, tensor in model.state_dict().items()
    }
    # safetensors' own save_file makes the file readable by its owner only.
    (folder / "model.safetensors").write_bytes(save(tensors, metadata={"format": "pt"}))
    tokenizer.save(str(folder / "tokenizer.json"))
    config = {
        "architectures": ["Qwen3_5ForConditionalGeneration"],
        "model_type": "qwen3_5",
        "tie_word_embeddings": True,
        "text_config": model.settings,
    }
    tokenizer_config = {
        "tokenizer_class": "Qwen3_5Tokenizer",
        "eos_token": END_OF_TEXT,
        "pad_token": END_OF_TEXT,
        "model_max_length": MAX_POSITIONS,
        "clean_up_tokenization_spaces": False,
        "chat_template": CHAT_TEMPLATE,
    }
    end_of_text = model.settings["eos_token_id"]
    write_json(folder / "config.json", config)
    write_json(folder / "tokenizer_config.json", tokenizer_config)
    write_json(folder / "generation_config.json", {"eos_token_id": end_of_text, "pad_token_id": end_of_text})
