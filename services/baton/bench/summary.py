"""What was measured of each request, and the statistics of a run. Times are seconds from the run's start."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

PERCENTILES = (50, 90, 95, 99)


@dataclass(frozen=True)
class Record:
    """`times` and `counts` have an entry for each message that brought tokens. A request that failed has none."""

    conversation: int
    turn: int
    due: float  # Latencies count from here, so a client that falls behind cannot hide a wait.
    sent: float
    ended: float
    times: Sequence[float] = ()
    counts: Sequence[int] = ()
    prompt_tokens: int | None = None
    cached_tokens: int | None = None
    counts_estimated: bool = False
    cut_short: bool = False  # It has fewer tokens than were asked for.
    error: str | None = None
    message: str = ""
    abandoned_turns: int = 0  # Those of its conversation that its failure left unsent.

    @property
    def first_token_ms(self) -> float | None:
        return 1000 * (self.times[0] - self.due) if self.times else None

    @property
    def answer_pace_ms(self) -> float | None:
        """The mean time for each token after the first message, whose own tokens came in the first-token time."""
        return 1000 * (self.times[-1] - self.times[0]) / sum(self.counts[1:]) if len(self.times) > 1 else None


@dataclass(frozen=True)
class Targets:
    first_token_ms: float
    answer_pace_ms: float

    def met_by(self, record: Record) -> bool:
        first, pace = record.first_token_ms, record.answer_pace_ms
        return first is not None and first <= self.first_token_ms and (pace or 0) <= self.answer_pace_ms


class Latencies(NamedTuple):
    """In ms. All but the last are of the requests that succeeded."""

    first_token: NDArray[np.float64]
    between_tokens: NDArray[np.float64]  # The tokens of a message share the pause before it equally.
    between_messages: NDArray[np.float64]
    answer_pace: NDArray[np.float64]
    whole_request: NDArray[np.float64]
    client_lag: NDArray[np.float64]


def latencies(records: Sequence[Record]) -> Latencies:
    done = [record for record in records if not record.error]
    pauses = 1000 * np.concatenate([[], *(np.diff(record.times) for record in done)])
    counts = np.array([count for record in done for count in record.counts[1:]], dtype=int)
    return Latencies(
        first_token=np.array([record.first_token_ms for record in done]),
        between_tokens=np.repeat(pauses / counts, counts),
        between_messages=pauses,
        answer_pace=np.array([pace for record in done if (pace := record.answer_pace_ms) is not None]),
        whole_request=1000 * np.array([record.ended - record.due for record in done]),
        client_lag=1000 * np.array([record.sent - record.due for record in records]),
    )


def summarise(records: Sequence[Record], targets: Targets) -> dict[str, Any]:
    """The measured part of a report. None stands for a figure that the run gives no grounds for."""
    done = [record for record in records if not record.error]
    seconds = max((record.ended for record in records), default=0.0)
    abandoned, good = sum(record.abandoned_turns for record in records), sum(map(targets.met_by, done))
    prompt = _total([record.prompt_tokens for record in done])
    cached = _total([record.cached_tokens for record in done])
    output = sum(sum(record.counts) for record in done)
    examples = {record.error: record.message for record in reversed(records)}
    errors = Counter(record.error for record in records if record.error)
    return {
        "seconds": seconds,
        "requests": {"succeeded": len(done), "failed": errors.total(), "abandoned": abandoned},
        "tokens": {
            "prompt": prompt,
            "cached": cached,
            "output": output,
            "cached_share": _ratio(cached, prompt),
            "per_message": _ratio(output, sum(len(record.counts) for record in done)),
        },
        "per_second": {
            "requests": _ratio(len(done), seconds),
            "prompt_tokens": _ratio(prompt, seconds),
            "output_tokens": _ratio(output, seconds),
        },
        "goodput": {
            "targets": asdict(targets),
            "requests": good,
            "share": _ratio(good, len(records) + abandoned),
            "per_second": _ratio(good, seconds),
        },
        "latency_ms": {name: _distribution(values) for name, values in latencies(records)._asdict().items()},
        "errors": [{"kind": kind, "count": count, "example": examples[kind]} for kind, count in errors.most_common()],
        "records": [_row(record) for record in sorted(records, key=lambda record: record.due)],
    }


def _distribution(values: NDArray[np.float64]) -> dict[str, float] | None:
    if not len(values):
        return None
    points = {f"p{rank}": float(np.percentile(values, rank)) for rank in PERCENTILES}
    return {"count": len(values), "mean": float(values.mean()), **points, "max": float(values.max())}


def _row(record: Record) -> dict[str, Any]:
    names = "conversation", "turn", "due", "ended", "first_token_ms", "answer_pace_ms", "prompt_tokens", "cached_tokens"
    return {name: getattr(record, name) for name in names} | {
        "output_tokens": sum(record.counts),
        "error": record.error,
    }


def _total(counts: Sequence[int | None]) -> int | None:
    """vLLM leaves out a count of cached tokens that is 0, so a count is unknown only if no request has it."""
    known = [count for count in counts if count is not None]
    return sum(known) if known else None


def _ratio(amount: float | None, whole: float | None) -> float | None:
    return amount / whole if amount is not None and whole else None
