"""All-gather and ring: a shard's queries stay put, and the keys that they see come to them.

The two differ only in the plan: all-gather fetches from every other shard at once, a ring from one at a time. Each
fetch is in flight while the block before it is computed. Fetched keys are dropped after use and fetched again in
backward, where their gradients go straight back to the owner and are summed there (a reduce-scatter).
"""

import torch
from torch import Tensor

from sp_train.comm.groups import Group
from sp_train.comm.transfers import OneAhead, Pending, start_all_to_all
from sp_train.layout.plan import Fetch, Plan
from sp_train.strategies.blocks import BlockAttention, Sum


class ShardAttention:
    """One pass, forward or backward, for one chunk of heads. Making it starts the first fetch."""

    def __init__(self, attention: BlockAttention, plan: Plan, group: Group, q: Tensor, k: Tensor, v: Tensor) -> None:
        self.attention, self.plan, self.group, self.q, self.k, self.v = attention, plan, group, q, k, v
        self.peers = peers = range(plan.head_rank, plan.layout.size, plan.layout.head_degree)
        self.widths = [k.shape[2], v.shape[2]]
        self.fetched = OneAhead(_start_fetch(fetch, k, v, group, peers) for fetch in plan.fetches)

    def forward(self) -> tuple[Tensor, Tensor]:
        result = self.attention.forward(self.q, self.k, self.v, self.plan.local)
        for fetch in self.plan.fetches:
            k, v = next(self.fetched).split(self.widths, dim=2)
            result = self.attention.forward(self.q, k, v, fetch.block, result)
            del k, v  # before the fetch after next is allocated
        return result

    def backward(self, dout: Tensor, out: Tensor, lse: Tensor) -> Pending[tuple[Tensor, Tensor, Tensor]]:
        """`(dq, dk, dv)`, once the last of the other shards' terms has come home."""
        dq = Sum(self.q)
        dk, dv = self.attention.backward(dout, self.q, self.k, self.v, out, lse, self.plan.local, dq)

        def send_home(fetch: Fetch) -> Pending[None]:
            k, v = next(self.fetched).split(self.widths, dim=2)
            grads = self.attention.backward(dout, self.q, k, v, out, lse, fetch.block, dq)
            del k, v  # each buffer goes before the next is made
            packed = torch.cat([grad.value.to(self.k.dtype) for grad in grads], dim=2)
            del grads

            def add(returned: Tensor) -> None:
                for total, term in zip((dk, dv), returned.split(self.widths, dim=2), strict=True):
                    total.add(fetch.send, term)

            return start_all_to_all(packed, fetch.receive_counts, fetch.send_counts, self.group, self.peers).then(add)

        returning: Pending[None] = Pending.ready(None)
        for fetch in self.plan.fetches:
            returning, earlier = send_home(fetch), returning
            earlier.wait()
            del earlier
        return returning.then(lambda _: (dq.value, dk.value, dv.value))


def _start_fetch(fetch: Fetch, k: Tensor, v: Tensor, group: Group, peers: range) -> Pending[Tensor]:
    packed = torch.cat([fetch.send.take(k), fetch.send.take(v)], dim=2)
    return start_all_to_all(packed, fetch.send_counts, fetch.receive_counts, group, peers)
