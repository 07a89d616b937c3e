"""One attention layer of GLM-5.2 decoding, dense and sparse: `python -m benchmarks.latent cuda`.

For each context, prints milliseconds for the layer (its projections and attention) in each mode, for the indexer, and
for listing pages. `indexer_share` is of a token-level step, in which 21 of the 78 layers run an indexer. Random keys
would scatter a selection over all pages, so it is drawn from 128 of them.
"""

import argparse
import json
from copy import copy

import torch

from baton_workers.checkpoint.settings import Settings
from baton_workers.models.batch import Batch, Phase, pack_layout
from baton_workers.models.families import build_model
from baton_workers.models.latent_attention import LatentAttention
from baton_workers.models.ops import Selection
from baton_workers.models.parts import Pass
from baton_workers.models.rope import ROPE_TABLE
from benchmarks.shapes import GLM_5_2
from benchmarks.timing import DTYPES, milliseconds, ops_for

_PAGE_TOKENS, _SELECTED_PAGES = 64, 128
_INDEXED_SHARE = 21 / 78


def measure(device: str, rows: int, context: int) -> dict[str, float]:
    model, dtype = build_model(Settings(GLM_5_2, "GLM-5.2")), DTYPES[device]
    layer = copy(model.blocks[0].mixer)
    assert isinstance(layer, LatentAttention) and layer.indexer and model.rope
    packed, pages = pack_layout(Phase.DECODE, range(1, rows + 1), [1] * rows), context // _PAGE_TOKENS
    layout = packed.on(torch.from_numpy(packed.buffer).to(device))
    with torch.device(device):
        weights = {
            name: 0.02 * torch.randn(weight.shape, dtype=torch.float32 if weight.dtype else dtype)
            for name, weight in layer.weights().items()
        }
        weights[ROPE_TABLE] = torch.from_numpy(model.rope.table(context)).to(device)
        pools = {
            spec.name: [torch.randn(rows * pages + 1, _PAGE_TOKENS, *spec.shape, dtype=dtype)]
            for spec in layer.state("float32")
        }
        table = torch.cat([torch.zeros(pages), torch.randperm(rows * pages) + 1]).int().view(rows + 1, pages)
        batch = Batch(layout, torch.full([rows], context - 1), table)
        x, query = (torch.randn(rows, width, dtype=dtype) for width in (model.norm.width, layer.heads.query_rank))
        candidates = torch.arange(context).view(pages, -1)[torch.randperm(pages)[:_SELECTED_PAGES]].flatten()
        chosen = candidates[torch.randperm(len(candidates))[: layer.indexer.top_k]].sort().values.int().repeat(rows, 1)
    ops, indexer, layer.indexer = ops_for(device), layer.indexer, None

    def list_pages() -> Selection:
        return ops.select_pages(chosen, pools[indexer.pool][0], batch, _SELECTED_PAGES + 1)

    def time_layer(selection: Selection | None) -> float:
        run = Pass(ops, weights, pools, batch, selections={layer.pool: selection} if selection else {})
        return milliseconds(lambda: layer(run, x), device)

    figures = {"dense": time_layer(None), "tokens": time_layer(Selection(chosen)), "pages": time_layer(list_pages())}
    figures["indexer"] = milliseconds(lambda: indexer(Pass(ops, weights, pools, batch), x, query), device)
    indexing = _INDEXED_SHARE * figures["indexer"]
    share = round(indexing / (indexing + figures["tokens"]), 3)
    return figures | {"page_list": milliseconds(list_pages, device), "indexer_share": share}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("device", choices=DTYPES)
    parser.add_argument("--requests", type=int, default=16)
    parser.add_argument("--contexts", type=int, nargs="+", default=[2, 8, 32, 128], help="in units of 1,024 tokens")
    arguments = parser.parse_args()
    for size in arguments.contexts:
        print(json.dumps({"context": size << 10} | measure(arguments.device, arguments.requests, size << 10)))
