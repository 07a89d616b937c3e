"""`baton doctor`"""

import json
import multiprocessing
import platform
import tempfile
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import suppress
from importlib import metadata
from pathlib import Path
from typing import Annotated

import typer

from baton import __version__
from baton.cli.options import option
from baton.cli.terminal import human_bytes
from baton_workers.backends import BACKENDS, find_backend
from baton_workers.checkpoint.locate import DEMO_FOLDER, locate
from baton_workers.config import EngineConfig, Speculation
from baton_workers.diagnosis import Diagnosis, diagnose
from baton_workers.errors import SetupError
from baton_workers.host import usable_cores, usable_memory_bytes
from baton_workers.models.families import build_model

_PACKAGES = ("ray", "torch", "triton", "jax", "libtpu", "mlx")
# Kernels are compiled for their heads' sizes, so try those that every Qwen3.5 model has.
_QWEN_HEADS = {
    "head_dim": 256,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
    "num_attention_heads": 16,
    "num_key_value_heads": 4,
}


def doctor(
    backend: Annotated[
        list[str] | None, option("backend", "Default: each that has its hardware here. May be repeated.")
    ] = None,
    model: Annotated[str | None, option("model", "Check at this model's widths. Needs only its config.json.")] = None,
) -> None:
    """Report this machine's hardware, and check and time each back end's kernels on it."""
    for name in backend or ():
        find_backend(name)
    folder = locate(model, weights=False, check=build_model) if model else None
    print(f"Baton {__version__}, Python {platform.python_version()}, {platform.platform()}")
    print(
        f"{usable_cores()} cores, {human_bytes(usable_memory_bytes())} of memory; {', '.join(_versions())}", flush=True
    )

    healthy = True
    with tempfile.TemporaryDirectory() as scratch:
        for name in backend or [name for name in BACKENDS if not name.endswith("-sim")]:
            shape = folder or (DEMO_FOLDER if name.endswith("-sim") else _with_qwen_heads(Path(scratch)))
            try:
                found = _apart(EngineConfig(shape, name, random_weights=True, speculation=Speculation.parse("auto")))
            except SetupError as error:
                print(f"\n{name}: not available: {error}", flush=True)
                healthy &= not backend
                continue
            except Exception as error:
                cause = "its process crashed" if isinstance(error, BrokenProcessPool) else repr(error)
                print(f"\n{name}: FAILED: {cause}", flush=True)
                healthy = False
                continue
            print(f"\n{name}: {found.device}", *_lines(found), sep="\n  ", flush=True)
            healthy &= not any(verdict.warning for verdict in found.verdicts.values())
    if not healthy:
        raise typer.Exit(1)


def _apart(config: EngineConfig) -> Diagnosis:
    """In a process of its own: frameworks keep their device, and a bad kernel can crash."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(diagnose, config).result()


def _lines(found: Diagnosis) -> list[str]:
    lines = []
    for dtype, verdict in found.verdicts.items():
        errors = ", ".join(f"{name} {error:.0e}" for name, error in verdict.errors if name != "tokens")
        outcome = f"FAILED: {verdict.warning}" if verdict.warning else "the kernels agree with the plain operators"
        lines.append(f"{dtype}: {outcome}" + (f" (relative errors: {errors})" if errors else ""))
    for operators, (prefill, decode) in found.milliseconds.items():
        lines.append(f"{operators}: {prefill:.2f} ms to prefill {found.prefill_tokens} tokens, {decode:.2f} ms a step")
    return lines


def _versions() -> list[str]:
    versions = []
    for package in _PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            versions.append(f"{package} {metadata.version(package)}")
    return versions


def _with_qwen_heads(folder: Path) -> Path:
    config = json.loads((DEMO_FOLDER / "config.json").read_text())
    config["text_config"] |= _QWEN_HEADS
    (folder / "config.json").write_text(json.dumps(config))
    return folder
