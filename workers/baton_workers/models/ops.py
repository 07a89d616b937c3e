"""The seam between models and back ends: each operator here is where one would write a kernel.

Activations are packed, [token, ...], and have the model's dtype. Gates, sums and recurrent state are float32. An
operator that changes a pool returns it, so that a back end may mutate, donate or rebind. `backends/reference` gives
every operator's exact meaning.
"""

from typing import NamedTuple, Protocol

from baton_workers.models.batch import Array, Batch, Layout, Table


class DeltaInputs(NamedTuple):
    """Raw inputs of the gated delta rule. They double as the journal from which accepted tokens are replayed."""

    q: Array  # [token, key head, key]
    k: Array  # [token, key head, key]
    v: Array  # [token, value head, value]
    a: Array  # [token, value head]: log-decay = −exp(a_log)·softplus(a + dt_bias)
    b: Array  # [token, value head]: β = σ(b)
    a_log: Array  # [value head]
    dt_bias: Array  # [value head]


class GlaInputs(NamedTuple):
    """Raw inputs of gated linear attention: S ← diag(f)·S + k vᵀ and o = scale·Sᵀq. They double as its journal.

    With keys, as in GLA, f = σ(forget)^(1 / softness). With none, as in HGRN2, f = λ + (1 − λ)·σ(forget), k = 1 − f,
    and q goes through SiLU.
    """

    q: Array  # [token, head, key]
    k: Array | None  # [token, key-value head, key]
    v: Array  # [token, key-value head, value]
    forget: Array  # [token, key-value head, key]
    lower_bound: Array | None = None  # [head, key]: λ, which is 0 unless given.


class GlaRule(NamedTuple):
    scale: float
    # These two apply where there are keys.
    softness: float = 1
    min_log_decay: float = -100  # Of log f. Float32 holds no smaller f.


MOST_FORGOTTEN = 1 - 2.0**-24  # The limit on 1 − f that keeps log f finite.


class Routing(NamedTuple):
    """How each token's experts are chosen. Ties go to the lowest number."""

    experts: int
    chosen: int
    normalises: bool  # Whether the chosen experts' scores are made to sum to 1.
    scale: float = 1.0
    # Experts fall into equal groups, of which a token may use only the best. A group's two best experts rank it.
    groups: int = 1
    chosen_groups: int = 1


class ExpertWeights(NamedTuple):
    router: Array  # float32 [expert, width]. If it has one row more, σ of that logit scales the shared expert.
    bias: Array | None  # [expert]. With one, scores are σ(logit) and rank by score + bias. Without, they are a softmax.
    gate_up: Array  # [expert × 2 × inner, width]
    down: Array  # [expert × width, inner]


MOST_WIDENED = 1 << 26  # The weights of an FP8 matrix that an operator may widen at a time.


class Fp8Weight(NamedTuple):
    """What `linear` and `moe` get in place of a matrix, on a back end that keeps FP8."""

    codes: Array  # uint8 [row, column]: the bits of e4m3 numbers.
    scales: Array  # float32 [row, column / group]
    group: int
    rest: Array | None  # Further rows, in the model's dtype. Experts have none.


class Selection(NamedTuple):
    """What each token attends to in a sparse layer: its list of pages if it has one, else just the chosen positions."""

    positions: Array  # int32 [token, top k]: in rising order, then −1.
    pages: Array | None = None  # [token, budget]: those with a chosen position, and last the one being written.
    lengths: Array | None = None  # [token]: the written rows of those pages; 0 if they are more than the budget.


MOST_SCORES = 1 << 26  # The values that the indexer or latent attention may hold at a time, in any one array.


class HeadNorms(NamedTuple):
    q: Array
    k: Array
    eps: float


class Logprobs(NamedTuple):
    """Defined only for rows that asked, and only as far as they asked."""

    values: Array  # [row, 1 + MAX_TOP_LOGPROBS]: the sampled token's, then the likeliest tokens'.
    top_ids: Array  # [row, MAX_TOP_LOGPROBS]


class ModelOps(Protocol):
    saves_states: bool
    """How the delta rule commits a verify step: by selecting a saved state if true, else by replaying its inputs."""

    def embed(self, table: Array, ids: Array) -> Array: ...

    def linear(self, x: Array, weight: Array, bias: Array | None = None) -> Array: ...

    def head_linear(self, x: Array, weight: Array) -> Array:
        """Each head of x, [token, head, in], by its own matrix, [head, out, in]."""

    def join(self, left: Array, right: Array) -> Array:
        """Concatenates along the last axis."""

    def add_norm(self, x: Array, residual: Array | None, weight: Array, eps: float) -> tuple[Array, Array]:
        """The RMS norm of x + residual, and that sum."""

    def layer_norm(self, x: Array, weight: Array, bias: Array, eps: float) -> Array: ...

    def gated_norm(self, x: Array, gate: Array, weight: Array, eps: float) -> Array:
        """Each head's RMS norm, times SiLU(gate)."""

    def swiglu(self, gate_up: Array) -> Array: ...

    def moe(self, x: Array, shared: Array, weights: ExpertWeights, routing: Routing, layout: Layout) -> Array:
        """The chosen experts' SwiGLUs of x, weighted by their scores, plus `shared`, the shared expert's result."""

    def rope_and_cache(
        self, q: Array, k: Array, v: Array, norms: HeadNorms | None, rope: Array, cache: Array, batch: Batch
    ) -> tuple[Array, Array]:
        """Normalises and rotates q and k, and writes k and v to their pages. Returns q and the cache."""

    def attend(self, q: Array, gate: Array | None, cache: Array, batch: Batch) -> Array:
        """Causal attention over the cache, times σ(gate)."""

    def rotate(self, x: Array, rope: Array, batch: Batch, adjacent: bool) -> Array:
        """RoPE on the leading dimensions of each head. Even if pairs come `adjacent`, they leave as two halves."""

    def index_top_k(
        self, q: Array, head_weights: Array, keys: Array, cache: Array, batch: Batch, count: int
    ) -> tuple[Array, Array]:
        """Writes the keys to their pages. Returns `Selection.positions` and the cache.

        A token scores itself and each earlier one by Σ head_weight·ReLU(q·key). Ties go to the lowest position.
        """

    def select_pages(self, positions: Array, cache: Array, batch: Batch, budget: int) -> Selection: ...

    def latent_attend(
        self,
        q_latent: Array,
        q_rotary: Array,
        rows: Array,
        cache: Array,
        batch: Batch,
        scale: float,
        selection: Selection | None,
    ) -> tuple[Array, Array]:
        """Writes the rows to their pages, and attends to the selection, or else causally to all.

        A row is a latent, which serves every head as key and as value, and then a rotary key. Returns each head's
        mean latent, and the cache.
        """

    def conv(self, x: Array, weight: Array, windows: Array, batch: Batch) -> tuple[Array, Array]:
        """Causal depthwise convolution, then SiLU. Windows advance unless the batch verifies."""

    def accept_window(self, x: Array, windows: Array, layout: Layout, kept: Array) -> Array:
        """Advances each window past its row's first `kept` tokens; not at all if the row has no such count."""

    def delta_rule(self, inputs: DeltaInputs, states: Array, batch: Batch) -> tuple[Array, Array]:
        """Outputs, [token, value head, value], and the pool. States advance unless the batch verifies."""

    def verify_with_states(self, inputs: DeltaInputs, states: Array, batch: Batch) -> tuple[Array, Array]:
        """Outputs, and the state after each token: a row's last is its final state. The pool stays as it is."""

    def accept_state(self, saved: Array, states: Array, layout: Layout, kept: Array) -> Array:
        """Takes the state saved after each row's first `kept` tokens; the live one if the row has no such count."""

    def replay(self, inputs: DeltaInputs, states: Array, batch: Batch, kept: Array) -> Array:
        """Runs the recurrence again over each row's first `kept` tokens, for the state alone."""

    def gla(self, inputs: GlaInputs, rule: GlaRule, states: Array, batch: Batch) -> tuple[Array, Array]:
        """Outputs, [token, head, value], and the pool. States advance unless the batch verifies."""

    def replay_gla(self, inputs: GlaInputs, rule: GlaRule, states: Array, batch: Batch, kept: Array) -> Array:
        """Advances each state past its row's first `kept` tokens; not at all if the row has no such count."""

    def put_rows(self, pool: Array, slots: Array, rows: Array) -> Array: ...


class Ops(ModelOps, Protocol):
    """What a step needs besides the model."""

    def sample(self, logits: Array, table: Table, slots: Array, positions: Array) -> Array:
        """The token for each row's position, or -1 where the logits are not finite or every token is ruled out."""

    def logprobs(self, logits: Array, table: Table, slots: Array, sampled: Array) -> Logprobs: ...

    def count_kept(self, table: Table, layout: Layout, sampled: Array) -> Array:
        """For each verified row: 1, plus its leading drafts that equal what was sampled in their place."""

    def advance(self, table: Table, layout: Layout, sampled: Array, kept: Array) -> Table:
        """Marks `kept` tokens of each row consumed, records what was sampled after them, and drops drafts and masks."""

    def add_draft(self, table: Table, slots: Array, index: int, tokens: Array) -> Table: ...

    def draft_ngrams(self, table: Table, slots: Array, count: int) -> Table:
        """Drafts what followed the latest earlier occurrence of each request's last few tokens, if there is one."""
