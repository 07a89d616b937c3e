"""Measurements of the main model and of how often it accepts the head's drafts."""

from dataclasses import dataclass

import torch
from torch.nn.functional import cross_entropy

from training.corpus import spread_windows
from training.model import DRAFT_DEPTH, DemoModel

MAX_BATCHES = 16


@dataclass(frozen=True)
class Scores:
    """Teacher-forced figures. Losses are in nats a token against the true text; lists have one entry a draft depth."""

    window_length: int
    tokens: int
    main_loss: float
    draft_losses: list[float]
    draft_agreements: list[float]  # share of slots whose argmax is the main model's

    def __str__(self) -> str:
        losses = " ".join(f"{loss:.3f}" for loss in self.draft_losses)
        agreements = " ".join(f"{agreement:.3f}" for agreement in self.draft_agreements)
        return f"loss {self.main_loss:.3f}, draft losses {losses}, agreement {agreements}"


def next_token_loss(logits: torch.Tensor, tokens: torch.Tensor) -> torch.Tensor:
    """Score logits [batch, length, vocabulary] against the token after each of `tokens` [batch, length]."""
    return cross_entropy(logits[:, :-1].flatten(0, 1), tokens[:, 1:].flatten())


def draft_matches(main_logits: torch.Tensor, draft_logits: list[torch.Tensor]) -> list[torch.Tensor]:
    """For each depth, mark the slots [batch, length - depth] whose draft is the main model's greedy choice."""
    choices = main_logits.argmax(-1)
    return [logits.argmax(-1) == choices[:, depth:] for depth, logits in enumerate(draft_logits, start=1)]


@torch.no_grad()
def score(model: DemoModel, stream: torch.Tensor, window_length: int, batch_tokens: int) -> Scores:
    """Score up to MAX_BATCHES batches of windows from the stream."""
    model.eval()
    batch_size = batch_tokens // window_length
    windows = spread_windows(stream, MAX_BATCHES * batch_size, window_length)
    losses = torch.zeros(1 + DRAFT_DEPTH, device=stream.device)
    agreements = torch.zeros(DRAFT_DEPTH, device=stream.device)
    for tokens in windows.split(batch_size):
        share = len(tokens) / len(windows)
        main_logits, draft_logits = model(tokens)
        for depth, logits in enumerate([main_logits, *draft_logits]):
            losses[depth] += share * next_token_loss(logits, tokens[:, depth:])
        agreements += share * torch.stack([match.float().mean() for match in draft_matches(main_logits, draft_logits)])
    return Scores(window_length, windows.numel(), losses[0].item(), losses[1:].tolist(), agreements.tolist())


@torch.no_grad()
def continue_greedily(model: DemoModel, tokens: torch.Tensor, new_tokens: int) -> torch.Tensor:
    """Extend prompts [batch, length] by `new_tokens`, not stopping at the end-of-text token."""
    model.eval()
    for _ in range(new_tokens):
        choices = model.logits(model.hidden_states(tokens)[:, -1:]).argmax(-1)
        tokens = torch.cat([tokens, choices], dim=1)
    return tokens


@torch.no_grad()
def tokens_per_step(model: DemoModel, continued: torch.Tensor, prompt_length: int) -> float:
    """Replay speculative decoding over greedy continuations [batch, length] and return the mean yield of a step.

    A draft counts only if those before it equal the text, so teacher forcing gives the same drafts as chaining.
    """
    model.eval()
    slot_count = continued.shape[1] - DRAFT_DEPTH
    matches = torch.stack([match[:, :slot_count] for match in draft_matches(*model(continued))])
    accepted_drafts = matches.long().cumprod(dim=0).sum(dim=0)  # [batch, slots]
    yields = []
    for accepted in accepted_drafts.tolist():
        slot = prompt_length - 1
        while slot < slot_count:
            yields.append(1 + accepted[slot])
            slot += yields[-1]
    return sum(yields) / len(yields)
