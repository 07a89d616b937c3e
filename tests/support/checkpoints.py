"""Small checkpoints written by transformers, with shapes chosen so that a mix-up of axes cannot go unnoticed."""

import json

import torch
import transformers
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()

VOCAB = 300  # 256 bytes, two special tokens, and ids with no text, as real checkpoints have.
END_OF_TEXT, END_OF_TURN = 256, 257
CONTEXT = 4096
CHAT_TEMPLATE = (
    "{% for m in messages %}"
    "{% if m.role not in ['system', 'user', 'assistant'] %}{{ raise_exception('Unknown role.') }}{% endif %}"
    "{{ m.role }}: {{ m.content }}<|im_end|>{% endfor %}{% if add_generation_prompt %}assistant: {% endif %}"
)

COMMON = {
    "vocab_size": VOCAB,
    "hidden_size": 48,
    "intermediate_size": 80,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "max_position_embeddings": CONTEXT,
    "eos_token_id": END_OF_TEXT,
    "bos_token_id": None,
    "pad_token_id": None,
}
HYBRID = COMMON | {
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "head_dim": 32,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 24,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 1e4,
        "partial_rotary_factor": 0.25,
        "mrope_section": [2, 1, 1],
    },
}
FP8 = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
VISION = {
    "depth": 1,
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_heads": 2,
    "out_hidden_size": 48,
    "patch_size": 2,
}


def randomised(model, seed=0):
    """Uneven norms, real biases, slow and fast decays, and logits far enough apart that ties are rare."""
    generator = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            noise = torch.randn(parameter.shape, generator=generator)
            if name.endswith("A_log"):
                parameter.copy_(noise * 2 - 2)
            elif parameter.ndim == 1:
                parameter.add_(0.3 * noise)
            else:
                parameter.copy_(noise * parameter.shape[-1] ** -0.5)
    return model


def write_qwen3_5(folder, *, tied=False, seed=0, shard_size="150KB", **overrides):
    text = HYBRID | {"mtp_num_hidden_layers": 1, "tie_word_embeddings": tied} | overrides
    config = transformers.Qwen3_5Config(text_config=text, vision_config=VISION, tie_word_embeddings=tied)
    model = randomised(transformers.Qwen3_5ForConditionalGeneration(config), seed)
    model.save_pretrained(folder, max_shard_size=shard_size)
    _add_mtp_head(folder, model.model.language_model, seed)
    write_tokenizer(folder)
    return folder


def write_text_model(folder, family, *, dtype=torch.float32, **settings):
    """As `save_pretrained` writes a text-only class."""
    base = HYBRID if family == "qwen3_5_text" else COMMON | {"num_hidden_layers": 2}
    config = transformers.AutoConfig.for_model(family, **base | settings)
    randomised(transformers.AutoModelForCausalLM.from_config(config)).to(dtype).save_pretrained(folder)
    return folder


def write_tokenizer(folder):
    """A token for each byte, so that most characters are split across tokens."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({letter: index for index, letter in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    tokenizer.add_special_tokens(["<|endoftext|>", "<|im_end|>"])
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"eos_token": "<|im_end|>"}))
    (folder / "chat_template.jinja").write_text(CHAT_TEMPLATE)


def edit_json(path, edit):
    values = json.loads(path.read_text())
    edit(values)
    path.write_text(json.dumps(values))


def edit_tensors(path, edit):
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    edit(tensors)
    save_file(tensors, path, metadata={"format": "pt"})


def _add_mtp_head(folder, text_model, seed):
    """transformers does not write the head."""
    generator, width = torch.Generator().manual_seed(seed + 1), text_model.config.hidden_size
    layer = text_model.layers[text_model.config.layer_types.index("full_attention")]
    shapes = {f"layers.0.{name}": tensor.shape for name, tensor in layer.state_dict().items()}
    shapes |= {f"{name}.weight": (width,) for name in ("pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm")}
    shapes["fc.weight"] = (width, 2 * width)
    head = {
        f"mtp.{name}": torch.randn(shape, generator=generator) * shape[-1] ** -0.5 for name, shape in shapes.items()
    }

    index = folder / "model.safetensors.index.json"
    if index.exists():
        save_file(head, folder / "mtp.safetensors", metadata={"format": "pt"})
        edit_json(index, lambda values: values["weight_map"].update(dict.fromkeys(head, "mtp.safetensors")))
    else:
        edit_tensors(folder / "model.safetensors", lambda tensors: tensors.update(head))
