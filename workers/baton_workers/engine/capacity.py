"""Divides a worker's memory into slots and pages."""

from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

from baton_store.snapshot.schema import DTYPES, Kind, row_bytes
from baton_workers.checkpoint.loading import Loader
from baton_workers.config import EngineConfig
from baton_workers.errors import SetupError
from baton_workers.models.batch import MAX_DRAFTS
from baton_workers.models.decoder import Model
from baton_workers.models.sharding import MAX_DEGREE, Rank

# Positions past the context that speculation may write: a step in flight, the next one, and the drafts after that.
CONTEXT_SLACK = 4 * (MAX_DRAFTS + 1)

_MIN_CONTEXT = 256  # Below this, a context that was cut to fit is of no use.
_FEWEST_SPARE_SLOTS, _MOST_SPARE_SLOTS = 4, 1024


@dataclass(frozen=True)
class Capacity:
    """Slots and pages count from 1: the pools also hold number 0, for padding."""

    slots: int
    pages: int
    page_tokens: int
    max_context: int
    prefill_tokens: int  # A step.
    spare_slots: int = 0  # Numbered after the others. They hold checkpoints' slot state, and never run in a step.

    @property
    def positions(self) -> int:
        return self.max_context + CONTEXT_SLACK

    def pages_for(self, tokens: int) -> int:
        return -(-tokens // self.page_tokens)


class Costs(NamedTuple):
    """In bytes, on one rank."""

    weights: int
    step: int  # The activations of a full prefill step.
    slot: int  # With its rows of the table, and its activations in a step.
    spare_slot: int
    page: int

    @classmethod
    def of(
        cls,
        model: Model,
        config: EngineConfig,
        prefill_tokens: int,
        step_width: int,
        bytes_saved: int = 0,
        token_padding: int = 0,
    ) -> "Costs":
        """`bytes_saved` is how much smaller the weights are for staying quantised. `token_padding` is in bytes."""
        schema, context = model.schema(config.dtype), config.max_context or model.max_context
        step_bytes, row_workspace = _workspace(model, config, prefill_tokens, step_width)
        table_bytes = 9 * model.vocab_size + 4 * (context + context // config.page_tokens)
        return cls(
            model.weight_bytes(config.dtype) - bytes_saved + model.table_bytes(context),
            step_bytes,
            row_bytes(schema, Kind.SLOT) + table_bytes + row_workspace,
            row_bytes(schema, Kind.SLOT),
            (row_bytes(schema, Kind.PAGED) + token_padding) * config.page_tokens,
        )

    def pools(self, capacity: Capacity) -> int:
        slots = (capacity.slots + 1) * self.slot + capacity.spare_slots * self.spare_slot
        return slots + (capacity.pages + 1) * self.page


def divide_memory(model: Model, config: EngineConfig, budget: int, prefill_tokens: int, costs: Costs) -> Capacity:
    """Weights and a step's activations come first. Slots may take half of the rest. Of what one whole context's pages
    leave then, spare slots may take a third, and pages get all that remains.
    """
    weight_bytes, step_bytes, slot_bytes, spare_bytes, page_bytes = costs
    room, context = budget - weight_bytes - step_bytes, config.max_context or model.max_context

    def pages_for(tokens: int) -> int:
        return -(-(tokens + CONTEXT_SLACK) // config.page_tokens)

    required_pages = pages_for(config.max_context or min(context, _MIN_CONTEXT))
    slot_room = min(room // 2, room - (required_pages + 1) * page_bytes)
    slots = min(config.max_requests, slot_room // slot_bytes - 1)
    if slots < 1:
        needed = weight_bytes + step_bytes + max(4 * slot_bytes, 2 * slot_bytes + (required_pages + 1) * page_bytes)
        holder = "each rank" if model.rank.degree > 1 else "this worker"
        raise SetupError(
            f"the model needs {needed / 2**30:.2f} GiB ({weight_bytes / 2**30:.2f} for weights), but {holder} has "
            f"{max(budget, 0) / 2**30:.2f} GiB; use fewer workers, a smaller --max-context or more --worker-memory"
        )

    room -= (slots + 1) * slot_bytes
    spare_bytes = max(spare_bytes, 1)
    beyond_one_context = (room - (pages_for(context) + 1) * page_bytes) // 3
    beyond_required = min(room - (required_pages + 1) * page_bytes, _FEWEST_SPARE_SLOTS * spare_bytes)
    spare_slots = min(max(beyond_one_context, beyond_required) // spare_bytes, _MOST_SPARE_SLOTS)

    pages = slots * pages_for(context)
    if page_bytes:
        pages = min(pages, (room - spare_slots * spare_bytes) // page_bytes - 1)
    context = min(context, pages * config.page_tokens - CONTEXT_SLACK)
    return Capacity(slots, pages, config.page_tokens, context, prefill_tokens, spare_slots)


def fit(
    model: Model, config: EngineConfig, loader: Loader, budget: int, prefill_tokens: int, step_width: int, padding: int
) -> tuple[Capacity, Costs]:
    """For each rank of a whole model. If it does not fit, the error names the degree that would do."""

    def at(degree: int) -> tuple[Capacity, Costs]:
        shard = model.shard(Rank(0, degree))
        costs = Costs.of(shard, config, prefill_tokens, step_width, loader.bytes_saved(shard), padding)
        return divide_memory(shard, config, budget, prefill_tokens, costs), costs

    def fits(degree: int) -> bool:
        with suppress(SetupError):
            return bool(at(degree))
        return False

    try:
        return at(config.tensor_parallel)
    except SetupError as error:
        larger = () if config.backend == "mlx" else range(config.tensor_parallel + 1, MAX_DEGREE + 1)
        if degree := next(filter(fits, larger), None):
            raise SetupError(
                f"{error}. With as much memory for each rank, --tensor-parallel {degree} would do"
            ) from None
        raise


def _workspace(model: Model, config: EngineConfig, prefill_tokens: int, step_width: int) -> tuple[int, int]:
    """Upper bounds on the bytes of activations: for a full prefill step, and for each request in a step."""
    item = DTYPES[config.dtype].itemsize
    widest = model.widest_activation()
    token_bytes = 5 * widest * item
    copies = 3 if model.rank.degree > 1 else 1  # Ranks gather their logits, and then join them.
    logits_bytes = model.vocab_size * (copies * item + 4)  # With the sampler's float32 scratch row.
    verify_bytes = 0
    if step_width > 1:  # Every layer keeps its inputs, or its states, until the commit.
        saved = row_bytes(model.schema(config.dtype), Kind.SLOT) if config.saves_states else 0
        verify_bytes = len(model.blocks) * widest * item + saved
    step_bytes = prefill_tokens * token_bytes + model.scratch_bytes
    return step_bytes, logits_bytes + step_width * (token_bytes + logits_bytes + verify_bytes)
