"""The all-to-all of Ulysses: from `[own tokens, all heads, ...]` to `[all tokens, own heads, ...]`, and back.

Several tensors of one dtype share one collective. Tokens and heads need not divide. A head may go to several ranks,
as a KV head does, and is then summed on the way back.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from math import prod
from typing import Any

import torch
from torch import Tensor

from sp_train.comm.groups import Group
from sp_train.comm.transfers import Pending, start_all_to_all
from sp_train.profiling import stage


@dataclass(frozen=True)
class Splits:
    """How one tensor is spread over the ranks, before and after the all-to-all."""

    tokens: Sequence[int]  # that each rank holds before
    heads: Sequence[range]  # that each rank holds after
    shared: int = 0  # tokens that every rank holds, behind its own
    # Shared inputs are only sliced. But every rank needs all heads of a shared output, and has a gradient for them.
    shared_travel: bool = False

    def travelling(self, rank: int) -> int:
        return self.tokens[rank] + self.shared * self.shared_travel


Parts = Sequence[tuple[Tensor, Splits]]


def tokens_to_heads(parts: Parts, group: Group) -> list[Tensor]:
    """Each `[own tokens, all heads, ...]` as `[all tokens in rank order, own heads, ...]`. It is differentiable."""
    tensors, splits = zip(*parts, strict=True)
    return list(tensors if group.size == 1 else _ToHeads.apply(splits, group, *tensors))


def heads_to_tokens(parts: Parts, group: Group) -> list[Tensor]:
    """The adjoint of `tokens_to_heads`, and its inverse where no two ranks share a head. It is differentiable."""
    tensors, splits = zip(*parts, strict=True)
    return list(tensors if group.size == 1 else _ToTokens.apply(splits, group, *tensors))


def start_to_heads(parts: Parts, group: Group, peers: range) -> Pending[list[Tensor]]:
    """Starts `tokens_to_heads` among `peers`, outside autograd. All ranks of the group call it, with their own."""
    me, ranks = peers.index(group.rank), range(len(peers))
    if len(peers) == 1:
        return Pending.ready([_of_heads(x, splits.heads[me]) for x, splits in parts])

    def join(received: list[list[Tensor]]) -> list[Tensor]:
        joined = []
        for (x, splits), pieces in zip(parts, zip(*received, strict=True), strict=True):
            if splits.shared_travel and splits.shared:
                shared = torch.stack([piece[-splits.shared :] for piece in pieces]).sum(0)
                pieces = tuple(piece[: -splits.shared] for piece in pieces)
            else:
                shared = _of_heads(x[splits.tokens[me] :], splits.heads[me])
            joined.append(torch.cat([*pieces, shared]))
        return joined

    sent = [(x[: splits.travelling(me)], splits.heads) for x, splits in parts]
    outgoing = [[_of_heads(x, heads[peer]) for x, heads in sent] for peer in ranks]
    incoming = [[(s.travelling(peer), len(s.heads[me]), *x.shape[2:]) for x, s in parts] for peer in ranks]
    return _start(outgoing, incoming, parts[0][0].dtype, group, peers).then(
        lambda received: join([pieces or outgoing[me] for pieces in received])
    )


def start_to_tokens(
    parts: Parts, totals: Sequence[Tensor], group: Group, peers: range, sums: Sequence[bool] | None = None
) -> Pending[None]:
    """Starts `heads_to_tokens`, which adds each part to its total. They travel in the first total's dtype.

    Where `sums` is false, each place of the total gets one term, which is written over what is there.
    """
    me, ranks = peers.index(group.rank), range(len(peers))
    all_splits = [splits for _, splits in parts]
    writes = [Tensor.add_ if summed else Tensor.copy_ for summed in sums or [True] * len(parts)]

    def add(peer: int, pieces: list[Tensor]) -> None:
        for write, total, splits, piece in zip(writes, totals, all_splits, pieces, strict=True):
            write(_of_heads(total[: len(piece)], splits.heads[peer]), piece)

    def add_received(received: list[list[Tensor]]) -> None:
        for peer in ranks:
            if peer != me:
                add(peer, received[peer])

    outgoing: list[list[Tensor]] = [[] for _ in ranks]
    for total, (x, splits) in zip(totals, parts, strict=True):
        *pieces, shared = x.split([*splits.tokens, splits.shared])
        if splits.shared and splits.shared_travel:
            pieces = [torch.cat([piece, shared]) for piece in pieces]
        elif splits.shared:
            _of_heads(total[splits.tokens[me] :], splits.heads[me]).add_(shared)
        for peer, piece in enumerate(pieces):
            outgoing[peer].append(piece)
    pending: Pending[None] = Pending.ready(None)
    if len(peers) > 1:
        incoming = [[(s.travelling(me), len(s.heads[peer]), *x.shape[2:]) for x, s in parts] for peer in ranks]
        pending = _start(outgoing, incoming, totals[0].dtype, group, peers).then(add_received)
    add(me, outgoing[me])  # now, so that the caller can free the parts
    return pending


def _start(
    outgoing: list[list[Tensor]], incoming: list[list[tuple[int, ...]]], dtype: torch.dtype, group: Group, peers: range
) -> Pending[list[list[Tensor]]]:
    """Sends each other peer its pieces in one flat buffer. Returns each peer's pieces, and none for this rank."""
    me, device = peers.index(group.rank), outgoing[0][0].device
    outgoing, incoming = [*outgoing[:me], [], *outgoing[me + 1 :]], [*incoming[:me], [], *incoming[me + 1 :]]

    def unpack(flat: Tensor) -> list[list[Tensor]]:
        views = iter(flat.split([prod(shape) for shapes in incoming for shape in shapes]))
        return [[next(views).view(shape) for shape in shapes] for shapes in incoming]

    with stage("exchange"):
        pieces = [piece for for_peer in outgoing for piece in for_peer]
        sizes = [piece.numel() for piece in pieces]
        buffer = torch.empty(sum(sizes), dtype=dtype, device=device)
        for piece, place in zip(pieces, buffer.split(sizes), strict=True):
            place.view(piece.shape).copy_(piece)
        send = [sum(piece.numel() for piece in for_peer) for for_peer in outgoing]
        receive = [sum(map(prod, shapes)) for shapes in incoming]
        return start_all_to_all(buffer, send, receive, group, peers).then(unpack)


def _of_heads(x: Tensor, heads: range) -> Tensor:
    return x[:, heads.start : heads.stop]


class _ToHeads(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, splits: Sequence[Splits], group: Group, *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.way_back = splits, group
        return tuple(start_to_heads(list(zip(tensors, splits, strict=True)), group, range(group.size)).wait())

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, *_ToTokens.apply(*ctx.way_back, *grads)


class _ToTokens(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, splits: Sequence[Splits], group: Group, *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.way_back = splits, group
        parts = list(zip(tensors, splits, strict=True))
        totals = [
            x.new_zeros(s.tokens[group.rank] + s.shared, max(heads.stop for heads in s.heads), *x.shape[2:])
            for x, s in parts
        ]
        start_to_tokens(parts, totals, group, range(group.size)).wait()
        return tuple(totals)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, *_ToHeads.apply(*ctx.way_back, *grads)
