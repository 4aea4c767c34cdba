"""Compares a kernel with the reference, on the device that it will run on."""

from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from sp_train.errors import SequenceParallelError
from sp_train.kernels.contract import Kernel, Scores
from sp_train.kernels.reference import Reference
from sp_train.layout.segments import Segments

# Several unequal segments and several heads, so that a wrong alignment or order of `lse` cannot hide.
TINY = {
    "causal": Segments((0, 5, 24, 40), (0, 9, 28, 61), None, 0),
    "window": Segments((0, 5, 24, 40), (0, 9, 28, 61), 6, 2),
}
THOROUGH = {
    "causal": Segments((0, 1, 300, 430), (0, 7, 306, 1100), None, 0),
    "window": Segments((0, 1, 300, 430), (0, 7, 306, 1100), 150, 0),
    "two-sided window": Segments((0, 1, 300, 430), (0, 7, 306, 1100), 40, 9),
    "full": Segments((0, 1, 300, 430), (0, 7, 106, 900)),
}


class Shape(NamedTuple):
    """What decides which code a kernel runs, apart from the mask."""

    device: torch.device
    dtype: torch.dtype
    dim: int
    value_dim: int
    softcap: bool = False
    dropout: bool = False


class Finding(NamedTuple):
    what: str
    error: float  # relative to the norm of the expected value
    limit: float

    @property
    def passed(self) -> bool:
        return self.error <= self.limit  # false for NaN

    def __str__(self) -> str:
        return f"{self.what} is off by {self.error:.2g}"


@cache
def check_once(kernel: Kernel, shape: Shape) -> None:
    """Stops the job if the kernel disagrees with the reference on a tiny input."""

    def run() -> list[Finding]:
        torch.get_device_module(shape.device).set_device(shape.device)
        return compare(kernel, shape, TINY.items())

    def stop(problem: str) -> SequenceParallelError:
        return SequenceParallelError(
            f"On {shape.device}, in {shape.dtype} at head width {shape.dim}, the {kernel.name} kernel {problem}. Set "
            '"kernel" to another one ("reference" serves every call), and report this with the output of '
            "`sp-train doctor`."
        )

    # A fresh thread has none of the caller's autograd, autocast, checkpointing or tracing state, and leaves none.
    with ThreadPoolExecutor(1) as thread:
        try:
            findings = thread.submit(run).result()
        except Exception as error:
            raise stop(f"fails on a tiny input ({type(error).__name__}: {error})") from error
    if wrong := [str(finding) for finding in findings if not finding.passed]:
        raise stop(f"disagrees with the reference: {', '.join(wrong)}")


def compare(kernel: Kernel, shape: Shape, masks: Iterable[tuple[str, Segments]]) -> list[Finding]:
    """The errors of forward, merge and backward under each named mask. It draws on no global generator."""
    scores = Scores(scale=1.3 * shape.dim**-0.5, softcap=2.0 if shape.softcap else None)
    limit = max(3 * torch.finfo(shape.dtype).eps, 1e-3 if shape.device.type != "cpu" else 1e-5)  # allows for TF32
    findings = []
    for mask, segments in masks:
        inputs = _inputs(shape, segments)
        expected = _results(Reference(), [x.double() for x in inputs], segments, scores)
        actual = _results(kernel, [x.to(shape.device) for x in inputs], segments, scores)
        for name, want, got in zip(("out", "lse", "dq", "dk", "dv"), expected, actual, strict=True):
            error = (got.cpu().double() - want).norm() / want.norm()
            findings.append(Finding(f"{name} ({mask})", error.item(), limit))
        if shape.dropout:
            findings.append(Finding(f"dropout ({mask})", _dropout_error(kernel, shape, segments, scores), limit))
    return findings


def _inputs(shape: Shape, segments: Segments) -> list[Tensor]:
    """`dout`, q, k and v, then another block's `out` and `lse` to merge with, on the host."""
    queries, keys, generator = segments.cu_q[-1], segments.cu_k[-1], torch.Generator().manual_seed(0)
    of_q, of_out = (queries, 4, shape.dim), (queries, 4, shape.value_dim)
    sizes = of_out, of_q, (keys, 2, shape.dim), (keys, 2, shape.value_dim), of_out, (queries, 4)
    return [torch.randn(size, generator=generator, dtype=torch.float32, device="cpu").to(shape.dtype) for size in sizes]


def _results(kernel: Kernel, inputs: Sequence[Tensor], segments: Segments, scores: Scores) -> Iterator[Tensor]:
    dout, q, k, v, other_out, other_lse = inputs
    out, lse = kernel.forward(q, k, v, segments, scores)
    out, lse = kernel.merge(out, lse, other_out, other_lse.to(lse.dtype))
    yield from (out, lse)
    yield from kernel.backward(dout, q, k, v, out.to(q.dtype), lse, segments, scores)


def _dropout_error(kernel: Kernel, shape: Shape, segments: Segments, scores: Scores) -> float:
    """`out` is linear in v, so `dout . out = dv . v` if backward draws the mask that forward drew."""
    q, k, v = (x.to(shape.device) for x in _inputs(shape, segments)[1:4])
    scores = replace(scores, dropout=0.5, seed=2**62 + 1)
    out, lse = kernel.forward(q, k, v, segments, scores)
    dv = kernel.backward(out.to(q.dtype), q, k, v, out.to(q.dtype), lse, segments, scores)[2]
    return abs(((dv.cpu().double() * v.cpu().double()).sum() / out.cpu().double().square().sum()).item() - 1)
