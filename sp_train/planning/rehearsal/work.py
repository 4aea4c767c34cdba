"""What operators would cost an accelerator: launches, bytes and waits by count, and seconds by a model of an H100."""

import heapq
import math
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from sp_train.kernels.band import bands, length, split
from sp_train.layout.cost import BLOCK_ROWS, MULTIPROCESSORS
from sp_train.layout.segments import Segments

# Round figures, not measurements. Rates are in FLOP/s or bytes a second.
MATMUL_RATE, FP32_MATMUL_RATE = 650e12, 50e12
# The last two are guesses: Ascend's operator is taken to be as fast as flash-attn 2.
ATTENTION_RATES = {"cudnn": 550e12, "flash3": 620e12, "flash2": 335e12, "ascend": 335e12, "efficient": 100e12}
MEMORY_RATE = 2.6e12
LAUNCH_SECONDS = 2e-6  # for which the device idles between two kernels

MATMULS = {"mm", "addmm", "bmm", "baddbmm", "_grouped_mm"}
_FREE = {"_unsafe_view", "lift_fresh", "empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided"}
_FILLS = {"fill_", "zero_", "new_zeros", "new_ones", "new_full", "zeros_like", "ones_like", "full_like"}
_GATHERS = {"index", "index_select", "gather", "embedding"}
# By how many times they pass over their source, which is their last tensor.
_SCATTERS = {"index_copy_": 2, "index_put_": 2, "scatter_": 2, "index_add_": 3, "scatter_add_": 3}


@dataclass(frozen=True)
class Work:
    """The difference of two readings of a meter is the work between them."""

    launches: float = 0
    uploads: float = 0  # copies from the host
    waits: float = 0  # of the host for the device
    bytes: float = 0  # read and written outside matrix products and attention
    matmul_seconds: float = 0
    attention_seconds: float = 0
    ideal_attention_seconds: float = 0  # of the scores that the mask keeps, on a full device at the kernel's best rate

    @property
    def seconds(self) -> float:
        """Modelled, without communication."""
        return self.matmul_seconds + self.attention_seconds + self.bytes / MEMORY_RATE + self.launches * LAUNCH_SECONDS

    def plus(self, other: "Work", times: float = 1) -> "Work":
        return Work(
            *(mine + times * theirs for mine, theirs in zip(vars(self).values(), vars(other).values(), strict=True))
        )

    def __sub__(self, other: "Work") -> "Work":
        return self.plus(other, -1)


def operator_work(name: str, args: tuple, inputs: list[Tensor], outputs: list[Tensor]) -> Work:
    """Of one of ATen's operators on the device, other than attention."""
    if name in _FREE or not any(x.numel() for x in outputs):
        return Work()
    if name == "normal_":  # how a simulated group answers a collective
        return Work(launches=1)
    if name in MATMULS:
        return _matmul(name, args, inputs, outputs[0])
    if name in _FILLS:
        moved = size_of(outputs[0])
    elif name in _GATHERS:
        moved = 2 * size_of(outputs[0])
    elif name in _SCATTERS:
        moved = _SCATTERS[name] * size_of(inputs[-1])
    elif name == "copy_":
        if (
            args[0].untyped_storage() is args[1].untyped_storage()
            and args[0].storage_offset() == args[1].storage_offset()
        ):
            return Work()
        moved = sum(map(size_of, inputs))
    else:
        moved = sum(map(size_of, inputs + outputs))
    return Work(launches=1, bytes=moved)


def size_of(x: Tensor) -> int:
    """Its bytes in memory, where a broadcast dimension takes none."""
    return math.prod(size for size, stride in zip(x.shape, x.stride(), strict=True) if stride) * x.itemsize


def _matmul(name: str, args: Any, inputs: list[Tensor], result: Tensor) -> Work:
    left, right = args[1:3] if name in ("addmm", "baddbmm") else args[:2]
    rate = FP32_MATMUL_RATE if left.dtype == torch.float32 else MATMUL_RATE
    seconds = max(2 * left.numel() * right.shape[-1] / rate, sum(map(size_of, [*inputs, result])) / MEMORY_RATE)
    return Work(launches=1, matmul_seconds=seconds)


def score_flops(widths: int, backward: bool) -> float:
    """For one score, where `widths` is that of a key plus that of a value. Forward has two products, backward five."""
    return (5 if backward else 2) * widths


def count_scores(segments: Segments) -> int:
    """Those of one head that the mask keeps."""
    total = 0
    for band in bands(segments):
        rows = torch.arange(band.queries.start, band.queries.stop, device="cpu")
        seen = (rows + band.high + 1).clamp(max=band.keys.stop) - (rows + band.low).clamp(min=band.keys.start)
        total += int(seen.sum())
    return total


@lru_cache(maxsize=4096)  # every layer makes the same calls
def attention_work(operator: str, segments: Segments, heads: int, widths: int, backward: bool) -> Work:
    """A multiprocessor takes one head's block of queries in forward, and of keys in backward. The longest go first."""
    scores = []
    for band in bands(segments):
        if backward:
            scores += [length(band.of_keys(keys).queries) for keys in split(band.keys, BLOCK_ROWS)]
        else:
            scores += [length(band.of_queries(rows).keys) for rows in split(band.queries, BLOCK_ROWS)]
    busy = [0] * MULTIPROCESSORS
    for block in sorted(scores * heads, reverse=True):
        heapq.heapreplace(busy, busy[0] + block * BLOCK_ROWS)
    flops = max(busy) * MULTIPROCESSORS * score_flops(widths, backward)
    return Work(launches=1, attention_seconds=flops / ATTENTION_RATES[operator])
