"""Back ends: the only code that imports an array framework, and only once a worker asks for it."""

import os

from baton_workers.backends.base import Progress
from baton_workers.config import EngineConfig
from baton_workers.engine.plan import Runner
from baton_workers.errors import SetupError

BACKENDS = ("cpu", "cuda", "cuda-sim", "jax", "tpu", "tpu-sim")

KERNEL_BACKENDS = ("cuda", "cuda-sim", "tpu", "tpu-sim", "mlx")  # Those that have more than plain operators.


def load_runner(config: EngineConfig, progress: Progress = lambda activity, share: None) -> Runner:
    """Loads the model and warms it up."""
    if config.backend not in BACKENDS:
        raise SetupError(f"there is no back end {config.backend!r}; choose from {', '.join(BACKENDS)}")
    if config.backend == "cpu":
        from baton_workers.backends.reference.runner import load_cpu

        return load_cpu(config, progress)

    if config.backend in ("jax", "tpu", "tpu-sim"):
        try:
            from baton_workers.backends.tpu import runner as jax_runner
        except ModuleNotFoundError as error:
            raise SetupError(f"the {config.backend} back end needs {error.name}; install baton-serve[tpu]") from None
        loaders = {"jax": jax_runner.load_jax, "tpu": jax_runner.load_tpu, "tpu-sim": jax_runner.load_simulated}
        return loaders[config.backend](config, progress)

    # Triton reads this as it is imported.
    os.environ["TRITON_INTERPRET"] = "1" if config.backend == "cuda-sim" else "0"
    try:
        from baton_workers.backends.cuda.runner import load_cuda, load_simulated
    except ModuleNotFoundError as error:
        raise SetupError(f"the {config.backend} back end needs {error.name}, which is not installed") from None
    return (load_simulated if config.backend == "cuda-sim" else load_cuda)(config, progress)
