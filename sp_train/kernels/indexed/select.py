"""Which kernel serves a call of indexed attention.

At first use, each kernel is checked against fp64 and timed on the user's own device. Which one wins depends on the
length, so what is kept is a time for each pair of a query and a key, and every call takes the lowest total.
"""

import logging
from collections.abc import Callable
from dataclasses import replace
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from sp_train.kernels.check import in_isolation
from sp_train.kernels.contract import Scores, deterministic
from sp_train.kernels.indexed.contract import IndexedKernel, Selection, value_dim
from sp_train.kernels.indexed.fused import Triton
from sp_train.kernels.indexed.tiled import Gathering, MaskedDense
from sp_train.kernels.shapes import precise
from sp_train.kernels.timing import Timings, best_time, remembered
from sp_train.layout.ranges import Ranges

logger = logging.getLogger("sp_train")

TRITON, GATHER, MASKED_DENSE = Triton(), Gathering(), MaskedDense()
TRITON_BY_SLABS = Triton(slabs=3)  # so that the check's few keys reach the code that many keys do
WORTH_TIMING = 2**18  # pairs. A smaller call takes the first kernel that can serve it.
TIMED = {"cpu": (64, 1024, 64)}  # queries, keys and budget. On other devices:
TIMED_ON_ACCELERATORS = 1024, 32768, 1024


class IndexedKind(NamedTuple):
    """What decides which code a kernel runs."""

    device: torch.device
    dtype: torch.dtype
    heads: int
    kv_heads: int
    dim: int
    width: int
    softcap: float | None = None
    tile_values: int = 2**20

    def example(self, queries: int, keys: int, budget: int) -> tuple[Tensor, Tensor, Tensor, Selection]:
        """`dout`, q, kv and a selection, on the host. It draws on no global generator."""
        generator = torch.Generator().manual_seed(0)
        q = torch.randn(queries, self.heads, self.dim, generator=generator).to(self.dtype)
        kv = torch.randn(keys, self.kv_heads, self.width, generator=generator).to(self.dtype)
        dout = torch.randn(queries, self.heads, value_dim(q, kv), generator=generator).to(self.dtype)
        stride = keys // budget  # one key out of each stretch of so many
        indices = stride * torch.arange(budget) + torch.randint(stride, (queries, budget), generator=generator)
        spans = Ranges(torch.zeros(queries, dtype=torch.int64), torch.full((queries,), keys))
        return dout, q, kv, Selection(indices.int(), spans, self.tile_values)

    def step(self, kernel: IndexedKernel, dout: Tensor, q: Tensor, kv: Tensor, selection: Selection) -> list[Tensor]:
        """`out`, `lse`, `dq` and `dkv`."""
        scores, dkv = Scores(self.dim**-0.5, self.softcap), torch.zeros_like(kv, dtype=precise(kv.dtype))
        out, lse = kernel.forward(q, kv, selection, scores)
        lse = lse.nan_to_num(nan=torch.nan, neginf=0.0)
        return [out, lse, kernel.backward(dout, q, kv, out, lse, dkv, selection, scores), dkv]


def select_indexed(q: Tensor, kv: Tensor, selection: Selection, scores: Scores, name: str = "auto") -> IndexedKernel:
    """`name` is the setting `kernel`. It makes no collective, so ranks need not choose alike."""
    kernels = (GATHER,) if name == "reference" else (TRITON, GATHER, MASKED_DENSE)
    able = tuple(kernel for kernel in kernels if not kernel.refuses(q, scores))
    if q.is_meta:
        return able[0]
    kind = IndexedKind(
        q.device, q.dtype, q.shape[1], kv.shape[1], q.shape[2], kv.shape[2], scores.softcap, selection.tile_values
    )
    if TRITON in able and not all(passes(check_attention, kernel, kind) for kernel in (TRITON, TRITON_BY_SLABS)):
        able = able[1:]
    if len(able) == 1 or deterministic(scores) or selection.indices.numel() < WORTH_TIMING:
        return able[0]
    seconds = _seconds_for_a_pair(able, kind)
    return min(able, key=lambda kernel: seconds.get(kernel.name, torch.inf) * kernel.pairs(q, selection))


def check_attention(kernel: IndexedKernel, kind: IndexedKind) -> None:
    """Raises unless the kernel agrees with fp64 on the host: on a ragged budget, with few keys and with none."""
    dout, q, kv, selection = kind.example(queries=5, keys=211, budget=70)
    selection.indices[1], selection.indices[2, :67], selection.indices[3, 1::2] = -1, -1, -1
    expected = kind.step(MASKED_DENSE, dout.double(), q.double(), kv.double(), selection)
    limit = max(3 * torch.finfo(kind.dtype).eps, 1e-5)
    actual = kind.step(kernel, *_on_device(kind, dout, q, kv, selection))
    for what, got, wanted in zip(("out", "lse", "dq", "dkv"), actual, expected, strict=True):
        if not (error := float((got.cpu().double() - wanted).norm() / wanted.norm())) <= limit:
            raise ArithmeticError(f"{what} is off by {error:.2g}")


@cache
def passes(check: Callable[[IndexedKernel, IndexedKind], None], kernel: IndexedKernel, kind: IndexedKind) -> bool:
    try:
        in_isolation(check, kernel, kind)
    except Exception as error:  # whatever a driver or the compiler raises, another kernel will do
        _leave_out(kernel, kind, error)
        return False
    return True


@cache
def _seconds_for_a_pair(kernels: tuple[IndexedKernel, ...], kind: IndexedKind) -> Timings:
    def time_them() -> Timings:
        timings = {}
        for kernel in kernels:
            try:
                timings[kernel.name] = in_isolation(_measure, kernel, kind)
            except Exception as error:
                _leave_out(kernel, kind, error)
        return timings

    timings = remembered(kernels, kind, time_them)
    figures = ", ".join(f"{name} {seconds * 1e9:.3g}" for name, seconds in timings.items())
    logger.info("indexed attention on %s takes, in nanoseconds for each key that it reads: %s", kind.device, figures)
    return timings


def _measure(kernel: IndexedKernel, kind: IndexedKind) -> float:
    dout, q, kv, selection = _on_device(kind, *kind.example(*TIMED.get(kind.device.type, TIMED_ON_ACCELERATORS)))
    return best_time(lambda: kind.step(kernel, dout, q, kv, selection), kind.device) / kernel.pairs(q, selection)


def _on_device(
    kind: IndexedKind, dout: Tensor, q: Tensor, kv: Tensor, selection: Selection
) -> tuple[Tensor, Tensor, Tensor, Selection]:
    dout, q, kv, indices = (x.to(kind.device) for x in (dout, q, kv, selection.indices))
    return dout, q, kv, replace(selection, indices=indices)


def _leave_out(kernel: IndexedKernel, kind: IndexedKind, error: Exception) -> None:
    message = "On %s, the %s kernel for indexed attention is left out (%s: %s). Please report this."
    logger.warning(message, kind.device, kernel.name, type(error).__name__, error)
