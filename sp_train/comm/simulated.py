"""A process group inside one process. Its other ranks are threads under `verify`, and absent in a rehearsal."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from sp_train.comm.groups import Group

Exchange = Callable[[Sequence[Tensor]], list[Tensor]]  # a part for each rank -> a part from each rank


@dataclass
class _Transfer:
    sent: Tensor | None  # a back end holds on to it until it is waited for

    def wait(self) -> None:
        self.sent = None


class SimulatedGroup:
    """As much of a process group as sp_train uses. It counts the bytes that this rank receives.

    With no `exchange`, nothing is sent: the other ranks repeat this one's integers, and answer floats with noise.
    """

    def __init__(self, rank: int, nodes: Sequence[int], exchange: Exchange | None = None) -> None:
        self._rank, self._nodes, self._exchange = rank, tuple(nodes), exchange
        self.inside_node = self.between_nodes = 0.0

    @property
    def group(self) -> Group:
        handle: Any = self
        return Group(handle, self._rank, self._nodes)

    def rank(self) -> int:
        return self._rank

    def size(self) -> int:
        return len(self._nodes)

    def all_to_all_single(self, result: Tensor, rows: Tensor, receive: list[int], send: list[int], _: Any) -> _Transfer:
        for peer, count in enumerate(receive):
            self._count(peer, result[:count].nbytes)
        if self._exchange is None:
            return _made_up(result, rows)
        result.copy_(torch.cat(self._exchange(rows.split(send))))
        return _Transfer(rows)

    def all_gather_single(self, result: Tensor, own: Tensor, _: Any) -> _Transfer:
        self._count_ring(own.nbytes)
        if self._exchange is None:
            return _made_up(result.view(self.size(), *own.shape), own)
        result.copy_(torch.cat(self._exchange([own] * self.size())))
        return _Transfer(own)

    def reduce_scatter_single(self, result: Tensor, terms: Tensor, _: Any) -> _Transfer:
        self._count_ring(result.nbytes)
        if self._exchange is None:
            return _made_up(result, terms[: len(result)])
        result.copy_(torch.stack(self._exchange(terms.tensor_split(self.size()))).sum(0))
        return _Transfer(terms)

    def allreduce(self, tensors: list[Tensor], _: Any) -> _Transfer:
        self._count_ring(2 * tensors[0].nbytes / self.size())
        if self._exchange is not None:
            tensors[0].copy_(torch.stack(self._exchange(tensors * self.size())).sum(0))
        return _Transfer(tensors[0])

    # Their names in older releases of torch.
    alltoall_base, _allgather_base, _reduce_scatter_base = all_to_all_single, all_gather_single, reduce_scatter_single

    def _count(self, peer: int, size: float) -> None:
        if self._nodes[peer] != self._nodes[self._rank]:
            self.between_nodes += size
        elif peer != self._rank:
            self.inside_node += size

    def _count_ring(self, share: float) -> None:
        """Every other rank's `share` arrives. It enters a node once, and the node's ranks take equal parts of that."""
        neighbours = self._nodes.count(self._nodes[self._rank])
        entering = share * (self.size() - neighbours) / neighbours
        self.between_nodes += entering
        self.inside_node += share * (self.size() - 1) - entering


def _made_up(result: Tensor, own: Tensor) -> _Transfer:
    if result.is_floating_point():
        result.normal_()  # a GPU multiplies zeros faster, and a router would send them all to one expert
    else:
        result.copy_(own)
    return _Transfer(own)
