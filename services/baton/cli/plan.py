"""`baton plan`"""

import json
import re
from typing import Annotated

import typer

from baton.cli.options import DtypeOption, MaxContext, MaxRequests, Quantize, Speculate, WorkerMemory, option
from baton.cluster.config import ClusterConfig, Dtype, choose_dtype, parse_bytes, parse_quantize
from baton.cluster.groups import WorkerGroup
from baton.cluster.hardware import Devices
from baton.router.policy import Role
from baton_workers.checkpoint.locate import locate
from baton_workers.checkpoint.settings import Settings
from baton_workers.config import EngineConfig, Speculation
from baton_workers.errors import SetupError
from baton_workers.models.families import build_model
from baton_workers.models.sharding import MAX_DEGREE
from baton_workers.planning import DEVICES, Device, forecast


def plan(
    model: Annotated[str, typer.Argument(envvar="BATON_MODEL", help="A Hugging Face name, a folder, or demo.")],
    device: Annotated[
        str, option("device", f"One worker's devices: {', '.join(DEVICES)}.", metavar="NAME[:N]")
    ] = "h100",
    tokens: Annotated[int, option("tokens", "The length of a typical request.", min=1)] = 8192,
    link: Annotated[str, option("link", "Between workers, such as 25Gbit or 3GB/s.", metavar="RATE")] = "100Gbit",
    dtype: DtypeOption = Dtype.AUTO,
    quantize: Quantize = "off",
    speculate: Speculate = "auto",
    max_context: MaxContext = None,
    max_requests: MaxRequests = ClusterConfig.max_requests,
    worker_memory: WorkerMemory = None,
    as_json: Annotated[bool, option("json", "Print the figures as JSON.")] = False,
) -> None:
    """Say whether a model fits, and how many requests with it. Reads only its config, and needs no device."""
    (name, kind, degree), rate = _parse_device(device), _parse_rate(link)
    folder = locate(model, weights=False, check=build_model)
    groups = [WorkerGroup(Role.COLOCATED, kind.backend)]
    config = EngineConfig(
        folder,
        kind.backend,
        choose_dtype(dtype, groups, Devices(), Settings.read(folder / "config.json")),
        speculation=Speculation.parse(speculate),
        max_context=max_context,
        max_requests=max_requests,
        memory_bytes=parse_bytes("--worker-memory", worker_memory),
        quantize=parse_quantize(quantize),
        tensor_parallel=degree,
    )
    found = forecast(config, kind, tokens)
    tokens, seconds = min(tokens, found.max_context), found.snapshot_bytes / rate
    if as_json:
        asked = {"device": name, "tensor_parallel": degree, "dtype": config.dtype, "tokens": tokens}
        print(json.dumps(asked | found._asdict() | {"hand_off_seconds": seconds}, indent=2))
        return
    memory = {"weights": found.weight_bytes, "state": found.state_bytes, "a prefill step": found.step_bytes}
    rows = {
        "Worker": f"{degree} × {name}, in {config.dtype}",
        "Memory of each rank": f"{sum(memory.values()) / 2**30:.2f} GiB",
        **{f"  {part}": f"{size / 2**30:.2f} GiB" for part, size in memory.items()},
        "Longest context": f"{found.max_context:,} tokens",
        f"Requests of {tokens:,} tokens": f"{found.requests:,} at once",
        "  snapshot of each": f"{found.snapshot_bytes / 1e6:,.1f} MB",
        "  hand-off": f"{1000 * seconds:,.1f} ms at the link's full {8 * rate / 1e9:g} Gbit/s",
    }
    for label, value in rows.items():
        print(f"{label:<30}{value}")


def _parse_device(text: str) -> tuple[str, Device, int]:
    name, colon, count = text.lower().partition(":")
    if name not in DEVICES:
        raise SetupError(
            f"--device must be one of {', '.join(DEVICES)}, not {name[:40]!r}; "
            "for another, name a larger one and give --worker-memory"
        )
    if colon and count not in map(str, range(1, MAX_DEGREE + 1)):
        raise SetupError(f"--device: after the colon comes a count from 1 to {MAX_DEGREE}, not {count[:40]!r}")
    return name, DEVICES[name], int(count or 1)


def _parse_rate(text: str) -> float:
    """In bytes a second. `Gb` is refused, since people mean either by it."""
    match = re.fullmatch(r"([0-9]{1,9}(?:\.[0-9]{1,9})?)\s*([kKmMgGtT])(bit|bps|B)(?:/s)?", text.strip())
    if not match or not float(match[1]):
        raise SetupError(f"--link must be a rate such as 25Gbit or 3GB/s, not {text[:40]!r}")
    return float(match[1]) * 1000 ** (1 + "kmgt".index(match[2].lower())) / (1 if match[3] == "B" else 8)
