"""A mixture of experts through MLX's gathered products, which read only the chosen experts' matrices."""

import math

import mlx.core as mx

from baton_workers.backends.mlx.arrays import Matrix, QuantisedMatrix
from baton_workers.errors import SetupError
from baton_workers.models.ops import ExpertWeights, Routing

_SORTED_PAIRS = 64  # From this many pairs of a token and an expert on, sorting them saves more than it costs.


def moe(x: mx.array, shared: mx.array, weights: ExpertWeights, routing: Routing) -> mx.array:
    logits = x.astype(mx.float32) @ weights.router.T
    experts, shares = _route(logits[:, : routing.experts], weights.bias, routing)
    experts, sorts = experts.flatten(), experts.size >= _SORTED_PAIRS
    order = mx.argsort(experts) if sorts else mx.arange(experts.size)

    def project(rows: mx.array, matrices: Matrix) -> mx.array:
        return _gathered(rows[:, None], matrices, routing.experts, experts[order], sorts)[:, 0]

    gate, up = mx.split(project(x[order // routing.chosen], weights.gate_up).astype(mx.float32), 2, axis=1)
    results = project((gate * mx.sigmoid(gate) * up).astype(x.dtype), weights.down)
    results = results[mx.argsort(order)] if sorts else results
    if logits.shape[1] > routing.experts:
        shared = shared * mx.sigmoid(logits[:, -1:])
    return (shared + (mx.unflatten(results, 0, shares.shape) * shares[..., None]).sum(1)).astype(x.dtype)


def best(scores: mx.array, count: int) -> mx.array:
    """The indices of the highest along the last axis. The sort is stable, so ties go to the lowest index."""
    return mx.argsort(-scores, axis=-1)[..., :count]


def _route(logits: mx.array, bias: mx.array | None, routing: Routing) -> tuple[mx.array, mx.array]:
    scores = mx.softmax(logits, axis=1) if bias is None else mx.sigmoid(logits)
    merits = logits if bias is None else scores + bias
    if routing.chosen_groups < routing.groups:
        grouped = mx.unflatten(merits, 1, (routing.groups, -1))
        groups = best(mx.topk(grouped, 2, axis=2).sum(2), routing.chosen_groups)
        allowed = mx.equal(groups[..., None], mx.arange(routing.groups)).any(1)
        merits = mx.where(allowed[..., None], grouped, -math.inf).flatten(1)
    experts = best(merits, routing.chosen)
    shares = mx.take_along_axis(scores, experts, axis=1)
    if routing.normalises:
        shares = shares / (shares.sum(1, keepdims=True) + 1e-20)
    return experts, shares * routing.scale


def _gathered(rows: mx.array, matrices: Matrix, count: int, experts: mx.array, in_order: bool) -> mx.array:
    if isinstance(matrices, list):
        raise SetupError("the mlx back end needs the gate and up projections of all a layer's experts quantised alike")
    if isinstance(matrices, QuantisedMatrix):
        words, scales, biases = (
            mx.unflatten(part, 0, (count, -1)) for part in (matrices.words, matrices.scales, matrices.biases)
        )
        bits, group_size = matrices.packing
        return mx.gather_qmm(
            rows, words, scales, biases, rhs_indices=experts, group_size=group_size, bits=bits, sorted_indices=in_order
        )
    dtype = rows.dtype if mx.default_device() == mx.gpu else mx.float32  # On a CPU, MLX gathers nothing narrower.
    matrices = mx.unflatten(matrices, 0, (count, -1)).astype(dtype).swapaxes(1, 2)
    return mx.gather_mm(rows.astype(dtype), matrices, rhs_indices=experts, sorted_indices=in_order).astype(rows.dtype)
