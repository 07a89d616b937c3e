"""How fast a worker has lately been, for the router's predictions and for deciding which snapshots pay."""

# Until there is a measurement.
ASSUMED_TOKENS_PER_SECOND = 1000.0
ASSUMED_BYTES_PER_SECOND = 1e9

_MEMORY = 0.9
_SMALLEST_TIMED_BYTES = 4 << 20  # A smaller transfer times the round trips, not the link.


class _Ratio:
    """Of two fading sums. 0 until there is a measurement."""

    def __init__(self) -> None:
        self.value = self._above = self._below = 0.0

    def add(self, above: float, below: float) -> None:
        self._above, self._below = _MEMORY * self._above + above, _MEMORY * self._below + below
        self.value = self._above / self._below if self._below > 0 else 0


class Speeds:
    """Large prefills and transfers weigh the most, since theirs are the times that matter."""

    def __init__(self) -> None:
        self.prefill = _Ratio()  # Tokens a second.
        self.transfer = _Ratio()  # Bytes a second.
        self.step = _Ratio()  # Seconds of a decode step,
        self.batch = _Ratio()  # and its rows.

    def add_prefill(self, tokens: int, seconds: float) -> None:
        self.prefill.add(tokens * tokens, tokens * seconds)

    def add_transfer(self, size: int, seconds: float) -> None:
        if size >= _SMALLEST_TIMED_BYTES:
            self.transfer.add(size * size, size * seconds)

    def add_decode(self, rows: int, seconds: float) -> None:
        # A step can be delayed but not hurried, so one slow step is believed only so far.
        self.step.add(min(seconds, 2 * self.step.value or seconds), 1)
        self.batch.add(rows, 1)

    def transfer_seconds(self, size: int) -> float:
        return size / (self.transfer.value or ASSUMED_BYTES_PER_SECOND)
