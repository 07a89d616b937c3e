"""Which device each back end would use on this machine, found without loading any framework."""

import importlib.util
import platform
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

Device = Literal["GPU", "TPU", "host"]  # The first two are also Ray's names for its resources.


@dataclass(frozen=True)
class Devices:
    gpus: int = 0
    tpus: int = 0

    @property
    def best_backend(self) -> str:
        if self.gpus or self.tpus:
            return "cuda" if self.gpus else "tpu"
        return "mlx" if is_apple_silicon() and importlib.util.find_spec("mlx") else "cpu"

    def used_by(self, backend: str) -> Device:
        if backend == "cuda" or (backend == "jax" and self.gpus and _jax_has_cuda()):
            return "GPU"
        return "TPU" if backend == "tpu" or (backend == "jax" and self.tpus) else "host"

    def count(self, device: Device) -> int:
        return {"GPU": self.gpus, "TPU": self.tpus, "host": 1}[device]

    def accelerates(self, backend: str) -> bool:
        return self.used_by(backend) != "host" or (backend == "mlx" and is_apple_silicon())


def is_apple_silicon() -> bool:
    return sys.platform == "darwin" and platform.machine() == "arm64"


def _jax_has_cuda() -> bool:
    plugins = importlib.util.find_spec("jax_plugins")
    folders = plugins.submodule_search_locations if plugins else None
    return any(any(Path(folder).glob("*cuda*")) for folder in folders or ())
