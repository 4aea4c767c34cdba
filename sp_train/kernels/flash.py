"""What the FlashAttention kernels share: flash-attn 2 and 4, and the copy of flash-attn 2 inside PyTorch."""

from abc import abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from sp_train.kernels.band import window
from sp_train.kernels.contract import Kernel, Scores
from sp_train.kernels.shapes import round_up, widen
from sp_train.layout.segments import Segments


class Varlen(NamedTuple):
    """Segments as these kernels take them."""

    cu_q: Tensor
    cu_k: Tensor
    max_q: int
    max_k: int
    causal: bool
    left: int | None
    right: int | None

    @staticmethod
    def of(segments: Segments, device: torch.device) -> "Varlen":
        # The maxima need only be upper bounds. A max_q of 1 takes a decoding path that reorders the heads of `lse`,
        # and max_k stands in for an unbounded right side, so it must reach as far as the queries do.
        max_q = max(segments.max_q, 2)
        max_k = max(segments.max_k, max_q)
        bounds = window(segments)
        causal = bounds == (None, 0)
        return Varlen(*segments.on(device), max_q, max_k, causal, *((None, None) if causal else bounds))


class Flash(Kernel):
    """Subclasses see one head width, a multiple of 8, rows aligned to 16 bytes, and `lse` as `[heads, queries]`."""

    def refuses(self, q: Tensor, v: Tensor, scores: Scores) -> str | None:
        if q.device.type != "cuda":
            return f"needs CUDA tensors, not {q.device.type}"
        if q.dtype not in (torch.float16, torch.bfloat16):
            return f"needs float16 or bfloat16, not {q.dtype}"
        if scores.bias is not None:
            return "takes no bias, so neither ALiBi nor a 4D mask"
        if scores.dropout >= 1:
            return "needs a dropout below 1"
        if (width := head_width(q, v)) > 256:
            return f"needs a head width of at most 256, not {width}"
        return self._refuses(capability(q.device), width, scores)

    def forward(self, q: Tensor, k: Tensor, v: Tensor, segments: Segments, scores: Scores) -> tuple[Tensor, Tensor]:
        q_in, k_in, v_in = (aligned(x, head_width(q, v)) for x in (q, k, v))
        out, lse = self._forward(q_in, k_in, v_in, Varlen.of(segments, q.device), scores)
        return out[..., : v.shape[2]], lse.T

    def backward(
        self,
        dout: Tensor,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        out: Tensor,
        lse: Tensor,
        segments: Segments,
        scores: Scores,
    ) -> tuple[Tensor, Tensor, Tensor]:
        tensors = *(aligned(x, head_width(q, v)) for x in (dout, q, k, v, out)), lse.T.contiguous()
        dq, dk, dv = self._backward(tensors, Varlen.of(segments, q.device), scores)
        return dq[..., : q.shape[2]], dk[..., : k.shape[2]], dv[..., : v.shape[2]]

    @abstractmethod
    def _refuses(self, capability: tuple[int, int], width: int, scores: Scores) -> str | None: ...

    @abstractmethod
    def _forward(self, q: Tensor, k: Tensor, v: Tensor, varlen: Varlen, scores: Scores) -> Sequence[Tensor]: ...

    @abstractmethod
    def _backward(self, tensors: Sequence[Tensor], varlen: Varlen, scores: Scores) -> Sequence[Tensor]:
        """`tensors` are `dout`, `q`, `k`, `v`, `out` and `lse`."""


@cache
def capability(device: torch.device) -> tuple[int, int]:
    return torch.cuda.get_device_capability(device)


def version_2_refuses(capability: tuple[int, int], width: int, scores: Scores) -> str | None:
    if capability < (8, 0):
        return "needs an Ampere GPU or a newer one"
    little_shared_memory = capability != (8, 0) and capability[0] not in (9, 10)
    if little_shared_memory and width > 192 and (scores.dropout or width <= 224):
        return f"has no backward for a head width of {width} on this GPU"
    return None


def head_width(q: Tensor, v: Tensor) -> int:
    return round_up(max(q.shape[-1], v.shape[-1]), 8)


def aligned(x: Tensor, width: int) -> Tensor:
    """The kernels load 16 bytes at a time, and do not all check that they may."""
    x = widen(x, width)
    fits = x.storage_offset() % 8 == 0 and all(stride and stride % 8 == 0 for stride in x.stride()[:-1])
    return x if fits else x.clone(memory_format=torch.contiguous_format)


def deterministic(scores: Scores) -> bool:
    return scores.deterministic or torch.are_deterministic_algorithms_enabled()


@contextmanager
def seeded(device: torch.device, scores: Scores) -> Iterator[None]:
    """A forward can only draw from the device's generator, so that is set to `(seed, 0)` for a moment, on the host."""
    if not scores.dropout:
        yield
        return
    generator = torch.cuda.default_generators[device.index]
    state = generator.get_state()
    generator.manual_seed(scores.seed)
    try:
        yield
    finally:
        generator.set_state(state)


def rng_state(device: torch.device, scores: Scores, dtype: torch.dtype) -> Tensor:
    """The Philox seed and offset that a `seeded` forward used. Without dropout it is never read."""
    if not scores.dropout:
        return torch.empty(2, dtype=dtype, device=device)
    return torch.tensor([scores.seed, 0], dtype=dtype, device="cpu").to(device, non_blocking=True)
