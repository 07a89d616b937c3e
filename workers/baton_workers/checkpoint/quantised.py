"""Which quantised checkpoints load, and MLX's: a weight is scale·code + bias, with those two per group of a row."""

from pathlib import Path
from typing import NamedTuple

import numpy as np

from baton_workers.checkpoint.fp8 import FP8_BLOCK
from baton_workers.checkpoint.settings import Settings
from baton_workers.errors import SetupError
from baton_workers.models.sharding import Cut

# Files that mark a folder as something else than a whole model in a format that loads.
FOREIGN_FILES = {
    "adapter_config.json": "a LoRA or other adapter, which is not supported: merge it into its base model first",
    "hf_quant_config.json": "weights quantised by NVIDIA ModelOpt (such as NVFP4), which are not supported",
    "quant_config.json": "AWQ weights, which are not supported",
    "quantize_config.json": "GPTQ weights, which are not supported",
}

_BITS = (2, 3, 4, 5, 6, 8)
_GROUP_SIZES = (32, 64, 128)
_WORD_BITS = 32


def check_folder(folder: Path) -> None:
    for name, contents in FOREIGN_FILES.items():
        if (folder / name).exists():
            raise SetupError(f"{folder} has {name}, so it holds {contents}")


def is_fp8(config: Settings) -> bool:
    return config.section("quantization_config").text("quant_method", "") == "fp8"


def check_quantisation(config: Settings) -> None:
    """mlx-lm writes its settings under both keys, with an object for each matrix that has settings of its own."""
    reason = "is not supported: Baton reads unquantised weights, FP8 in blocks, and MLX's affine quantisation"
    if "quantization_config" in config:
        settings = config.section("quantization_config")
        if is_fp8(config):
            settings.choice("fmt", ["e4m3"], "e4m3")
            if settings.items("weight_block_size", []) != [FP8_BLOCK] * 2:
                settings.refuse("weight_block_size", f"is not supported: FP8 loads in blocks of {[FP8_BLOCK] * 2}")
        elif "quant_method" in settings:
            formats = [str(settings.values[key])[:40] for key in ("quant_algo", "format") if key in settings]
            settings.refuse("quant_method", f"({formats[0]}) {reason}" if formats else reason)
        elif "quantization" not in config:
            config.refuse("quantization_config", reason)
    settings = config.section("quantization")
    if settings.values and "bits" not in settings:
        config.refuse("quantization", reason)
    overrides = [settings.section(key) for key, value in settings.values.items() if isinstance(value, dict)]
    for section in (settings, *overrides):
        if section.text("mode", "affine") != "affine":
            section.refuse("mode", reason)


class Packing(NamedTuple):
    bits: int
    group_size: int

    @classmethod
    def infer(cls, name: str, shape: tuple[int, ...], words: tuple[int, ...], scales: tuple[int, ...]) -> "Packing":
        """From the shapes of what is stored, which settle it for each matrix whatever recipe made the checkpoint."""
        for packing in (cls(bits, size) for bits in _BITS for size in _GROUP_SIZES if not shape[1] % size):
            if packing.shapes(shape)[:2] == (words, scales):
                return packing
        raise SetupError(
            f"tensor {name} has shape {list(words)} and scales of {list(scales)}, "
            f"which is no supported quantisation of the {list(shape)} that config.json implies"
        )

    def shapes(self, shape: tuple[int, ...]) -> tuple[tuple[int, int], ...]:
        """Of a matrix's words, scales and biases."""
        rows, columns = shape
        groups = rows, columns // self.group_size
        return (rows, columns * self.bits // _WORD_BITS), groups, groups

    def size_bytes(self, shape: tuple[int, ...], scale_bytes: int) -> int:
        weights = shape[0] * shape[1]
        return weights * self.bits // 8 + 2 * scale_bytes * weights // self.group_size


class Quantised(NamedTuple):
    words: np.ndarray  # uint32 [row, word]: the row's codes, as a little-endian stream of bits.
    scales: np.ndarray  # [row, group]
    biases: np.ndarray  # [row, group]
    packing: Packing

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.scales), self.scales.shape[1] * self.packing.group_size

    def take(self, cut: Cut) -> "Quantised | np.ndarray":
        if cut.axis:
            return cut.take(self.dequantise())
        return Quantised(cut.take(self.words), cut.take(self.scales), cut.take(self.biases), self.packing)

    def dequantise(self) -> np.ndarray:
        bits = self.packing.bits
        octets = self.words.view(np.uint8).reshape(-1, bits)  # Eight codes fill a whole number of bytes.
        codes = np.empty((len(octets), 8), np.float32)
        for index in range(8):
            byte, shift = divmod(index * bits, 8)
            code = octets[:, byte] >> shift
            if shift + bits > 8:
                code |= octets[:, byte + 1] << (8 - shift)
            codes[:, index] = code & (2**bits - 1)
        groups = codes.reshape(*self.scales.shape, -1)
        groups *= self.scales.astype(np.float32)[..., None]
        groups += self.biases.astype(np.float32)[..., None]
        return groups.reshape(self.shape)
