"""Adds up the work and the memory of the operators that run on the `meta` device."""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sp_train.planning.meters import LiveTensors
from sp_train.planning.rehearsal.work import Work, operator_work

# Operators with a cost of their own, by name: (the meter, the arguments by name) -> their work.
SPECIAL_OPERATORS: dict[str, Callable[["Meter", dict[str, Any]], Work]] = {}
_WAITING_TAGS = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


class CallSize(NamedTuple):
    """Of a call that a strategy makes to its kernel. The kernel may make several launches of it."""

    backward: bool
    queries: int
    keys: int
    heads: int
    segments: int


class Meter(LiveTensors):
    """`work` only grows, so take the difference of two readings."""

    def __init__(self) -> None:
        super().__init__()
        self.work = Work()
        self.bytes_by_operator: Counter[str] = Counter()
        self.calls: Counter[CallSize] = Counter()
        self.cudnn_plans: set[tuple] = set()
        self._times = 1

    def add(self, work: Work, name: str = "") -> None:
        self.work = self.work.plus(work, self._times)
        self.bytes_by_operator[name] += int(work.bytes * self._times)

    @contextmanager
    def repeated(self, times: int) -> Iterator[None]:
        """What runs inside stands for so many like it."""
        before, self._times = self._times, self._times * times
        try:
            yield
        finally:
            self._times = before

    def paused(self) -> AbstractContextManager[None]:
        """What runs inside takes neither time nor memory."""
        return self.repeated(0)

    def made(self, tensors: list[Tensor]) -> None:
        if self._times:
            super().made(tensors)

    def count(
        self, operator: Any, args: tuple, kwargs: dict[str, Any], inputs: list[Tensor], outputs: list[Tensor]
    ) -> None:
        name = name_of(operator)
        hosts = [x for x in inputs if not x.is_meta and x.ndim]
        if name in ("_to_copy", "copy_") and not all(x.is_meta for x in inputs + outputs):
            blocking = not (kwargs.get("non_blocking") or args[2:] == (True,))
            self.add(Work(uploads=outputs[0].is_meta, waits=blocking))
            return
        if hosts or _reads_back(operator, kwargs, inputs):
            self.add(Work(uploads=len(hosts), waits=1))
        if special := SPECIAL_OPERATORS.get(name):
            given = dict(zip((argument.name for argument in operator._schema.arguments), args, strict=False))
            self.add(special(self, given | kwargs), name)
        else:
            self.add(operator_work(name, args, inputs[:-1] if "out" in kwargs else inputs, outputs), name)


def name_of(operator: Any) -> str:
    """Without its namespace and overload."""
    return operator._schema.name.partition("::")[2]


def _reads_back(operator: Any, kwargs: dict[str, Any], inputs: list[Tensor]) -> bool:
    """Whether the host needs a value from the device, to return it or to know the result's shape."""
    if operator in (torch.ops.aten.index.Tensor, torch.ops.aten.index_put_.default):
        return any(x.dtype == torch.bool for x in inputs[1:])
    return not _WAITING_TAGS.isdisjoint(operator.tags) and kwargs.get("output_size") is None
