"""Trades tokens for heads, and back, among the ranks of one shard: several tensors in one all-to-all.

A rank starts with `[its tokens, all heads, dim]` and gets `[the shard's tokens, its heads, dim]`. A KV head that
several ranks read goes to each of them, and its gradients are summed on the way back.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from math import prod

import torch
from torch import Tensor

from sp_train.comm.groups import Group
from sp_train.comm.transfers import Pending, start_all_to_all
from sp_train.layout.heads import Heads
from sp_train.layout.plan import Plan


@dataclass(frozen=True)
class Side:
    """How one kind of tensor is spread over the shard's ranks."""

    counts: list[int]  # rows that each rank owns
    heads: list[range]  # that each rank computes
    shared: int  # trailing rows that every rank holds
    # Shared inputs are only sliced. But every rank needs all heads of a shared output, and has a gradient for them.
    shared_travel: bool = False

    def travelling(self, rank: int) -> int:
        return self.counts[rank] + self.shared * self.shared_travel


class HeadTrade:
    """The exchange for one chunk of heads."""

    def __init__(self, plan: Plan, chunk: Sequence[Heads], group: Group) -> None:
        self.group, self.rank, self.heads = group, plan.head_rank, chunk[plan.head_rank]
        self.peers = range(plan.rank - self.rank, plan.rank - self.rank + len(chunk))
        q_counts, k_counts = ([side.counts[peer] for peer in self.peers] for side in (plan.queries, plan.keys))
        self.q = Side(q_counts, [heads.q for heads in chunk], len(plan.queries.shared))
        self.kv = Side(k_counts, [heads.kv for heads in chunk], len(plan.keys.shared))
        self.out = Side(q_counts, self.q.heads, self.q.shared, shared_travel=True)

    def to_heads(self, *parts: tuple[Tensor, Side]) -> Pending[list[Tensor]]:
        me, ranks = self.rank, range(len(self.peers))
        if len(ranks) == 1:
            return Pending.ready([_of_heads(x, side.heads[me]) for x, side in parts])

        def join(received: list[list[Tensor]]) -> list[Tensor]:
            joined = []
            for (x, side), pieces in zip(parts, zip(*received, strict=True), strict=True):
                shared = _of_heads(x[side.counts[me] :], side.heads[me])
                if side.shared_travel:
                    shared = torch.stack([p[count:] for p, count in zip(pieces, side.counts, strict=True)]).sum(0)
                joined.append(torch.cat([*(p[:count] for p, count in zip(pieces, side.counts, strict=True)), shared]))
            return joined

        outgoing = [[_of_heads(x[: side.travelling(me)], side.heads[to]) for x, side in parts] for to in ranks]
        incoming = [[(side.travelling(by), len(side.heads[me]), x.shape[2]) for x, side in parts] for by in ranks]
        return self._start(outgoing, incoming, parts[0][0].dtype).then(join)

    def to_tokens(self, targets: Sequence[Tensor], *parts: tuple[Tensor, Side]) -> Pending[None]:
        """The adjoint of `to_heads`: adds each part to its target, `[this rank's tokens, all heads, dim]`."""
        me, ranks = self.rank, range(len(self.peers))
        outgoing: list[list[Tensor]] = [[] for _ in ranks]
        for target, (x, side) in zip(targets, parts, strict=True):
            *pieces, shared = x.split([*side.counts, side.shared])
            for to, piece in enumerate(pieces):
                outgoing[to].append(torch.cat([piece, shared]) if side.shared_travel and side.shared else piece)
            if not side.shared_travel:
                _of_heads(target[side.counts[me] :], side.heads[me]).add_(shared)
        sides = [side for _, side in parts]

        def add(received: list[list[Tensor]]) -> None:
            for by, pieces in enumerate(received):
                for target, side, piece in zip(targets, sides, pieces, strict=True):
                    _of_heads(target[: len(piece)], side.heads[by]).add_(piece)

        if len(ranks) == 1:
            return Pending.ready(outgoing).then(add)
        incoming = [[(side.travelling(me), len(side.heads[by]), x.shape[2]) for x, side in parts] for by in ranks]
        return self._start(outgoing, incoming, targets[0].dtype).then(add)

    def _start(
        self, outgoing: list[list[Tensor]], incoming: list[list[tuple[int, int, int]]], dtype: torch.dtype
    ) -> Pending[list[list[Tensor]]]:
        """Packs the pieces for each peer into one flat buffer. This rank's own pieces bypass it."""
        own = outgoing[self.rank]
        outgoing[self.rank], incoming[self.rank] = [], []
        pieces = [piece for for_peer in outgoing for piece in for_peer]
        buffer = own[0].new_empty(sum(piece.numel() for piece in pieces), dtype=dtype)
        for piece, slot in zip(pieces, buffer.split([piece.numel() for piece in pieces]), strict=True):
            slot.view(piece.shape).copy_(piece)

        def unpack(flat: Tensor) -> list[list[Tensor]]:
            slots = iter(flat.split([prod(shape) for shapes in incoming for shape in shapes]))
            return [[next(slots).view(shape) for shape in shapes] or own for shapes in incoming]

        send = [sum(piece.numel() for piece in for_peer) for for_peer in outgoing]
        receive = [sum(map(prod, shapes)) for shapes in incoming]
        return start_all_to_all(buffer, send, receive, self.group, self.peers).then(unpack)


def _of_heads(x: Tensor, heads: range) -> Tensor:
    return x[:, heads.start : heads.stop]
