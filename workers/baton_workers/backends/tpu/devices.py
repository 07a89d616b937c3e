"""Finds JAX's devices and this worker's share of their memory. Both are settled before JAX first opens a device."""

import ctypes
import os
from contextlib import suppress
from importlib.util import find_spec
from typing import Any

import jax

from baton_workers.backends.base import DEVICE_SHARE, XLA_SHARE, host_budget
from baton_workers.backends.tpu.mesh import Mesh
from baton_workers.config import EngineConfig
from baton_workers.errors import SetupError

_RUNTIME_BYTES = 3 << 28  # A process's CUDA context and libraries, which JAX's allocator does not count.


def default_mesh(config: EngineConfig) -> Mesh:
    _limit_gpu_memory(config)
    if find_spec("libtpu") and not _tpu_chips():
        _keep_libtpu_quiet()
        if not find_spec("jax_plugins"):
            return host_mesh(config)
    return _mesh(config, None)


def host_mesh(config: EngineConfig) -> Mesh:
    if not jax.config.jax_platforms:  # type: ignore[attr-defined]
        jax.config.update("jax_platforms", "cpu")  # Or JAX would open every accelerator too.
    if find_spec("libtpu") and not _tpu_chips():
        _keep_libtpu_quiet()
    return _mesh(config, "cpu")


def tpu_mesh(config: EngineConfig) -> Mesh:
    if not find_spec("libtpu"):
        raise SetupError("the tpu back end cannot run: libtpu is not installed: pip install '.[tpu]'")
    if not _tpu_chips():
        raise SetupError("the tpu back end cannot run: this machine has no TPU")
    return _mesh(config, "tpu")


def budget(config: EngineConfig, device: Any) -> int:
    if device.platform == "cpu":
        return host_budget(config)
    limit = (device.memory_stats() or {}).get("bytes_limit")
    if not limit:
        if not config.memory_bytes:
            raise SetupError(f"JAX does not say how much memory the {device.device_kind} has; set --worker-memory")
        limit = config.memory_bytes
    if device.platform == "tpu" and (config.memory_bytes or 0) > limit:
        wanted = f"{(config.memory_bytes or 0) / 2**30:.1f} GiB"
        raise SetupError(f"--worker-memory is {wanted}, but the TPU has {limit / 2**30:.1f} GiB")
    return int(min(config.memory_bytes or limit, limit) * XLA_SHARE)


def _mesh(config: EngineConfig, platform: str | None) -> Mesh:
    degree = config.tensor_parallel
    if degree > max(jax.config.jax_num_cpu_devices, 1):  # type: ignore[attr-defined]
        with suppress(RuntimeError):  # JAX has opened its devices already.
            jax.config.update("jax_num_cpu_devices", degree)
    try:
        found = jax.local_devices(backend=platform)
    except RuntimeError as error:
        raise SetupError(f"the {config.backend} back end cannot run: {error}") from None
    if len(found) < degree:
        raise SetupError(f"--tensor-parallel {degree} needs as many devices on one host, and JAX finds {len(found)}")
    return Mesh(found[:degree])


def _tpu_chips() -> int:
    """From the PCI bus, without loading libtpu. JAX has no public name for this."""
    from jax._src.hardware_utils import num_available_tpu_chips_and_device_id

    return num_available_tpu_chips_and_device_id()[0]


def _keep_libtpu_quiet() -> None:
    os.environ["TPU_SKIP_MDS_QUERY"] = "1"  # Or it asks a cloud metadata server which TPU it has.


def _limit_gpu_memory(config: EngineConfig) -> None:
    """Left alone, JAX takes three quarters of a GPU at once, whoever else uses it."""
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    if "XLA_PYTHON_CLIENT_MEM_FRACTION" in os.environ:  # The older name. JAX refuses to have both.
        return
    fraction = DEVICE_SHARE / config.device_sharers
    if total := _nvidia_memory_bytes():
        share = config.memory_bytes or int(total * fraction)
        if share > total:
            raise SetupError(f"--worker-memory is {share / 2**30:.1f} GiB, but the GPU has {total / 2**30:.1f} GiB")
        fraction = max(share - _RUNTIME_BYTES, share // 2) / total
    os.environ.setdefault("XLA_CLIENT_MEM_FRACTION", f"{fraction:.4f}")


def _nvidia_memory_bytes() -> int:
    """Of the first visible GPU, or 0 if JAX has none. JAX takes its limit as a fraction, before it tells the whole."""
    if not find_spec("jax_plugins"):
        return 0
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return 0
    device, total = ctypes.c_int(), ctypes.c_size_t()
    if driver.cuInit(0) or driver.cuDeviceGet(ctypes.byref(device), 0):
        return 0
    return 0 if driver.cuDeviceTotalMem_v2(ctypes.byref(total), device) else total.value
