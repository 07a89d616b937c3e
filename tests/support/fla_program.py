"""flash-linear-attention's own models and reference, in a process of their own, since they change how Triton works.

Reads pickled (function, arguments) from its input, and writes each result to its output.
"""

import functools
import os
import pickle
import sys

os.environ["TRITON_INTERPRET"] = "1"

import torch
import transformers
from triton.runtime.autotuner import Autotuner

from tests.support.checkpoints import randomised

RECURRENT_TOKENS = 64  # Its layers take a longer input to their chunked kernel, which the interpreter cannot run.


def without_tuning(initialise):
    def with_first_config(self, function, argument_names, configs, *rest, **options):
        initialise(self, function, argument_names, configs[:1], *rest, **options)

    return with_first_config


def write(folder, family, settings):
    model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(family, **settings))
    for name, parameter in randomised(model).named_parameters():
        if name.endswith(("lower_bounds", "gk_proj.1.weight")):
            parameter.data *= 8  # From channels that forget at once to those that hardly do.
    model.save_pretrained(folder)


def shapes(config):
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(**config))
    return {name: tuple(tensor.shape) for name, tensor in model.state_dict().items()}


@functools.cache
def load(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).eval()


def logits(folder, ids):
    cache, parts = None, []
    for part in torch.tensor([ids]).split(RECURRENT_TOKENS, dim=1):
        out = load(folder)(part, past_key_values=cache, use_cache=True, logits_to_keep=0)
        cache = out.past_key_values
        parts.append(out.logits[0])
    return torch.cat(parts)


def recurrence(q, k, v, log_decay, state):
    from fla.ops.gla.naive import naive_recurrent_gla

    out, state = naive_recurrent_gla(q[None], k[None], v[None], log_decay[None], state[None], output_final_state=True)
    return out[0], state[0]


if __name__ == "__main__":
    results = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # Whatever the libraries print must not fall among the results.
    Autotuner.__init__ = without_tuning(Autotuner.__init__)
    import fla.models  # noqa: F401  It registers its models with transformers.

    torch.set_grad_enabled(False)
    torch.set_num_threads(1)
    while sys.stdin.buffer.peek():
        function, arguments = pickle.load(sys.stdin.buffer)
        pickle.dump(globals()[function](*arguments), results)
        results.flush()
