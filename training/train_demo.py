"""Train Baton's demonstration model: a small Qwen3.5 hybrid with an MTP head that completes Python.

    python -m training.train_demo --output DIR --seconds 150

It learns from the source of the Python standard library (copyright the Python Software Foundation, PSF licence).
The main model and the head first train together. The head then trains alone against the best main model, frozen and
without dropout, which is the model whose choices it has to match when served.

The defaults suit a GPU. For a quick check on a CPU, add
`--seconds 30 --max-files 12 --batch-tokens 256 --sequence-length 64 --long-length 256`.
"""

import argparse
import copy
import math
import platform
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import tokenizers
import torch
import transformers
from torch import nn

from training import corpus, evaluation
from training.model import (
    DRAFT_DEPTH,
    MAX_POSITIONS,
    DemoModel,
    round_to_stored_precision,
    save_checkpoint,
    text_settings,
    write_json,
)

# The corpus is seen many times over, so both regularizers are stronger than in ordinary pretraining.
DROPOUT = 0.1
WEIGHT_DECAY = 0.3
WARMUP_FRACTION = 0.04
VALIDATIONS_PER_PHASE = 10
JOINT_TIME_FRACTION = 0.85
HEAD_EPOCH_FRACTION = 0.3
DRAFT_LOSS_WEIGHT = 0.5
# Acceptance depends on the main model's argmax alone, so that token gets this share of the target outright.
ARGMAX_TARGET_SHARE = 0.3
# The torch delta rule loops over chunks of 64 tokens, which makes long windows slow. An occasional one is enough to
# show attention and the recurrent state the distances that they meet in serving.
LONG_WINDOW_INTERVAL = 8


@dataclass(frozen=True)
class Phase:
    """A stretch of training that ends at its deadline or after its epochs, whichever comes first."""

    name: str
    trained: nn.Module
    peak_learning_rate: float
    max_epochs: float
    deadline: float  # on the time.monotonic() clock
    validation_cost: Callable[[evaluation.Scores], float]  # the weights with the lowest are kept


def training_loss(model: DemoModel, tokens: torch.Tensor) -> torch.Tensor:
    """Fit the main model to the text, and every draft to the main model's prediction of the same token."""
    main_logits, draft_logits = model(tokens)
    with torch.no_grad():
        targets = main_logits.softmax(-1) * (1 - ARGMAX_TARGET_SHARE)
        choices = main_logits.argmax(-1, keepdim=True)
        targets.scatter_(-1, choices, targets.gather(-1, choices) + ARGMAX_TARGET_SHARE)
    draft_losses = [
        -(targets[:, depth:] * logits.log_softmax(-1)).sum(-1).mean()
        for depth, logits in enumerate(draft_logits, start=1)
    ]
    return evaluation.next_token_loss(main_logits, tokens) + DRAFT_LOSS_WEIGHT * torch.stack(draft_losses).mean()


def make_optimizer(module: nn.Module) -> torch.optim.Optimizer:
    """Decay only the matrices: zero is no neutral value for decay rates, gated norms or convolution taps."""
    matrices = [parameter for parameter in module.parameters() if parameter.ndim == 2]
    others = [parameter for parameter in module.parameters() if parameter.ndim != 2]
    groups = [{"params": matrices, "weight_decay": WEIGHT_DECAY}, {"params": others, "weight_decay": 0.0}]
    return torch.optim.AdamW(groups, betas=(0.9, 0.98))


def learning_rate_factor(progress: float) -> float:
    """Rise linearly over the warm-up, then fall linearly to zero as progress reaches 1."""
    return min(progress / WARMUP_FRACTION, (1 - progress) / (1 - WARMUP_FRACTION))


def run_phase(
    model: DemoModel, phase: Phase, streams: dict[corpus.Split, torch.Tensor], options: argparse.Namespace
) -> dict[str, Any]:
    """Train, leave the model with the weights that validated best, and return the phase's figures."""
    model.requires_grad_(False)
    phase.trained.requires_grad_(True)
    optimizer = make_optimizer(phase.trained)
    max_steps = math.ceil(phase.max_epochs * len(streams["training"]) / options.batch_tokens)

    def validate() -> evaluation.Scores:
        return evaluation.score(model, streams["validation"], options.sequence_length, options.batch_tokens)

    # Validating first also keeps the device's start-up time from counting as warm-up.
    best_scores, best_step, best_weights = validate(), 0, copy.deepcopy(model.state_dict())
    started = time.monotonic()
    allowed_seconds = max(phase.deadline - started, 1e-3)
    step, validations, progress = 0, 0, 0.0
    while progress < 1:
        step += 1
        length = options.long_length if step % LONG_WINDOW_INTERVAL == 0 else options.sequence_length
        tokens = corpus.random_windows(streams["training"], options.batch_tokens // length, length)
        for group in optimizer.param_groups:
            group["lr"] = phase.peak_learning_rate * learning_rate_factor(progress)
        phase.trained.train()
        optimizer.zero_grad()
        training_loss(model, tokens).backward()
        nn.utils.clip_grad_norm_(phase.trained.parameters(), 1.0)
        optimizer.step()

        elapsed = time.monotonic() - started
        progress = max(step / max_steps, elapsed / allowed_seconds)
        if progress >= 1 or int(progress * VALIDATIONS_PER_PHASE) > validations:
            validations = int(progress * VALIDATIONS_PER_PHASE)
            scores = validate()
            print(f"{phase.name} step {step}, {elapsed:.0f} s: validation {scores}", flush=True)
            if phase.validation_cost(scores) < phase.validation_cost(best_scores):
                best_scores, best_step, best_weights = scores, step, copy.deepcopy(model.state_dict())

    model.load_state_dict(best_weights)
    return {
        "steps": step,
        "epochs": round(step * options.batch_tokens / len(streams["training"]), 2),
        "seconds": round(time.monotonic() - started, 1),
        "kept_step": best_step,
        "validation": asdict(best_scores),
    }


def measure_held_out(
    model: DemoModel, tokenizer: tokenizers.Tokenizer, stream: torch.Tensor, options: argparse.Namespace
) -> dict[str, Any]:
    """Score short and long windows of text that neither training nor validation saw, and continue prompts from it."""
    figures: dict[str, Any] = {}
    for name, length in (("short_windows", options.sequence_length), ("long_windows", options.long_length)):
        scores = evaluation.score(model, stream, length, options.batch_tokens)
        figures[name] = asdict(scores)
        print(f"held out, windows of {length}: {scores}", flush=True)

    prompt_length = new_tokens = options.sequence_length // 4
    prompts = corpus.spread_windows(stream, options.batch_tokens // options.sequence_length, prompt_length)
    continued = evaluation.continue_greedily(model, prompts, new_tokens)
    mean_yield = evaluation.tokens_per_step(model, continued, prompt_length)
    figures["greedy_continuations"] = {
        "prompts": len(prompts),
        "prompt_length": prompt_length,
        "new_tokens": new_tokens,
        "drafts": DRAFT_DEPTH,
        "tokens_per_step": mean_yield,
    }
    sample = tokenizer.decode(continued[len(continued) // 2, prompt_length:].tolist())
    print(f"held out, greedy: {mean_yield:.2f} tokens a step; one continuation: {sample!a}", flush=True)
    return figures


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--output", type=Path, required=True, help="folder for the checkpoint")
    parser.add_argument("--seconds", type=float, default=150, help="time for everything before the final evaluation")
    parser.add_argument("--max-epochs", type=float, default=20, help="most passes of the main model over the corpus")
    parser.add_argument("--batch-tokens", type=int, default=16384, help="tokens a step")
    parser.add_argument("--sequence-length", type=int, default=512, help="tokens a window in most steps")
    parser.add_argument("--long-length", type=int, default=MAX_POSITIONS, help="tokens a window in the other steps")
    parser.add_argument("--max-files", type=int, help="most source files in each split (default: all)")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    if options.seconds <= 0 or options.max_epochs <= 0:
        parser.error("--seconds and --max-epochs must be positive")
    if not 16 <= options.sequence_length <= options.long_length <= min(options.batch_tokens, MAX_POSITIONS):
        parser.error(f"need 16 <= --sequence-length <= --long-length <= min(--batch-tokens, {MAX_POSITIONS})")
    if options.batch_tokens % options.sequence_length or options.batch_tokens % options.long_length:
        parser.error("--batch-tokens must be a multiple of both window lengths")
    return options


def main() -> None:
    started = time.monotonic()
    options = parse_options()
    options.output.mkdir(parents=True, exist_ok=True)
    torch.manual_seed(options.seed)
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    # A GPU step is bound by kernel launches, so TF32 is used in place of bf16 autocast, whose casts add launches.
    torch.backends.cuda.matmul.allow_tf32 = True

    sources = corpus.read_sources(options.max_files)
    tokenizer = corpus.train_tokenizer(sources["training"].values())
    streams = {split: corpus.encode_stream(tokenizer, texts.values()).to(device) for split, texts in sources.items()}
    corpus_tokens = {split: len(stream) for split, stream in streams.items()}
    if min(corpus_tokens.values()) < options.long_length:
        raise SystemExit(f"every split needs at least --long-length tokens, but they have {corpus_tokens}")

    model = DemoModel(text_settings(tokenizer), DROPOUT).to(device)
    parameter_count = sum(parameter.numel() for parameter in model.parameters())
    device_name = torch.cuda.get_device_name(device) if device.type == "cuda" else f"CPU ({platform.machine()})"
    print(f"{parameter_count:,} parameters on {device_name}; tokens: {corpus_tokens}", flush=True)

    phases = (
        Phase(
            name="joint",
            trained=model,
            peak_learning_rate=3e-3,
            max_epochs=options.max_epochs,
            deadline=started + JOINT_TIME_FRACTION * options.seconds,
            validation_cost=lambda scores: scores.main_loss,
        ),
        Phase(
            name="head",
            trained=model.mtp,
            peak_learning_rate=7e-4,
            max_epochs=HEAD_EPOCH_FRACTION * options.max_epochs,
            deadline=started + options.seconds,
            validation_cost=lambda scores: -sum(scores.draft_agreements),
        ),
    )
    phase_figures = {phase.name: run_phase(model, phase, streams, options) for phase in phases}
    save_checkpoint(model, tokenizer, options.output)

    round_to_stored_precision(model)
    held_out = measure_held_out(model, tokenizer, streams["held_out"], options)
    steps = sum(figures["steps"] for figures in phase_figures.values())
    report = {
        "corpus": "Python standard library (copyright the Python Software Foundation, PSF licence)",
        "corpus_tokens": corpus_tokens,
        "parameters": parameter_count,
        "steps": steps,
        "tokens_seen": steps * options.batch_tokens,
        "seconds": round(time.monotonic() - started, 1),
        "device": device_name,
        "versions": {
            "python": platform.python_version(),
            **{library.__name__: library.__version__ for library in (torch, transformers, tokenizers)},
        },
        "options": {name: value for name, value in vars(options).items() if name != "output"},
        "phases": phase_figures,
        "held_out": held_out,
        "held_out_files": list(sources["held_out"]),
    }
    write_json(options.output / "training.json", report)
    print(f"wrote {options.output} after {report['seconds']} s", flush=True)


if __name__ == "__main__":
    main()
