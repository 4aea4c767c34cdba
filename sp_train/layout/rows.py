"""A selection of a tensor's rows that is planned on the host and applied on the device."""

import torch
from torch import Tensor


class Rows:
    """An unbroken run is a view and costs nothing. Anything else is an index, copied to the device once."""

    def __init__(self, index: Tensor | range) -> None:
        self._index, self._count = index, len(index)
        start = int(index[0]) if self._count else 0
        unbroken = isinstance(index, range) or self._count < 2 or bool((index.diff() == 1).all())
        self._run = slice(start, start + self._count) if unbroken else None
        self._uploaded: dict[torch.device, Tensor] = {}

    def __len__(self) -> int:
        return self._count

    @property
    def index(self) -> Tensor:
        rows = self._index
        return torch.arange(rows.start, rows.stop, device="cpu") if isinstance(rows, range) else rows

    @property
    def is_run(self) -> bool:
        return self._run is not None

    def is_all(self, rows: int) -> bool:
        return self._run == slice(0, rows)

    def on(self, device: torch.device) -> Tensor:
        if device not in self._uploaded:
            with torch.inference_mode(False):  # a plan made for evaluation may serve training next
                self._uploaded[device] = self.index.to(device, non_blocking=True)
        return self._uploaded[device]

    def take(self, source: Tensor) -> Tensor:
        if self.is_all(source.shape[0]):
            return source
        return source[self._run] if self._run else source.index_select(0, self.on(source.device))

    def spread(self, values: Tensor, rows: int) -> Tensor:
        """The adjoint of `take`: `values` in their places among zeros."""
        if self.is_all(rows):
            return values
        return values.new_zeros(rows, *values.shape[1:]).index_copy_(0, self.on(values.device), values)

    def put(self, target: Tensor, values: Tensor) -> None:
        if self._run:
            target[self._run] = values
        else:
            target.index_copy_(0, self.on(target.device), values.to(target.dtype))

    def add(self, target: Tensor, values: Tensor) -> None:
        if self._run:
            target[self._run].add_(values)
        else:
            target.index_add_(0, self.on(target.device), values.to(target.dtype))
