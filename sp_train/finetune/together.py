"""File work that one rank does for the whole job, in a folder that all ranks see."""

import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path
from typing import TypeVar

import torch.distributed as dist

from sp_train.errors import SequenceParallelError

T = TypeVar("T")
_PATIENCE = 60  # seconds; NFS remembers for that long that a file was missing


def on_first_rank(work: Callable[[], T]) -> T:
    """Runs `work` on rank 0, and returns its result or raises its error on every rank.

    Rank 0 reports every second, so work of any length outlasts the collective timeout, and a death still doesn't.
    """
    with ThreadPoolExecutor(1) as pool:
        future = pool.submit(work) if dist.get_rank() == 0 else None
        message: list = [None]
        while message[0] is None:
            if future is not None and wait([future], timeout=1).done:
                error = future.exception()
                message[0] = (None, _portable(error)) if error else (future.result(), None)
            dist.broadcast_object_list(message, src=0)
    result, failure = message[0]
    if failure is not None:
        raise failure from (future.exception() if future and future.exception() is not failure else None)
    return result


def require_shared(path: Path) -> None:
    """Raises on every rank unless all of them see `path`, which rank 0 has made."""
    deadline = time.monotonic() + _PATIENCE
    while not path.exists() and time.monotonic() < deadline:
        time.sleep(1)
    seen: list = [None] * dist.get_world_size()
    dist.all_gather_object(seen, path.exists())
    if not all(seen):
        raise SequenceParallelError(
            f"Rank {seen.index(False)} does not see what rank 0 writes to {path.parent}, so no checkpoint would be "
            "whole. Choose an --output on a file system that all nodes share."
        )


def _portable(error: BaseException) -> SequenceParallelError:
    if isinstance(error, SequenceParallelError):
        return error
    return SequenceParallelError(f"Rank 0 failed with {type(error).__name__}: {error}")
