"""A small checkpoint of each family beyond dense Qwen3.5 and Llama, written by the library that judges it."""

import atexit
import functools
import shutil
import tempfile
from pathlib import Path

from tests.support import checkpoints, fla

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


@functools.cache
def checkpoint(name):
    """Its folder, and its oracle."""
    folder = Path(tempfile.mkdtemp(prefix=f"baton-{name}-"))
    atexit.register(shutil.rmtree, folder)
    family, settings = FLA_MODELS[name]
    fla.call("write", folder, family, FLA | settings)
    checkpoints.write_tokenizer(folder)
    return folder, fla.FlaOracle(folder)
