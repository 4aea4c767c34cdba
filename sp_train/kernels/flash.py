"""What the FlashAttention kernels share: flash-attn 2, 3 and 4, and the copy of flash-attn 2 inside PyTorch."""

from abc import abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from sp_train.kernels.band import window
from sp_train.kernels.contract import Scores
from sp_train.kernels.pieces import PiecewiseKernel, Subcall, within_limits
from sp_train.kernels.shapes import aligned, dense, round_up
from sp_train.layout.segments import Segments


class Varlen(NamedTuple):
    """Segments as these kernels take them."""

    segments: Segments
    device: torch.device
    max_q: int
    max_k: int
    causal: bool
    left: int | None
    right: int | None

    @property
    def cu_q(self) -> Tensor:
        return self.segments.on(self.device)[0]

    @property
    def cu_k(self) -> Tensor:
        return self.segments.on(self.device)[1]

    @staticmethod
    def of(segments: Segments, device: torch.device, decoding: bool = False) -> "Varlen":
        bounds = window(segments)
        if decoding and segments.max_q == 1:
            # The single-query path splits the keys over the GPU and packs grouped heads. It wants no right bound.
            return Varlen(segments, device, 1, segments.max_k, False, bounds[0], None)
        # The maxima need only be upper bounds. Training stays off the single-query path, which its check does not
        # cover. And max_k stands in for an unbounded right side, so it must reach as far as the queries do.
        max_q = max(segments.max_q, 2)
        max_k = max(segments.max_k, max_q)
        causal = bounds == (None, 0)
        return Varlen(segments, device, max_q, max_k, causal, *((None, None) if causal else bounds))


class Flash(PiecewiseKernel):
    """Subclasses see the head widths of `_widths`, rows aligned to 16 bytes, and `lse` as `[heads, queries]`."""

    most_segments = 65535  # they are one dimension of a CUDA grid
    most_elements = 2**30  # that one tensor spans, with room for padding: some kernels address it with 32 bits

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

    def pieces(self, q: Tensor, k: Tensor, segments: Segments) -> list[Subcall]:
        row = max(q.stride(0), k.stride(0), q.shape[1] * round_up(q.shape[2], 8))
        return list(within_limits(segments, self.most_segments, self.most_elements // row))

    def forward_piece(
        self, q: Tensor, k: Tensor, v: Tensor, segments: Segments, scores: Scores
    ) -> tuple[Tensor, Tensor]:
        width, value_width = self._widths(q, v)
        inputs = aligned(q, width), aligned(k, width), aligned(v, value_width)
        out, lse = self._forward(*inputs, Varlen.of(segments, q.device, scores.decoding), scores)
        return out[..., : v.shape[2]], lse.T

    def backward_piece(
        self, tensors: Sequence[Tensor], segments: Segments, scores: Scores
    ) -> tuple[Tensor, Tensor, Tensor]:
        dout, q, k, v, out, lse = tensors
        width, value_width = self._widths(q, v)
        dout_in, v_in, out_in = (aligned(x, value_width) for x in (dout, v, out))
        inputs = dout_in, aligned(q, width), aligned(k, width), v_in, out_in, dense(lse.T)
        dq, dk, dv = self._backward(inputs, Varlen.of(segments, q.device), scores)
        return dq[..., : q.shape[2]], dk[..., : k.shape[2]], dv[..., : v.shape[2]]

    def _widths(self, q: Tensor, v: Tensor) -> tuple[int, int]:
        """What q and k, and what v, are padded to."""
        return head_width(q, v), head_width(q, v)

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


@contextmanager
def seeded(device: torch.device, scores: Scores) -> Iterator[None]:
    """A forward can only draw from the device's generator, so that is set to `(seed, 0)` for a moment, on the host."""
    if not scores.dropout or device.type == "meta":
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
