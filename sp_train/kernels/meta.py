"""The kernel for `meta` tensors, which `sp-train plan --rehearse` runs on. It makes shapes, and notes each call."""

import math
from collections import Counter
from typing import NamedTuple

import torch
from torch import Tensor

from sp_train.kernels.contract import Kernel, Scores
from sp_train.layout.segments import Segments

MULTIPROCESSORS = 132  # of an H100


class CallSize(NamedTuple):
    backward: bool
    queries: int
    keys: int
    heads: int
    segments: int


class Meta(Kernel):
    """It allocates what flash-attn 2 would, its scratch included."""

    name = "meta"

    def __init__(self) -> None:
        self.calls: Counter[CallSize] = Counter()

    def refuses(self, q: Tensor, v: Tensor, scores: Scores) -> str | None:
        return None if q.is_meta else f"needs meta tensors, not {q.device.type}"

    def forward(self, q: Tensor, k: Tensor, v: Tensor, segments: Segments, scores: Scores) -> tuple[Tensor, Tensor]:
        self.calls[CallSize(False, len(q), len(k), q.shape[1], len(segments.cu_q) - 1)] += 1
        return q.new_empty(*q.shape[:2], v.shape[2]), q.new_empty(q.shape[:2], dtype=torch.float32)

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
        heads, count = q.shape[1], len(segments.cu_q) - 1
        self.calls[CallSize(True, len(q), len(k), heads, count)] += 1
        _scratch = [q.new_empty(dq_sums(heads * count, scores.deterministic), *q.shape, dtype=torch.float32)]
        if heads > k.shape[1]:  # dk and dv are made for every query head, and then added up
            _scratch += [x.new_empty(len(x), heads, x.shape[2]) for x in (k, v)]
        return q.new_empty(q.shape), k.new_empty(k.shape), v.new_empty(v.shape)


def dq_sums(problems: int, deterministic: bool) -> int:
    """How many fp32 copies of dq a backward over so many heads and segments keeps. Blocks that share one race."""
    return math.ceil(MULTIPROCESSORS / problems) if deterministic else 1


META = Meta()
