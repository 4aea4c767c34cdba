"""Work that may fail on some ranks only. Its error is raised on all of them, so that none is left waiting."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from typing import Any, NamedTuple, TypeVar

import torch.distributed as dist

from sp_train.errors import SequenceParallelError

T = TypeVar("T")


class _Outcome(NamedTuple):
    result: Any = None
    error: SequenceParallelError | None = None


def on_every_rank(work: Callable[[], T], ranks: dist.ProcessGroup | None = None) -> list[T]:
    """What `work` returns on each of the `ranks`, by default the whole job. If it raises on any, this raises on all."""
    if not dist.is_initialized():
        return [work()]
    cause = None
    try:
        outcome = _Outcome(work())
    except Exception as error:
        cause, outcome = error, _failure(error)
    outcomes = [outcome] * dist.get_world_size(ranks)
    dist.all_gather_object(outcomes, outcome, ranks)
    failures = {rank: error for rank, (_, error) in enumerate(outcomes) if error}
    if not failures:
        return [result for result, _ in outcomes]
    rank, first = next(iter(failures.items()))
    if len(failures) < len(outcomes):
        first = type(first)(f"On rank {dist.get_global_rank(ranks, rank) if ranks else rank}: {first}")
    raise first from _unless_reported(cause)


def on_first_rank(work: Callable[[], T], ranks: dist.ProcessGroup | None = None) -> T:
    """Runs `work` on the first of the `ranks`, in a thread. Returns its result, or raises its error, on all of them.

    That rank reports every second, so work of any length outlasts the collective timeout, and a death still doesn't.
    """
    if not dist.is_initialized():
        return work()
    cause = None
    with ThreadPoolExecutor(1) as pool:
        future = pool.submit(work) if dist.get_rank(ranks) == 0 else None
        message: list[_Outcome | None] = [None]
        while message[0] is None:
            if future is not None and wait([future], timeout=1).done:
                cause = future.exception()
                message[0] = _failure(cause) if cause else _Outcome(future.result())
            dist.broadcast_object_list(message, group=ranks, group_src=0)
    result, error = message[0]
    if error:
        raise error from _unless_reported(cause)
    return result


def _failure(error: BaseException) -> _Outcome:
    """Another library's error may not survive pickling, so it travels as text."""
    if isinstance(error, SequenceParallelError):
        return _Outcome(error=error)
    return _Outcome(error=SequenceParallelError(f"{type(error).__name__}: {error}"))


def _unless_reported(cause: BaseException | None) -> BaseException | None:
    return cause.__cause__ if isinstance(cause, SequenceParallelError) else cause
