"""Threads that stand in for ranks, apart from the job: a model that fails on one can make no real rank wait."""

import logging
import random
import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from queue import SimpleQueue
from typing import Any, TypeVar

import torch
import transformers.integrations.deepspeed as zero3_loading
from torch import Tensor
from transformers.utils.logging import warning_once

from sp_train.comm.device import current_device
from sp_train.comm.groups import Group
from sp_train.integrations.patching import shadowed

T = TypeVar("T")


class _PeerGoneError(RuntimeError):
    def __str__(self) -> str:
        return "the ranks did not make the same collective calls"


class _Wire:
    """As much of a process group as sp_train uses. Sending never blocks, and a rank that ends says so."""

    def __init__(self, rank: int, queues: Sequence[Sequence[SimpleQueue]]) -> None:
        self.outgoing, self.incoming = queues[rank], [row[rank] for row in queues]

    def _exchange(self, parts: Sequence[Tensor]) -> list[Tensor]:
        for queue, part in zip(self.outgoing, parts, strict=True):
            queue.put(part.detach().clone())
        received = [queue.get() for queue in self.incoming]
        if any(part is None for part in received):
            for queue in self.incoming:  # a `finally` block may try again
                queue.put(None)
            raise _PeerGoneError
        return received

    def all_to_all_single(self, result: Tensor, rows: Tensor, receive: list[int], send: list[int], _: Any) -> "_Wire":
        result.copy_(torch.cat(self._exchange(rows.split(send))))
        return self

    def all_gather_single(self, result: Tensor, rows: Tensor, _: Any) -> "_Wire":
        result.copy_(torch.cat(self._exchange([rows] * len(self.outgoing))))
        return self

    def reduce_scatter_single(self, result: Tensor, rows: Tensor, _: Any) -> "_Wire":
        result.copy_(torch.stack(self._exchange(rows.tensor_split(len(self.outgoing)))).sum(0))
        return self

    # Their names in older releases of torch.
    alltoall_base, _allgather_base, _reduce_scatter_base = all_to_all_single, all_gather_single, reduce_scatter_single

    def allreduce(self, tensors: list[Tensor], _: Any) -> "_Wire":
        tensors[0].copy_(torch.stack(self._exchange(tensors * len(self.outgoing))).sum(0))
        return self

    def wait(self) -> None:
        pass

    def close(self) -> None:
        for queue in self.outgoing:
            queue.put(None)


def simulate(size: int, function: Callable[[Group], T]) -> list[T]:
    """Each rank's result. A new thread knows nothing of the caller's no_grad, autocast or default device."""
    queues: list[list[SimpleQueue]] = [[SimpleQueue() for _ in range(size)] for _ in range(size)]
    device = current_device()

    def run(rank: int) -> T:
        wire: Any = _Wire(rank, queues)
        try:
            if device.type != "cpu":  # or this thread would wake device 0
                torch.accelerator.set_device_index(device)
            return function(Group(wire, rank, (0,) * size))
        finally:
            wire.close()

    with ThreadPoolExecutor(size) as pool:
        futures = [pool.submit(run, rank) for rank in range(size)]
    if errors := [error for future in futures if (error := future.exception())]:
        raise min(errors, key=lambda error: isinstance(error, _PeerGoneError))
    return [future.result() for future in futures]


@contextmanager
def apart_from_the_job() -> Iterator[None]:
    """Models are built whole and in fp32, nothing is logged, and the random generators are put back afterwards."""
    with ExitStack() as undo:
        undo.enter_context(torch.random.fork_rng(devices=[]))
        undo.callback(random.setstate, random.getstate())
        if numpy := sys.modules.get("numpy"):
            undo.callback(numpy.random.set_state, numpy.random.get_state())

        undo.enter_context(shadowed(zero3_loading, "_hf_deepspeed_config_weak_ref", None))
        if partitioning := sys.modules.get("deepspeed.runtime.zero.partition_parameters"):
            partitioning.shutdown_init_context()
            undo.callback(partitioning.restore_init_context)
        undo.callback(torch.set_default_dtype, torch.get_default_dtype())
        torch.set_default_dtype(torch.float32)
        # set_float32_matmul_precision("medium") lets a CPU multiply in bf16.
        matmul = torch.backends.mkldnn.matmul  # type: ignore[attr-defined]
        undo.callback(setattr, matmul, "fp32_precision", matmul.fp32_precision)
        matmul.fp32_precision = "ieee"

        undo.enter_context(warnings.catch_warnings(action="ignore"))
        undo.callback(warning_once.cache_clear)  # the real model's warnings are yet to be given
        undo.callback(logging.disable, logging.root.manager.disable)
        logging.disable(logging.WARNING)
        yield
