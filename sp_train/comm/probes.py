"""Each collective that a training job relies on, run on values whose right result every rank can work out."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from sp_train.comm import collectives
from sp_train.comm.device import current_device, synchronize
from sp_train.comm.groups import Group
from sp_train.comm.transfers import start_all_gather, start_reduce_scatter, start_send_receive


class Probe(NamedTuple):
    run: Callable[[], Tensor]
    expected: Tensor
    sent: int = 0  # bytes that leave this rank under an ideal algorithm; 0 where speed is of no interest

    def is_right(self) -> bool:
        return torch.equal(self.run().to(self.expected.device), self.expected)

    def bandwidth(self, repeats: int = 5) -> float:
        """Bytes sent per second."""
        synchronize()
        start = time.perf_counter()
        for _ in range(repeats):
            self.run()
        synchronize()
        return self.sent * repeats / (time.perf_counter() - start)


@dataclass(frozen=True)
class Probes:
    """All values are whole numbers below 256, and so are exact in bf16."""

    group: Group
    dtype: torch.dtype
    block: int  # elements that one rank sends to one other

    def all(self) -> dict[str, Callable[[], Probe]]:
        return {
            "all-to-all": lambda: self._all_to_all(lambda source, target: self.block),
            "all-to-all, uneven": lambda: self._all_to_all(lambda source, target: (source + target) % 3 * self.block),
            # The first rank's two buffers are empty, which older releases of HCCL refuse.
            "all-to-all, empty": lambda: self._all_to_all(lambda source, target: source * target)._replace(sent=0),
            "ring step": self._ring_step,
            "all-gather": self._all_gather,
            "reduce-scatter": self._reduce_scatter,
            "all-reduce": lambda: self._all_reduce(self.dtype),
            "all-reduce, float32": lambda: self._all_reduce(torch.float32),
            "broadcast": self._broadcast,
            "lengths, int64": self._integers,
        }

    def _all_to_all(self, count: Callable[[int, int], int]) -> Probe:
        me, ranks = self.group.rank, range(self.group.size)
        send, receive = [count(me, rank) for rank in ranks], [count(rank, me) for rank in ranks]
        mine = torch.cat([self._message(me, rank, send[rank]) for rank in ranks])
        expected = torch.cat([self._message(rank, me, receive[rank]) for rank in ranks])
        sent = (sum(send) - send[me]) * self.dtype.itemsize
        return Probe(lambda: collectives.all_to_all(mine, send, receive, self.group), expected, sent)

    def _ring_step(self) -> Probe:
        me, size = self.group.rank, self.group.size
        before, after, count = (me - 1) % size, (me + 1) % size, self.block * size
        mine, expected = self._message(me, after, count), self._message(before, me, count)
        return Probe(lambda: start_send_receive(mine, after, count, before, self.group).wait(), expected, mine.nbytes)

    def _all_gather(self) -> Probe:
        mine = self._message(self.group.rank, 0, self.block)
        expected = torch.cat([self._message(rank, 0, self.block) for rank in range(self.group.size)])
        return Probe(lambda: start_all_gather(mine, self.group).wait(), expected, self._to_others)

    def _reduce_scatter(self) -> Probe:
        term, total = self._terms(self.dtype)
        expected = total.chunk(self.group.size)[self.group.rank]
        return Probe(lambda: start_reduce_scatter(term, self.group).wait(), expected, self._to_others)

    def _all_reduce(self, dtype: torch.dtype) -> Probe:
        term, total = self._terms(dtype)
        sent = 2 * (self.group.size - 1) * self.block * dtype.itemsize
        return Probe(lambda: collectives.all_reduce(term, self.group), total, sent)

    def _broadcast(self) -> Probe:
        buffer = self._message(self.group.rank, 0, self.block)

        def run() -> Tensor:
            dist.broadcast(buffer, group=self.group.handle, group_src=0)
            return buffer

        return Probe(run, self._message(0, 0, self.block), buffer.nbytes)

    def _integers(self) -> Probe:
        expected = torch.tensor([[rank, 2**40 + rank] for rank in range(self.group.size)])
        mine = expected[self.group.rank].tolist()
        return Probe(lambda: torch.tensor(collectives.gather_integers(mine, self.group)), expected)

    @property
    def _to_others(self) -> int:
        return (self.group.size - 1) * self.block * self.dtype.itemsize

    def _message(self, source: int, target: int, count: int) -> Tensor:
        places = torch.arange(count, dtype=torch.int32, device=current_device())
        return ((places + 7 * source + 3 * target) % 251).to(self.dtype)

    def _terms(self, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        """This rank's term and the sum of all. Two ranks add to each place, so the sum is small in any group."""
        me, size = self.group.rank, self.group.size
        places = torch.arange(self.block * size, dtype=torch.int32, device=current_device())
        first, second = places % 101 + 1, places % 103 + 1
        term = first * (places % size == me) + second * ((places + 1) % size == me)
        return term.to(dtype), (first + second).to(dtype)
