"""Compiles with the real TPU compiler, which needs no TPU: `python -m tests.tpu.compile_for_tpu v5e kernels`.

Prints a line of JSON for each program.
"""

import json
import math
import os
import re
import sys
import tempfile
from functools import partial
from itertools import product
from pathlib import Path

os.environ |= {
    "JAX_PLATFORMS": "cpu",
    "TPU_SKIP_MDS_QUERY": "1",
    "TPU_ACCELERATOR_TYPE": "v5litepod-4",
    "TPU_WORKER_HOSTNAMES": "localhost",
    "TPU_LOG_DIR": "disabled",
    "ALLOW_MULTIPLE_LIBTPU_LOAD": "1",
}

import jax
from jax import ShapeDtypeStruct as Shaped
from jax.experimental import topologies

from baton_store.snapshot.schema import Kind
from baton_workers.backends.tpu.kernels.experts import GroupedProduct
from baton_workers.backends.tpu.kernels.latent import AttendPages
from baton_workers.backends.tpu.kernels.ops import PallasOps
from baton_workers.backends.tpu.latent import Walk
from baton_workers.backends.tpu.launches import PureSteps
from baton_workers.backends.tpu.mesh import Mesh
from baton_workers.backends.tpu.physical import NarrowRows
from baton_workers.backends.tpu.storage import copy_row, empty_memory
from baton_workers.backends.tpu.tiles import Bucket
from baton_workers.config import EngineConfig, Speculation
from baton_workers.engine.capacity import Capacity
from baton_workers.models.batch import Batch, Phase
from baton_workers.models.ops import DeltaInputs, GlaInputs, GlaRule
from baton_workers.models.parts import Pass
from baton_workers.models.rope import ROPE_TABLE
from baton_workers.models.sharding import Rank
from benchmarks.shapes import SHAPES
from tests.support.shapes import LAYERS

CAPACITY = Capacity(slots=100, pages=4200, page_tokens=64, max_context=262_144, prefill_tokens=2048, spare_slots=50)
PREFILL, DECODE, VERIFY = Bucket.prefill(32, 32), Bucket.decode(32), Bucket.decode(32, drafts=3)
QWEN_9B = SHAPES["9B"] | {"num_hidden_layers": 2, "full_attention_interval": 2}
DEMO = json.loads((Path(__file__).parents[2] / "workers/baton_workers/checkpoint/demo/config.json").read_text())


def kernel_programs(config=QWEN_9B, dtypes=("bfloat16", "float32")):
    ops, slots = PallasOps(), CAPACITY.slots + 1
    heads, keys, values = (config[f"linear_{name}"] for name in ("num_value_heads", "key_head_dim", "value_head_dim"))
    states = Shaped((slots, heads, keys, values), "float32")
    pages = Shaped((slots, CAPACITY.pages_for(CAPACITY.positions)), "int32")

    def commit_saved(states, inputs, batch, kept):
        out, saved = ops.verify_with_states(inputs, states, batch)
        return ops.accept_state(saved, states, batch.layout, kept), out

    for bucket in (PREFILL, DECODE, VERIFY):
        layout = jax.eval_shape(bucket.layout, bucket.pack())
        batch, tokens, phase = Batch(layout, layout.offsets, pages), len(layout.offsets), bucket.phase.value
        for dtype in dtypes:
            q = Shaped((tokens, config["num_attention_heads"], config["head_dim"]), dtype)
            cache = Shaped((CAPACITY.pages + 1, 64, 2 * config["num_key_value_heads"] * config["head_dim"]), dtype)
            yield f"attention, {phase}, {dtype}", lambda c, q, b: (c, ops.attend(q, q, c, b)), (cache, q, batch)

        # These kernels take float32 whatever the model's dtype.
        k, v = (
            Shaped((tokens, config["linear_num_key_heads"], keys), dtypes[0]),
            Shaped((tokens, heads, values), dtypes[0]),
        )
        gate, constant = Shaped((tokens, heads), dtypes[0]), Shaped((heads,), "float32")
        arguments = states, DeltaInputs(k, k, v, gate, gate, constant, constant), batch
        yield f"delta rule, {phase}", lambda s, inputs, b: ops.delta_rule(inputs, s, b)[::-1], arguments
        if bucket.phase is Phase.VERIFY:
            yield "replay", lambda s, inputs, b, kept: ops.replay(inputs, s, b, kept), (*arguments, layout.counts)
            yield "verify with states, and accept", commit_saved, (*arguments, layout.counts)


def shaped_model(config, degree=1, **settings):
    """One rank's model, and the shapes of its memory and its weights in bfloat16."""
    with tempfile.TemporaryDirectory() as folder:
        (Path(folder) / "config.json").write_text(json.dumps(config))
        model, _, _ = EngineConfig(Path(folder), random_weights=True, **settings).open()
    model = model.shard(Rank(0, degree))
    memory = jax.eval_shape(partial(empty_memory, model.schema("bfloat16"), CAPACITY, model.vocab_size, "tpu"))
    weights = {ROPE_TABLE: NarrowRows.of(model.rope.table(CAPACITY.positions))} if model.rope else {}
    weights |= {name: Shaped(weight.shape, weight.dtype or "bfloat16") for name, weight in model.weights().items()}
    return model, memory, weights


def family_programs():
    """The other families' kernels, and one layer of GLM-5.2 as a whole. XLA takes minutes over whole prefills."""
    # With 1.3B's heads and all the slots. A pool that fits in a v6e's VMEM, XLA may move there and back.
    ops, rule, slots = PallasOps(), GlaRule(1.0), 1 + CAPACITY.slots + CAPACITY.spare_slots
    for bucket, (heads, keys, values) in product((PREFILL, DECODE, VERIFY), [(16, 128, 128), (4, 256, 512)]):
        layout = jax.eval_shape(bucket.layout, bucket.pack())
        k, v = (Shaped((len(layout.offsets), heads, dim), "bfloat16") for dim in (keys, values))
        arguments = Shaped((slots, heads, keys, values), "float32"), GlaInputs(k, k, v, k), Batch(layout, None, None)
        yield f"gla, {bucket.phase.value}, {keys}", lambda s, inputs, b: ops.gla(inputs, rule, s, b)[::-1], arguments
    yield "gla, replay", lambda s, inputs, b: ops.replay_gla(inputs, rule, s, b, b.layout.counts), arguments

    # The experts of 35B-A3B for a prompt and for one token, and a sixteenth of GLM-5's.
    for rows, matrices, dtype in [
        (16_384, (256, 1024, 2048), "bfloat16"),
        (8, (256, 2048, 512), "bfloat16"),
        (1024, (16, 4096, 6144), "float32"),
    ]:
        arguments = Shaped(matrices[:1], "int32"), Shaped((rows, matrices[2]), dtype), Shaped(matrices, dtype)
        yield f"experts, {rows}", lambda sizes, x, w: (sizes, GroupedProduct(False)(x, w, sizes)), arguments

    for heads, dtype in [(64, "bfloat16"), (128, "bfloat16"), (128, "float32")]:
        by_token, tables = Shaped((2048,), "int32"), Shaped((32, CAPACITY.pages_for(CAPACITY.positions)), "int32")
        cache, q = Shaped((CAPACITY.pages + 1, 64, 640), dtype), Shaped((2048, heads, 640), dtype)
        arguments = cache, q, Walk(tables, by_token, by_token)
        yield f"latent, {heads}, {dtype}", lambda c, q, walk: (c, AttendPages(False)(q, c, walk, 512, 0.1)), arguments

    model, memory, weights = shaped_model(LAYERS["glm-5.2"], sparse_pages=256)

    def forward(memory, weights, rows):
        run = Pass(ops, weights, memory.pools, Batch.of(DECODE.layout(rows), memory.table))
        return memory, model(run, run.batch.positions)

    yield "glm-5.2, decode", forward, (memory, weights, DECODE.pack())


def step_programs():
    model, memory, weights = shaped_model(QWEN_9B, speculation=Speculation("mtp", 3))
    for bucket in (Bucket.prefill(8, 8), Bucket.decode(8), Bucket.decode(8, drafts=3)):
        yield bucket.phase.value, partial(PureSteps(model, PallasOps()).step, bucket), (memory, weights, bucket.pack())
    for kind in Kind:
        names = [spec.name for spec in model.schema("bfloat16") if spec.kind is kind]
        yield f"copy {kind.name.lower()}", partial(copy_row, names), (memory, Shaped((2, 1), "int32"))

    def score(table, *arguments):
        return table, PureSteps(model, PallasOps()).score(table, *arguments)

    yield "score", score, (memory.table, weights, Shaped((64, model.norm.width), "bfloat16"), Shaped((4, 64), "int32"))


def sharded_programs():
    """For all four chips: 9B's steps, and a decode step of GLM-5.2's layer."""
    steps = [(QWEN_9B, bucket) for bucket in (Bucket.prefill(8, 8), Bucket.decode(8), Bucket.decode(8, drafts=3))]
    for config, bucket in [*steps, (LAYERS["glm-5.2"], Bucket.decode(8))]:
        settings = {"speculation": Speculation("mtp", 3)} if config is QWEN_9B else {"sparse_pages": 256}
        model, *arrays = shaped_model(config, 4, **settings)
        arrays = jax.tree.map(lambda x: Shaped((4 * x.shape[0], *x.shape[1:]), x.dtype), arrays)
        step = partial(PureSteps(model, PallasOps()).step, bucket)
        yield bucket.phase.value if config is QWEN_9B else "glm-5.2", step, (*arrays, bucket.pack())


def copied_pools(text):
    """The shapes of large copies that span all slots or all pages."""
    rows = "|".join(str(1 + n) for n in (CAPACITY.slots, CAPACITY.slots + CAPACITY.spare_slots, CAPACITY.pages))
    copies = re.findall(rf"= \(?\w+\[((?:{rows}),[\d,]+)\].* copy(?:-start)?\(", text)
    return [shape for shape in copies if math.prod(map(int, shape.split(","))) > 1 << 22]


PROGRAMS = {
    "kernels": kernel_programs,
    "narrow-kernels": partial(kernel_programs, DEMO["text_config"], ["float32"]),
    "families": family_programs,
    "steps": step_programs,
    "sharded": sharded_programs,
}

if __name__ == "__main__":
    chips = topologies.get_topology_desc(f"{sys.argv[1]}:2x2", "tpu").devices
    mesh = Mesh(chips if sys.argv[2] == "sharded" else chips[:1])
    for name, function, examples in PROGRAMS[sys.argv[2]]():
        text = mesh.lower(function, examples, donates=True).compile().as_text()
        kernels = text.count('custom_call_target="tpu_custom_call"')
        report = {
            "name": name,
            "kernels": kernels,
            "sums": text.count(" all-reduce("),
            "copied_pools": copied_pools(text),
        }
        print(json.dumps(report), flush=True)
