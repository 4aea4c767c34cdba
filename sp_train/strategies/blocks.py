"""One buffer of queries against one block of keys, on this device."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from sp_train.kernels import Kernel, Scores
from sp_train.kernels.shapes import precise
from sp_train.layout.calls import KernelCall
from sp_train.layout.heads import Heads
from sp_train.layout.plan import Block
from sp_train.layout.rows import Rows
from sp_train.profiling import stage

# (query positions, key positions, query heads) -> what to add to those scores. The positions are host tensors.
PositionBias = Callable[[Tensor, Tensor, range], Tensor]


class Sum:
    """Adds up gradients for rows of `like`, in fp32. A lone term that covers them all is kept as it is."""

    def __init__(self, like: Tensor) -> None:
        self._like = like
        self._total: Tensor | None = None

    def add(self, rows: Rows, term: Tensor) -> None:
        if self._total is None and rows.is_all(len(self._like)):
            self._total = term
        else:
            self._total = self.value.to(precise(self._like.dtype))
            rows.add(self._total, term)

    def view(self, rows: Rows) -> Tensor | None:
        """The total so far at these rows, to add to in place, if there is one and they are one run."""
        if self._total is None or not rows.is_run:
            return None
        self._total = self._total.to(precise(self._like.dtype))
        return rows.take(self._total)

    @property
    def value(self) -> Tensor:
        if self._total is None:
            return self._like.new_zeros(self._like.shape, dtype=precise(self._like.dtype))
        return self._total


@dataclass(frozen=True)
class BlockAttention:
    """What stays the same from block to block, for one chunk of heads."""

    kernel: Kernel
    scores: Scores
    heads: Heads
    queries: Tensor  # each query row's position
    bias: PositionBias | None = None

    def forward(
        self, q: Tensor, k: Tensor, v: Tensor, block: Block, so_far: tuple[Tensor, Tensor] | None = None
    ) -> tuple[Tensor, Tensor]:
        """`(out, lse)` over this block and those `so_far`, which it may overwrite. No keys give `(0, -inf)`."""
        result = so_far
        for call in block.calls if self.heads.q else ():
            rows = call.queries
            with stage("kernel"):
                part = self.kernel.forward(*self._inputs(q, k, v, call), call.segments, self._scores(block, call))
            if result is not None and (so_far is not None or call.merges):
                with stage("merge"):
                    part = self.kernel.merge(rows.take(result[0]), rows.take(result[1]), *part)
                if not rows.is_all(len(q)):
                    result = result[0].to(part[0].dtype), result[1]
            if rows.is_all(len(q)):
                result = part
            else:
                result = result or _no_keys(q, v)
                rows.put(result[0], part[0])
                rows.put(result[1], part[1])
        return result or _no_keys(q, v)

    def backward(
        self, dout: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, block: Block, dq: Sum
    ) -> tuple[Sum, Sum]:
        """Adds this block's share to `dq`, and returns its `(dk, dv)`."""
        dk, dv = Sum(k), Sum(v)
        for call in block.calls if self.heads.q else ():
            rows = call.queries
            arguments = rows.take(dout), *self._inputs(q, k, v, call), rows.take(out), rows.take(lse), call.segments
            with stage("kernel"):
                if (total := dq.view(rows)) is not None:
                    part_dk, part_dv = self.kernel.add_backward(total, *arguments, self._scores(block, call))
                else:
                    part_dq, part_dk, part_dv = self.kernel.backward(*arguments, self._scores(block, call))
                    dq.add(rows, part_dq)
            dk.add(call.keys, self._contract(part_dk))
            dv.add(call.keys, self._contract(part_dv))
        return dk, dv

    def _inputs(self, q: Tensor, k: Tensor, v: Tensor, call: KernelCall) -> tuple[Tensor, Tensor, Tensor]:
        return call.queries.take(q), self._expand(call.keys.take(k)), self._expand(call.keys.take(v))

    def _expand(self, kv: Tensor) -> Tensor:
        expansion = self.heads.expansion
        return kv if expansion is None else torch.stack([kv[:, head] for head in expansion], dim=1)

    def _contract(self, grad: Tensor) -> Tensor:
        expansion = self.heads.expansion
        if expansion is None:
            return grad
        copies = grad.split([expansion.count(head) for head in range(len(self.heads.kv))], dim=1)
        return torch.stack([copy.sum(1, dtype=precise(grad.dtype)) for copy in copies], dim=1)

    def _scores(self, block: Block, call: KernelCall) -> Scores:
        scores = self.scores
        if scores.dropout:
            # A first query, key and head name one call of this rank, so no two calls share random numbers.
            corner = int(self.queries[call.queries.index[0]]), int(block.keys[call.keys.index[0]]), self.heads.q_start
            scores = replace(scores, seed=hash((scores.seed, *corner)) % 2**63)
        if bias := self.bias:
            queries, keys = self.queries[call.queries.index], block.keys[call.keys.index]
            scores = replace(scores, bias=lambda q_rows, k_rows: bias(queries[q_rows], keys[k_rows], self.heads.q))
        return scores


def _no_keys(q: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
    return q.new_zeros(*q.shape[:2], v.shape[2]), q.new_full(q.shape[:2], -torch.inf, dtype=precise(q.dtype))
