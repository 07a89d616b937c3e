"""Rotary position embeddings, as a table that every back end reads."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from baton_workers.checkpoint.settings import Settings

ROPE_TABLE = "rope"  # Its name among the weights.
_SCALINGS = "default", "linear", "llama3", "yarn"


class Yarn(NamedTuple):
    ramp: tuple[float, float]  # Pairs up to the first are fast, and those from the second on are slow.
    gain: float  # Of the cosines and sines.
    score_gain: float  # Of latent attention's scores.

    @classmethod
    def read(cls, rope: Settings, dims: int, theta: float) -> "Yarn":
        factor, context = rope.number("factor"), rope.size("original_max_position_embeddings")
        for key, value, least in (("factor", factor, 0), ("rope_theta", theta, 1)):
            if value <= least:
                rope.refuse(key, f"must be above {least}")

        def pair_that_turns(key: str, default: float) -> float:
            turns = rope.number(key, default) or default
            if turns < 0:
                rope.refuse(key, "must not be negative")
            return dims * math.log(context / (2 * math.pi * turns)) / (2 * math.log(theta))

        def gain(weight: float) -> float:
            return 1 + 0.1 * weight * math.log(max(factor, 1))

        fast, slow = pair_that_turns("beta_fast", 32), pair_that_turns("beta_slow", 1)
        if rope.flag("truncate", True):
            fast, slow = math.floor(fast), math.ceil(slow)
        rotary, everywhere = rope.number("mscale", 0), rope.number("mscale_all_dim", 0)
        table_gain = gain(rotary) / gain(everywhere) if rotary and everywhere else gain(1)
        return cls(
            (max(fast, 0), min(slow, dims - 1)), rope.number("attention_factor", table_gain), gain(everywhere) ** 2
        )


@dataclass(frozen=True)
class Rope:
    dims: int  # The leading dimensions of a head that rotate; i pairs with i + dims/2.
    theta: float
    factor: float = 1  # Slow pairs turn this many times slower.
    # A pair counts as slow below the first number of turns within `original_context`, and as fast above the second.
    ramp: tuple[float, float] | None = None
    original_context: int = 0
    yarn: Yarn | None = None

    @classmethod
    def read(cls, config: Settings, head_dim: int, rotary_share: float = 1) -> "Rope":
        """transformers 5 writes `rope_parameters`; older releases wrote `rope_scaling` beside top-level keys."""
        rope = config.section("rope_scaling" if "rope_scaling" in config else "rope_parameters")
        share = rope.number("partial_rotary_factor", config.number("partial_rotary_factor", rotary_share))
        dims = int(head_dim * share)
        if dims % 2 or not 0 < dims <= head_dim:
            rope.refuse("partial_rotary_factor", f"leaves {dims} of {head_dim} dimensions to rotate in pairs")
        theta = rope.number("rope_theta", config.number("rope_theta", 10_000))
        match rope.choice("type" if "type" in rope else "rope_type", _SCALINGS, "default"):
            case "yarn":
                return cls(dims, theta, rope.number("factor"), yarn=Yarn.read(rope, dims, theta))
            case "linear":
                return cls(dims, theta, rope.number("factor"))
            case "llama3":
                ramp = rope.number("low_freq_factor"), rope.number("high_freq_factor")
                return cls(dims, theta, rope.number("factor"), ramp, rope.size("original_max_position_embeddings"))
        return cls(dims, theta)

    def identity(self) -> dict[str, object]:
        rope = [self.dims, self.theta, float(self.factor), self.ramp, self.original_context]
        return {"rope": rope, "yarn": self.yarn} if self.yarn else {"rope": rope}

    def table(self, positions: int) -> np.ndarray:
        """[position, dims]: the cosines, then the sines."""
        speeds = self.theta ** (-np.arange(0, self.dims, 2) / self.dims)  # Radians a token.
        fastness = np.zeros_like(speeds)
        if self.ramp:
            slow, fast = self.ramp
            turns = self.original_context * speeds / (2 * math.pi)
            fastness = np.clip((turns - slow) / max(fast - slow, 1e-9), 0, 1)
        if self.yarn:
            fast, slow = self.yarn.ramp
            fastness = 1 - np.clip((np.arange(len(speeds)) - fast) / (slow - fast or 1e-3), 0, 1)
        speeds *= fastness + (1 - fastness) / self.factor
        # Rounded to float32 as it was in training.
        angles = np.outer(np.arange(positions, dtype=np.float32), speeds.astype(np.float32))
        table = np.concatenate([np.cos(angles), np.sin(angles)], axis=1)
        return table * self.yarn.gain if self.yarn else table
