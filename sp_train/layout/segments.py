"""What a kernel is told about the mask."""

from collections.abc import Hashable
from dataclasses import dataclass, field
from functools import cached_property
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor


@dataclass(frozen=True)
class Segments:
    """Independent attention problems laid end to end, as in flash-attn's variable-length layout.

    In a segment of `nq` queries and `nk` keys, query `i` sees key `j` when `-left <= j - (i + nk - nq) <= right`.
    `None` is unbounded, so causal is `(None, 0)`, aligned bottom-right. A bound is never negative, no segment is
    empty, and every query sees at least one key: kernels disagree on all of these, so they are never asked.
    """

    cu_q: tuple[int, ...]  # cumulative lengths, from 0 to the number of queries
    cu_k: tuple[int, ...]
    left: int | None = None
    right: int | None = None
    # What has been worked out from them, since every layer makes the same call: uploads, and a kernel's pieces.
    derived: dict[Hashable, Any] = field(default_factory=dict, init=False, compare=False, repr=False)

    def __len__(self) -> int:
        return len(self.cu_q) - 1

    @cached_property
    def max_q(self) -> int:
        return max(end - start for start, end in pairwise(self.cu_q))

    @cached_property
    def max_k(self) -> int:
        return max(end - start for start, end in pairwise(self.cu_k))

    def spans(self) -> list[tuple[slice, slice]]:
        """The query rows and key rows of each segment."""
        return [(slice(*q), slice(*k)) for q, k in zip(pairwise(self.cu_q), pairwise(self.cu_k), strict=True)]

    def on(self, device: torch.device) -> tuple[Tensor, Tensor]:
        """`cu_q` and `cu_k` as int32 tensors, copied to the device once and without a host synchronisation."""
        if device not in self.derived:
            cu_q, cu_k = (torch.tensor(cu, dtype=torch.int32) for cu in (self.cu_q, self.cu_k))
            self.derived[device] = cu_q.to(device, non_blocking=True), cu_k.to(device, non_blocking=True)
        return self.derived[device]
