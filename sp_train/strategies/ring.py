"""Ring attention: a shard's queries stay put, and the keys come to them block by block. All-gather is one such step.

Each block is in flight while the one before it is computed. It is dropped after use, and fetched again in backward.
"""

import torch
from torch import Tensor

from sp_train.comm.groups import Group
from sp_train.comm.transfers import (
    Pending,
    start_all_gather,
    start_all_to_all,
    start_reduce_scatter,
    start_send_receive,
)
from sp_train.kernels.shapes import precise
from sp_train.layout.plan import Fetch, Plan
from sp_train.layout.routes import Route
from sp_train.layout.rows import Rows
from sp_train.profiling import stage
from sp_train.strategies.blocks import BlockAttention, Sum


def ring_forward(
    attention: BlockAttention, plan: Plan, group: Group, q: Tensor, k: Tensor, v: Tensor
) -> tuple[Tensor, Tensor]:
    """`(out, lse)` of this shard's queries over all shards' keys, for one chunk of heads."""
    exchange, result = _KVExchange(plan, group, k, v), None
    for step, block in enumerate(plan.blocks):
        arriving = exchange.start_fetch(step)
        result = attention.forward(q, k, v, block, result)
        k, v = arriving.wait()
    assert result is not None
    return result


def ring_backward(
    attention: BlockAttention,
    plan: Plan,
    group: Group,
    dout: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    lse: Tensor,
) -> tuple[Tensor, Tensor, Tensor]:
    """`(dq, dk, dv)` of this shard's rows. A block's dK and dV go to their owner while the next block is computed."""
    exchange, dq = _KVExchange(plan, group, k, v), Sum(q)
    for step, block in enumerate(plan.blocks):
        arriving = exchange.start_fetch(step)
        grads = attention.backward(dout, q, k, v, out, lse, block, dq)
        exchange.start_reduce(step, *grads)
        del grads  # before the next block's are made
        k, v = arriving.wait()
    return dq.value, *exchange.finish_reduce()


class _KVExchange:
    """Moves keys to their readers, and their gradients back, by the plan's route. K and V share one buffer."""

    def __init__(self, plan: Plan, group: Group, k: Tensor, v: Tensor) -> None:
        self.plan, self.group, self.k, self.v = plan, group, k, v
        self.widths = [k.shape[2], v.shape[2]]
        self.peers = range(plan.head_rank, plan.layout.size, plan.layout.head_degree)
        self._latest = k  # the buffer that arrived last
        self._sums = Sum(k), Sum(v)
        self._returning: tuple[Rows, Pending[Tensor]] | None = None

    def start_fetch(self, step: int) -> Pending[tuple[Tensor, Tensor]]:
        """Starts on the k and v of the block after this step's."""
        if step == len(self.plan.fetches):
            return Pending.ready((self.k, self.v))
        fetch = self.plan.fetches[step]
        with stage("exchange"):
            if fetch.send is None:
                packed = self._latest
            else:
                packed = torch.cat([fetch.send.take(self.k), fetch.send.take(self.v)], dim=2)
            return self._start_forward(fetch, packed).then(self._unpack)

    def start_reduce(self, step: int, dk: Sum, dv: Sum) -> None:
        """Sends the gradients of this step's block towards its owner, once those of the step before have arrived."""
        if step == 0:
            self._sums = dk, dv
            return
        fetch = self.plan.fetches[step - 1]
        summed_on_the_way = self.plan.route in (Route.NEIGHBOURS, Route.ALL_GATHER)
        dtype = precise(self.k.dtype) if summed_on_the_way else self.k.dtype
        with stage("exchange"):
            packed = torch.cat([dk.value.to(dtype), dv.value.to(dtype)], dim=2)
            if fetch.send is None:  # the neighbour has sent what the earlier readers of this same block summed up
                assert self._returning is not None
                rows, earlier = self._returning
                packed += earlier.wait()
            else:
                rows = fetch.send
                self._add_returned()
            self._returning = rows, self._start_backward(step, packed, len(rows))

    def finish_reduce(self) -> tuple[Tensor, Tensor]:
        """`(dk, dv)` of this shard's own keys, summed over all readers."""
        self._add_returned()
        return self._sums[0].value, self._sums[1].value

    def _start_forward(self, fetch: Fetch, packed: Tensor) -> Pending[Tensor]:
        if fetch.split_sizes:
            return start_all_to_all(packed, *fetch.split_sizes, self.group, self.peers)
        if fetch.distance:
            return self._start_shift(packed, fetch.distance, len(fetch.block.keys))
        padding = len(fetch.block.keys) // len(self.peers) - len(packed)
        return start_all_gather(torch.nn.functional.pad(packed, (0, 0, 0, 0, 0, padding)), self.group)

    def _start_backward(self, step: int, packed: Tensor, own: int) -> Pending[Tensor]:
        fetch, later = self.plan.fetches[step - 1], self.plan.fetches[step:]
        if fetch.split_sizes:
            return start_all_to_all(packed, *fetch.split_sizes[::-1], self.group, self.peers)
        if self.plan.route is Route.NEIGHBOURS:  # the sums follow their keys round the ring, and end at the owner
            return self._start_shift(packed, 1, len(later[0].block.keys) if later else own)
        if fetch.distance:
            return self._start_shift(packed, -fetch.distance, own)
        return start_reduce_scatter(packed, self.group).then(lambda padded: padded[:own])

    def _start_shift(self, packed: Tensor, distance: int, count: int) -> Pending[Tensor]:
        shard, shards = self.plan.shard, len(self.peers)
        target, source = self.peers[(shard + distance) % shards], self.peers[(shard - distance) % shards]
        return start_send_receive(packed, target, count, source, self.group)

    def _unpack(self, packed: Tensor) -> tuple[Tensor, Tensor]:
        self._latest = packed
        k, v = packed.split(self.widths, dim=2)
        return k, v

    def _add_returned(self) -> None:
        if self._returning is not None:
            rows, returning = self._returning
            self._returning = None
            for total, term in zip(self._sums, returning.wait().split(self.widths, dim=2), strict=True):
                total.add(rows, term)
