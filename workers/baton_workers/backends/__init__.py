"""Back ends: the only code that imports an array framework, and only once a worker asks for it."""

import importlib
import os
from typing import Literal, NamedTuple

from baton_workers.backends.base import Progress
from baton_workers.config import EngineConfig
from baton_workers.engine.plan import Runner
from baton_workers.errors import SetupError


class Backend(NamedTuple):
    package: str
    loader: str  # A function in the package's runner.py.
    install: str  # What pip needs for it, in Baton's source folder.
    may_have_kernels: bool = True

    @property
    def ranks(self) -> Literal["processes", "devices"] | None:
        """What the ranks of a tensor-parallel worker are: processes of their own, or the devices of one."""
        return None if self.package == "mlx" else "devices" if self.package == "tpu" else "processes"


BACKENDS = {
    "cpu": Backend("reference", "load_cpu", "torch", may_have_kernels=False),
    "cuda": Backend("cuda", "load_cuda", "triton"),
    "cuda-sim": Backend("cuda", "load_simulated", "triton"),
    "jax": Backend("tpu", "load_jax", "jax", may_have_kernels=False),
    "tpu": Backend("tpu", "load_tpu", "'.[tpu]'"),
    "tpu-sim": Backend("tpu", "load_simulated", "jax"),
    "mlx": Backend("mlx", "load_mlx", "'.[mlx]'"),
}


def find_backend(name: str, tensor_parallel: int = 1) -> Backend:
    if name not in BACKENDS:
        raise SetupError(f"there is no back end {name!r}; choose from {', '.join(BACKENDS)}")
    if tensor_parallel > 1 and not BACKENDS[name].ranks:
        raise SetupError(f"--tensor-parallel cannot work on the {name} back end, which has one device")
    return BACKENDS[name]


def load_runner(config: EngineConfig, progress: Progress = lambda activity, share: None) -> Runner:
    """Loads the model and warms it up."""
    backend = find_backend(config.backend, config.tensor_parallel)
    if backend.package == "cuda":  # Triton reads this as it is imported.
        os.environ["TRITON_INTERPRET"] = "1" if config.backend == "cuda-sim" else "0"
    try:
        return getattr(importlib.import_module(f"{__name__}.{backend.package}.runner"), backend.loader)(
            config, progress
        )
    except ModuleNotFoundError as error:
        raise SetupError(f"the {config.backend} back end needs {error.name}: pip install {backend.install}") from None
