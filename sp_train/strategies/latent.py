"""Latent attention: all heads' keys and values are affine functions of one small latent, so only that need travel.

The latent comes in two parts, which go through the exchanges as the k and v of a single head. A block's reader
expands it, for one chunk of heads.
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from sp_train.layout.plan import Block
from sp_train.layout.rows import Rows
from sp_train.strategies.blocks import BlockAttention, Sum


class Expansion(NamedTuple):
    matrix: Tensor  # [latent + 1, heads, key_dim + the values' width]. The last row is the bias.
    key_dim: int

    @property
    def value_dim(self) -> int:
        return self.matrix.shape[2] - self.key_dim

    def of_heads(self, heads: range) -> "Expansion":
        return Expansion(self.matrix[:, heads.start : heads.stop], self.key_dim)

    def __call__(self, first: Tensor, second: Tensor) -> tuple[Tensor, Tensor]:
        """From the latent's parts, each `[rows, 1, width]`, to k and v, each `[rows, heads, dim]`."""
        matrix = self.matrix.flatten(1)
        both = torch.addmm(matrix[-1], _joined(first, second), matrix[:-1]).unflatten(1, self.matrix.shape[1:])
        return both[..., : self.key_dim], both[..., self.key_dim :]


@dataclass(frozen=True, kw_only=True)
class LatentBlockAttention(BlockAttention):
    """Its `k` and `v` are the latent's parts."""

    expansion: Expansion  # for this chunk's heads
    dmatrix: Tensor | None  # where backward adds up the gradient of its matrix, if that is trained

    def forward(
        self, q: Tensor, k: Tensor, v: Tensor, block: Block, so_far: tuple[Tensor, Tensor] | None = None
    ) -> tuple[Tensor, Tensor]:
        if not self.heads.q:  # and so no latent has come
            return super().forward(q, k, v.new_empty(len(v), 0, self.expansion.value_dim), block, so_far)
        return super().forward(q, *self.expansion(k, v), block, so_far)

    def backward(
        self, dout: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, block: Block, dq: Sum
    ) -> tuple[Sum, Sum]:
        sums = Sum(k), Sum(v)
        if not (self.heads.q and block.calls):
            return sums
        dk, dv = super().backward(dout, q, *self.expansion(k, v), out, lse, block, dq)
        grad = torch.cat([dk.value.to(k.dtype), dv.value.to(k.dtype)], dim=2)
        if self.dmatrix is not None:
            self.dmatrix[:-1] += torch.tensordot(_joined(k, v).T, grad, dims=1)
            self.dmatrix[-1] += grad.sum(0, dtype=self.dmatrix.dtype)
        dlatent = grad.flatten(1) @ self.expansion.matrix[:-1].flatten(1).T
        for total, part in zip(sums, dlatent[:, None].split([k.shape[2], v.shape[2]], dim=2), strict=True):
            total.add(Rows(range(len(k))), part)
        return sums


def _joined(first: Tensor, second: Tensor) -> Tensor:
    return torch.cat([first, second], dim=2).squeeze(1)
