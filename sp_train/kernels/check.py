"""Compares a kernel with the reference, on the device that it will run on."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import cache, partial
from typing import NamedTuple, Protocol, TypeVar

import torch
from torch import Tensor
from torch.nn.functional import pad

from sp_train.kernels.contract import Kernel, Scores
from sp_train.kernels.reference import Reference
from sp_train.layout.segments import Segments

T = TypeVar("T")
K = TypeVar("K")
Kind = TypeVar("Kind", bound="OnDevice")

# Several unequal segments and several heads, so that a wrong alignment or order of `lse` cannot hide.
TINY = {
    "causal": Segments((0, 5, 24, 160), (0, 9, 28, 300), None, 0),
    "window": Segments((0, 5, 24, 40), (0, 9, 28, 61), 6, 2),
}
# With one head, a slice of `lse` is contiguous at any offset, and a long segment here starts at an odd row.
AWKWARD = {"one head, odd offsets": Segments((0, 3, 134, 271), (0, 7, 138, 535), None, 0)}
# Enough keys for a kernel to split them over the device.
DECODING = {"decoding": Segments((0, 1, 2, 3), (0, 9, 1100, 1400), None, 0)}
THOROUGH = {
    "causal": Segments((0, 1, 300, 430), (0, 7, 306, 1100), None, 0),
    "window": Segments((0, 1, 300, 430), (0, 7, 306, 1100), 150, 0),
    "two-sided window": Segments((0, 1, 300, 430), (0, 7, 306, 1100), 40, 9),
    "full": Segments((0, 1, 300, 430), (0, 7, 106, 900)),
}


class OnDevice(Protocol):
    """A kind of call: a named tuple whose first field is the device."""

    @property
    def device(self) -> torch.device: ...

    def __iter__(self) -> Iterator[object]: ...


class CallKind(NamedTuple):
    """What decides which code a kernel runs, apart from the mask."""

    device: torch.device
    dtype: torch.dtype
    dim: int
    value_dim: int
    softcap: bool = False
    dropout: bool = False
    decoding: bool = False

    @staticmethod
    def of(q: Tensor, v: Tensor, scores: Scores) -> "CallKind":
        options = bool(scores.softcap), scores.dropout > 0, scores.decoding
        return CallKind(q.device, q.dtype, q.shape[-1], v.shape[-1], *options)

    def scores(self) -> Scores:
        """An example."""
        softcap, dropout = 2.0 if self.softcap else None, 0.5 if self.dropout else 0.0
        return Scores(1.3 * self.dim**-0.5, softcap, dropout=dropout, seed=2**62 + 1, decoding=self.decoding)

    def __str__(self) -> str:
        return f"{self.device}, in {self.dtype} at head width {self.dim}{', in decoding' if self.decoding else ''}"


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
def first_use_problem(kernel: Kernel, kind: CallKind) -> str | None:
    """How the kernel fails on a tiny input, or None if it agrees with the reference."""
    masks = TINY | DECODING if kind.decoding else TINY
    try:
        findings = in_isolation(partial(compare, masks=masks.items()), kernel, kind)
        findings += in_isolation(partial(compare, masks=AWKWARD.items(), awkward=True), kernel, kind)
    except Exception as error:  # whatever a driver or a library raises
        return f"fails on a tiny input ({type(error).__name__}: {error})"
    wrong = [str(finding) for finding in findings if not finding.passed]
    return f"disagrees with the reference: {', '.join(wrong)}" if wrong else None


def in_isolation(function: Callable[[K, Kind], T], kernel: K, kind: Kind) -> T:
    """A fresh thread has none of the caller's autograd, autocast, checkpointing or tracing state, and leaves none."""

    def run() -> T:
        torch.get_device_module(kind.device).set_device(kind.device)
        return function(kernel, kind)

    with ThreadPoolExecutor(1) as thread:
        return thread.submit(run).result()


def compare(
    kernel: Kernel, kind: CallKind, masks: Iterable[tuple[str, Segments]], awkward: bool = False
) -> list[Finding]:
    """The errors of forward, merge and backward under each named mask. It draws on no global generator.

    An `awkward` call has one head, and its tensors start one element into their storage.
    """
    kernel, scores = kernel.for_tiny_inputs(), replace(kind.scores(), dropout=0.0)
    limit = max(3 * torch.finfo(kind.dtype).eps, 1e-3 if kind.device.type != "cpu" else 1e-5)  # allows for TF32
    findings = []
    for mask, segments in masks:
        inputs = _inputs(kind, segments, heads=1 if awkward else 4)
        expected = _results(Reference(), [x.double() for x in inputs], segments, scores)
        actual = _results(kernel, [x.to(kind.device) for x in inputs], segments, scores, awkward)
        for name, want, got in zip(("out", "lse", "dq", "dk", "dv"), expected, actual, strict=False):
            error = (got.cpu().double() - want).norm() / want.norm()
            findings.append(Finding(f"{name} ({mask})", error.item(), limit))
        if kind.dropout and not kind.decoding:
            findings.append(Finding(f"dropout ({mask})", _dropout_error(kernel, kind, segments), limit))
    return findings


def _inputs(kind: CallKind, segments: Segments, heads: int = 4) -> list[Tensor]:
    """`dout`, q, k and v, then another block's `out` and `lse` to merge with, on the host."""
    queries, keys, generator = segments.cu_q[-1], segments.cu_k[-1], torch.Generator().manual_seed(0)
    of_q, of_out = (queries, heads, kind.dim), (queries, heads, kind.value_dim)
    of_k, of_v = ((keys, min(heads, 2), dim) for dim in (kind.dim, kind.value_dim))
    sizes = of_out, of_q, of_k, of_v, of_out, (queries, heads)
    return [torch.randn(size, generator=generator, dtype=torch.float32, device="cpu").to(kind.dtype) for size in sizes]


def _results(
    kernel: Kernel, inputs: Sequence[Tensor], segments: Segments, scores: Scores, odd_offsets: bool = False
) -> Iterator[Tensor]:
    def placed(*tensors: Tensor) -> list[Tensor]:
        return [pad(x.flatten(), (1, 0))[1:].view(x.shape) if odd_offsets else x for x in tensors]

    dout, q, k, v, other_out, other_lse = placed(*inputs)
    out, lse = kernel.forward(q, k, v, segments, scores)
    out, lse = kernel.merge(out, lse, other_out, other_lse.to(lse.dtype))
    yield from (out, lse)
    if not scores.decoding:
        out, lse = placed(out.to(q.dtype), lse)
        yield from kernel.backward(dout, q, k, v, out, lse, segments, scores)


def _dropout_error(kernel: Kernel, kind: CallKind, segments: Segments) -> float:
    """`out` is linear in v, so `dout . out = dv . v` if backward draws the mask that forward drew."""
    q, k, v = (x.to(kind.device) for x in _inputs(kind, segments)[1:4])
    scores = kind.scores()
    out, lse = kernel.forward(q, k, v, segments, scores)
    dv = kernel.backward(out.to(q.dtype), q, k, v, out.to(q.dtype), lse, segments, scores)[2]
    return abs(((dv.cpu().double() * v.cpu().double()).sum() / out.cpu().double().square().sum()).item() - 1)
