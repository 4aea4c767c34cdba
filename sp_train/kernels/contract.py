"""The one contract between the strategies and a device's attention kernel."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from sp_train.layout.segments import Segments

# (query rows, key rows) of one kernel call -> what to add to those scores, [heads or 1, queries, keys]. May hold -inf.
Bias = Callable[[slice, slice], Tensor]


@dataclass(frozen=True)
class Scores:
    """How q and k become probabilities: `dropout(softmax(cap(scale * q @ k.T) + bias))`."""

    scale: float
    softcap: float | None = None
    bias: Bias | None = None
    dropout: float = 0.0
    seed: int = 0  # below 2**63. The dropout mask is a function of this and the shapes; global generators stay put.
    deterministic: bool = False
    decoding: bool = False  # no backward follows, and a segment usually has one query


def deterministic(scores: Scores) -> bool:
    return scores.deterministic or torch.are_deterministic_algorithms_enabled()


class Kernel(ABC):
    """Attention on one device. Sinks are not a kernel's concern: they only change the merged `out` and `lse`.

    q is `[queries, heads, dim]`, k `[keys, kv_heads, dim]` and v `[keys, kv_heads, value_dim]`, where `kv_heads`
    divides `heads`. They may be strided views, but none is empty. `lse` is `[queries, heads]`, in fp32 (fp64 for
    fp64 inputs), and is taken before dropout. Only a bias can hide all of a row's keys; that row then has `out = 0`
    and `lse = -inf`. Kernels are called outside autograd and autocast.
    """

    name: str

    @abstractmethod
    def refuses(self, q: Tensor, v: Tensor, scores: Scores) -> str | None:
        """Why this kernel cannot serve such a call, or None. Reads device, dtype and the last dimension only."""

    @abstractmethod
    def forward(self, q: Tensor, k: Tensor, v: Tensor, segments: Segments, scores: Scores) -> tuple[Tensor, Tensor]:
        """Returns `(out, lse)` as new tensors, `out` in q's dtype or wider."""

    @abstractmethod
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
        """These keys' share of `(dq, dk, dv)`, given `out` (in q's dtype) and a finite `lse` merged over *all* keys."""

    def add_backward(self, dq: Tensor, *arguments: Any) -> tuple[Tensor, Tensor]:
        """As `backward`, but adds to `dq` and returns `(dk, dv)`. A kernel that works by tiles can spare the copy."""
        term, dk, dv = self.backward(*arguments)
        dq.add_(term)
        return dk, dv

    def for_tiny_inputs(self) -> "Kernel":
        """This kernel, set up so that the check's tiny inputs reach the code that long ones do."""
        return self

    def merge(self, out: Tensor, lse: Tensor, other_out: Tensor, other_lse: Tensor) -> tuple[Tensor, Tensor]:
        """Joins the results over two disjoint sets of keys, in `lse`'s precision. Either may have rows with no keys.

        It may overwrite `out`.
        """
        merged = torch.logaddexp(lse, other_lse)
        finite = merged.nan_to_num(neginf=0.0)
        weight, other_weight = (lse - finite).exp().unsqueeze(-1), (other_lse - finite).exp().unsqueeze(-1)
        weighted = out.mul_(weight) if out.dtype == lse.dtype and not out.requires_grad else out * weight
        return weighted.addcmul_(other_out, other_weight), merged

    def merge_all(self, outs: Tensor, lses: Tensor) -> tuple[Tensor, Tensor]:
        """As `merge`, for any number of small results, which are stacked along a first dimension."""
        lse = lses.logsumexp(0)
        weights = (lses - lse.nan_to_num(neginf=0.0)).exp_()
        return (outs * weights.unsqueeze(-1)).sum(0), lse
