"""Counts the bytes of live tensors, by watching PyTorch's dispatcher. It does not depend on an allocator."""

import threading
import weakref
from collections import Counter
from collections.abc import Iterable
from typing import Any

from torch import Tensor, UntypedStorage
from torch.utils._python_dispatch import TorchDispatchMode


class LiveTensors(TorchDispatchMode):
    """Follows each storage from the operator that makes it until it is freed. An operator's own scratch is unseen.

    `live` and `peak` are bytes by device type. The profiler's allocation events would not do: they miss the buffers
    that gloo's threads free.
    """

    def __init__(self) -> None:
        super().__init__()
        self.live: Counter[str] = Counter()
        self.peak: Counter[str] = Counter()
        self._followed: dict[int, weakref.ref] = {}
        self._lock = threading.RLock()

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # nothing is compiled under it, and the guard costs as much as the counting

    def restart(self) -> Counter[str]:
        """Lowers the peak to what is alive now, and returns that."""
        self.peak = self.live.copy()
        return self.live.copy()

    def touch(self, device_type: str, size: float) -> None:
        """Counts scratch that is freed again at once."""
        self.peak[device_type] = max(self.peak[device_type], self.live[device_type] + int(size))

    def run(self, operator: Any, args: tuple, kwargs: dict[str, Any], inputs: list[Tensor]) -> Any:
        return operator(*args, **kwargs)

    def __torch_dispatch__(self, func: Any, types: Any, args: tuple = (), kwargs: dict[str, Any] | None = None) -> Any:
        kwargs = kwargs or {}
        if func.is_view:
            return func(*args, **kwargs)
        inputs = tensors_in((*args, *kwargs.values()))
        result = self.run(func, args, kwargs, inputs)
        self.made(new_among(tensors_in([result]), inputs))
        return result

    def made(self, tensors: list[Tensor]) -> None:
        for x in tensors:
            self.follow(x.untyped_storage())

    def follow(self, storage: UntypedStorage) -> None:
        key, kind, size = id(storage), storage.device.type, storage.nbytes()

        def forget(_: weakref.ref) -> None:
            with self._lock:
                del self._followed[key]
                self.live[kind] -= size

        with self._lock:
            if key not in self._followed:
                self._followed[key] = weakref.ref(storage, forget)
                self.live[kind] += size
                self.peak[kind] = max(self.peak[kind], self.live[kind])


def new_among(outputs: list[Tensor], inputs: list[Tensor]) -> list[Tensor]:
    """The outputs that share no input's storage."""
    given = {id(x.untyped_storage()) for x in inputs}
    return [x for x in outputs if id(x.untyped_storage()) not in given]


def tensors_in(values: Iterable[Any]) -> list[Tensor]:
    """Those among an operator's arguments or results, which nest in lists and tuples only."""
    found = []
    for value in values:
        if isinstance(value, Tensor):
            found.append(value)
        elif isinstance(value, list | tuple):
            found += tensors_in(value)
    return found
