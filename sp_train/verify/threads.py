"""Threads that stand in for ranks, apart from the job: a model that fails on one can make no real rank wait.

They take turns, from one collective to the next. Two threads that read torch's generator at once can deadlock.
"""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from queue import SimpleQueue
from threading import Lock
from typing import TypeVar

import torch
from torch import Tensor

from sp_train.comm.device import current_device
from sp_train.comm.groups import Group
from sp_train.comm.simulated import SimulatedGroup

T = TypeVar("T")


class _PeerGoneError(RuntimeError):
    def __str__(self) -> str:
        return "the ranks did not make the same collective calls"


class _Wire:
    """One thread's queues to and from the others. Sending never blocks, and a rank that ends says so."""

    def __init__(self, rank: int, queues: Sequence[Sequence[SimpleQueue]], turn: Lock) -> None:
        self.outgoing, self.incoming, self._turn = queues[rank], [row[rank] for row in queues], turn

    def exchange(self, parts: Sequence[Tensor]) -> list[Tensor]:
        for queue, part in zip(self.outgoing, parts, strict=True):
            queue.put(part.detach().clone())
        self._turn.release()
        received = [queue.get() for queue in self.incoming]
        self._turn.acquire()
        if any(part is None for part in received):
            for queue in self.incoming:  # a `finally` block may try again
                queue.put(None)
            raise _PeerGoneError
        return received

    def close(self) -> None:
        for queue in self.outgoing:
            queue.put(None)


def simulate(size: int, function: Callable[[Group], T]) -> list[T]:
    """Each rank's result. A new thread knows nothing of the caller's no_grad, autocast or default device."""
    queues: list[list[SimpleQueue]] = [[SimpleQueue() for _ in range(size)] for _ in range(size)]
    device, turn = current_device(), Lock()

    def run(rank: int) -> T:
        wire = _Wire(rank, queues, turn)
        try:
            if device.type != "cpu":  # or this thread would wake device 0
                torch.accelerator.set_device_index(device)
            with turn:
                return function(SimulatedGroup(rank, [0] * size, wire.exchange).group)
        finally:
            wire.close()

    with ThreadPoolExecutor(size) as pool:
        futures = [pool.submit(run, rank) for rank in range(size)]
    if errors := [error for future in futures if (error := future.exception())]:
        raise min(errors, key=lambda error: isinstance(error, _PeerGoneError))
    return [future.result() for future in futures]
