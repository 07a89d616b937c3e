"""The training text and its tokenizer.

The text is the source of the Python standard library, copyright the Python Software Foundation and used under the
PSF licence, as installed with the running interpreter.
"""

import hashlib
import sysconfig
from collections.abc import Iterable
from pathlib import Path, PurePath
from typing import Literal

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import Qwen3_5Tokenizer

Split = Literal["training", "validation", "held_out"]

END_OF_TEXT = "<|endoftext|>"
SPECIAL_TOKENS = (END_OF_TEXT, "<|im_start|>", "<|im_end|>")
VOCABULARY_SIZE = 4096
HELD_OUT_PERCENT = 4
VALIDATION_PERCENT = 3

THIRD_PARTY_FOLDERS = {"site-packages", "dist-packages"}
TEST_FOLDERS = {"test", "tests", "idle_test"}
GENERATED_FOLDERS = {"encodings", "pydoc_data"}
GENERATED_FILES = ("_sysconfigdata*", "config-*/*", "html/entities.py", "stringprep.py")


def split_of(relative_path: PurePath) -> Split:
    """Assign a file by its path alone, so that it falls in the same split on every Python version."""
    bucket = int(hashlib.sha256(relative_path.as_posix().encode()).hexdigest(), 16) % 100
    if bucket < HELD_OUT_PERCENT:
        return "held_out"
    return "validation" if bucket < HELD_OUT_PERCENT + VALIDATION_PERCENT else "training"


def is_library_source(relative_path: PurePath) -> bool:
    """Tell the library's own code from third-party packages, tests and generated tables."""
    if set(relative_path.parts) & (THIRD_PARTY_FOLDERS | TEST_FOLDERS | GENERATED_FOLDERS):
        return False
    return not any(relative_path.match(pattern) for pattern in GENERATED_FILES)


def read_sources(max_files: int | None = None) -> dict[Split, dict[str, str]]:
    """Return each split's texts by path relative to the library, at most `max_files` of them a split."""
    root = Path(sysconfig.get_path("stdlib"))
    sources: dict[Split, dict[str, str]] = {"training": {}, "validation": {}, "held_out": {}}
    for path in sorted(root.rglob("*.py")):
        relative_path = path.relative_to(root)
        # A link repeats another file, possibly one from another split.
        if not is_library_source(relative_path) or path.is_symlink():
            continue
        texts = sources[split_of(relative_path)]
        if max_files is not None and len(texts) >= max_files:
            continue
        if text := path.read_text(encoding="utf-8", errors="replace"):
            texts[relative_path.as_posix()] = text
    return sources


def train_tokenizer(texts: Iterable[str]) -> Tokenizer:
    """Learn a byte-level BPE whose last ids are the special tokens, as in Qwen's vocabularies."""
    tokenizer = Tokenizer(models.BPE())
    # For this model type AutoTokenizer imposes Qwen's normalization and word splitting, whatever tokenizer.json says.
    # Training with the same rules makes both ways of loading the file give the same ids.
    qwen_rules = Qwen3_5Tokenizer().backend_tokenizer
    tokenizer.normalizer = qwen_rules.normalizer
    tokenizer.pre_tokenizer = qwen_rules.pre_tokenizer
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=VOCABULARY_SIZE - len(SPECIAL_TOKENS),
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator(texts, trainer)
    tokenizer.add_special_tokens(list(SPECIAL_TOKENS))
    return tokenizer


def encode_stream(tokenizer: Tokenizer, texts: Iterable[str]) -> torch.Tensor:
    """Join the texts into one stream [tokens], each followed by the end-of-text token."""
    encodings = tokenizer.encode_batch([text + END_OF_TEXT for text in texts])
    return torch.tensor([token for encoding in encodings for token in encoding.ids])


def random_windows(stream: torch.Tensor, count: int, length: int) -> torch.Tensor:
    """Cut [count, length] at random offsets, so that each epoch shows a token in a different context."""
    starts = torch.randint(len(stream) - length + 1, (count, 1), device=stream.device)
    return stream[starts + torch.arange(length, device=stream.device)]


def spread_windows(stream: torch.Tensor, max_count: int, length: int) -> torch.Tensor:
    """Cut at most `max_count` disjoint windows [count, length], evenly spaced over the stream."""
    windows = stream.unfold(0, length, length)
    count = min(max_count, len(windows))
    return windows[torch.arange(count, device=stream.device) * len(windows) // count]
