"""Metal kernels for the gated delta rule.

mlx-lm's kernel runs the recurrence for prefill, decoding, verifying and replay. It keeps no state but the last, and
takes only keys whose width is a multiple of 32: the kernels here do the rest.
"""

from typing import Any

import mlx.core as mx

from baton_workers.backends.mlx.delta_rule import PlainRecurrence, Terms

_LANES = 32  # Of a SIMD group.
_GROUPS = 4  # SIMD groups in a threadgroup.
_ACCEPT_THREADS = 256

# One SIMD group keeps one row of one head's state, [key], in registers. Lane l has keys l, l + 32, and so on.
_RECURRENCE = """
    constexpr uint SHARE = (KEYS + 31) / 32;
    const uint lane = thread_position_in_grid.x;
    const uint value = thread_position_in_grid.y;
    const uint head = thread_position_in_grid.z % VALUE_HEADS;
    const size_t row = thread_position_in_grid.z / VALUE_HEADS;
    const size_t tokens = v_shape[1];
    const size_t origin = ((row * VALUE_HEADS + head) * VALUES + value) * KEYS;

    float state[SHARE];
    for (uint i = 0; i < SHARE; ++i) {
        const uint key = lane + 32 * i;
        state[i] = key < KEYS ? states[origin + key] : 0.0f;
    }

    for (size_t token = row * tokens; token < (row + 1) * tokens; ++token) {
        const size_t gate_at = token * VALUE_HEADS + head;
        const size_t value_at = gate_at * VALUES + value;
        const size_t keys_at = (token * KEY_HEADS + head / (VALUE_HEADS / KEY_HEADS)) * KEYS;
        float answer = 0.0f;
        if (!MASKED || mask[token]) {
            float recalled = 0.0f;
            for (uint i = 0; i < SHARE; ++i) {
                const uint key = lane + 32 * i;
                state[i] *= decay[gate_at];
                if (key < KEYS) recalled += state[i] * k[keys_at + key];
            }
            const float change = beta[gate_at] * (v[value_at] - simd_sum(recalled));
            for (uint i = 0; i < SHARE; ++i) {
                const uint key = lane + 32 * i;
                if (key < KEYS) {
                    state[i] += change * k[keys_at + key];
                    answer += state[i] * q[keys_at + key];
                }
            }
            answer = simd_sum(answer);
        }
        if (lane == 0) outputs[value_at] = answer;
        if (SAVES || token + 1 == (row + 1) * tokens) {
            const size_t target = SAVES ? value_at * KEYS : origin;
            for (uint i = 0; i < SHARE; ++i) {
                const uint key = lane + 32 * i;
                if (key < KEYS) written[target + key] = state[i];
            }
        }
    }
"""

# One thread for each element of each row's state.
_ACCEPT = """
    const size_t element = thread_position_in_grid.x;
    const size_t row = thread_position_in_grid.y;
    const int tokens = saved_shape[1];
    const int count = kept[row];
    const size_t place = row * SIZE + element;
    accepted[place] = count > 0 && count <= tokens ? saved[(row * tokens + count - 1) * SIZE + element] : states[place];
"""


class MetalRecurrence(PlainRecurrence):
    def __init__(self) -> None:
        from mlx_lm.models.gated_delta import gated_delta_kernel  # Slow to import, and of no use without Metal.

        self._proven = gated_delta_kernel
        inputs = ["q", "k", "v", "decay", "beta", "states", "mask"]
        self._recurrence: Any = mx.fast.metal_kernel("baton_delta_rule", inputs, ["outputs", "written"], _RECURRENCE)
        self._accept: Any = mx.fast.metal_kernel("baton_accept", ["saved", "states", "kept"], ["accepted"], _ACCEPT)

    def run(self, terms: Terms, states: mx.array, mask: mx.array | None) -> tuple[mx.array, mx.array]:
        if states.shape[-1] % _LANES:
            return self._launch(terms, states, mask, saves=False)
        outputs, states = self._proven(terms.q, terms.k, terms.v, mx.exp(terms.log_decay), terms.beta, states, mask)
        return outputs, states

    def run_and_save(self, terms: Terms, states: mx.array, mask: mx.array | None) -> tuple[mx.array, mx.array]:
        return self._launch(terms, states, mask, saves=True)

    def accept(self, saved: mx.array, states: mx.array, kept: mx.array) -> mx.array:
        size = states.size // len(states)
        (accepted,) = self._accept(
            inputs=[saved, states, kept],
            template=[("SIZE", size)],
            grid=(size, len(states), 1),
            threadgroup=(min(size, _ACCEPT_THREADS), 1, 1),
            output_shapes=[states.shape],
            output_dtypes=[mx.float32],
        )
        return accepted

    def _launch(self, terms: Terms, states: mx.array, mask: mx.array | None, saves: bool) -> tuple[mx.array, mx.array]:
        rows, tokens, key_heads, keys = terms.k.shape
        value_heads, values = terms.v.shape[2:]
        sizes = {"KEY_HEADS": key_heads, "VALUE_HEADS": value_heads, "KEYS": keys, "VALUES": values}
        unread = mx.array([True])
        outputs, written = self._recurrence(
            inputs=[*terms[:3], mx.exp(terms.log_decay), terms.beta, states, unread if mask is None else mask],
            template=[*sizes.items(), ("MASKED", mask is not None), ("SAVES", saves)],
            grid=(_LANES, values, rows * value_heads),
            threadgroup=(_LANES, _GROUPS, 1),
            output_shapes=[terms.v.shape, (rows, tokens, *states.shape[1:]) if saves else states.shape],
            output_dtypes=[mx.float32, mx.float32],
        )
        return outputs, written
