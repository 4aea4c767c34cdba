"""Checks of the tensors and sizes that the operator, `ops` and the Megatron functions are called with."""

from collections.abc import Sequence
from itertools import pairwise
from numbers import Integral

from torch import Tensor

from sp_train.errors import SequenceParallelError

CuSeqlens = Tensor | Sequence[int]


class ArgumentError(SequenceParallelError, ValueError):
    """A shape, dtype or option is wrong. The message names the argument."""


def require(holds: bool, name: str, value: object, wanted: str) -> None:
    if not holds:
        shown = f"{value.dtype} {list(value.shape)} on {value.device}" if isinstance(value, Tensor) else repr(value)
        raise ArgumentError(f"{name} must be {wanted}. Got {shown[:200]}.")


def is_count(value: object) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool) and int(value) >= 0


def read_cu_seqlens(name: str, value: CuSeqlens | None) -> tuple[int, ...] | None:
    """The cumulative lengths of packed documents, checked and on the host."""
    if value is None:
        return None
    entries = value.tolist() if hasattr(value, "tolist") else value
    counts = isinstance(entries, list | tuple) and len(entries) > 1 and all(map(is_count, entries))
    rising = counts and entries[0] == 0 and all(start <= end for start, end in pairwise(entries))
    require(rising, name, value, "a 1D run of integers that starts at 0 and never falls")
    return tuple(map(int, entries))
