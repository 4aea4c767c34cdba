"""Checks that all ranks see the folder in which one rank writes for the whole job."""

import time
from pathlib import Path

import torch.distributed as dist

from sp_train.errors import SequenceParallelError

_WAIT_SECONDS = 60  # NFS remembers for that long that a file was missing


def require_shared(path: Path) -> None:
    """Raises on every rank unless all of them see `path`, which rank 0 has made."""
    deadline = time.monotonic() + _WAIT_SECONDS
    while not path.exists() and time.monotonic() < deadline:
        time.sleep(1)
    seen: list = [None] * dist.get_world_size()
    dist.all_gather_object(seen, path.exists())
    if not all(seen):
        raise SequenceParallelError(
            f"Rank {seen.index(False)} does not see what rank 0 writes to {path.parent}, so no checkpoint would be "
            "whole. Choose an --output on a file system that all nodes share."
        )
