"""Tensor-parallel runners inside the test's own process. Ranks that would be processes are threads, over real gloo."""

import os
from contextlib import ExitStack, closing, contextmanager

from baton_workers.backends import find_backend, load_runner
from baton_workers.config import EngineConfig, Speculation
from baton_workers.ranks.follower import Follower
from baton_workers.ranks.leader import Followers

KEY = "the-cluster-key-of-this-test"
LIMITS = {"max_context": 256, "max_requests": 3, "page_tokens": 16, "prefill_tokens": 64, "memory_bytes": 2 << 30}


@contextmanager
def ranked_runner(folder, backend, degree, speculate="off", **settings):
    settings = LIMITS | {"device_sharers": os.cpu_count(), "tensor_parallel": degree} | settings
    config = EngineConfig(folder, backend, speculation=Speculation.parse(speculate), **settings)
    if degree == 1 or find_backend(backend).ranks != "processes":
        yield load_runner(config)
        return
    with ExitStack() as stack:
        others = [stack.enter_context(closing(Follower(config, number, KEY))) for number in range(1, degree)]
        followers = stack.enter_context(closing(Followers([other.address for other in others], KEY, print)))
        yield followers.load(config, "127.0.0.1", lambda activity, share: None)[0]
