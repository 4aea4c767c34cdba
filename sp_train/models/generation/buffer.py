"""A tensor that grows by a few rows at each step."""

from torch import Tensor

SPARE = 32  # a buffer grows by this fraction of itself, so that few steps copy it and little of it is idle


class GrowingBuffer:
    """`[rows, ...]` with room to grow. Views of earlier `rows` stay valid."""

    def __init__(self, like: Tensor) -> None:
        self.buffer, self.count = like.new_empty(0, *like.shape[1:]), 0

    @property
    def rows(self) -> Tensor:
        return self.buffer[: self.count]

    @property
    def row_bytes(self) -> int:
        return self.buffer.shape[1:].numel() * self.buffer.element_size()

    def append(self, rows: Tensor) -> Tensor:
        count = self.count + rows.shape[0]
        if count > self.buffer.shape[0]:
            old, self.buffer = self.rows, self.buffer.new_empty(count + count // SPARE, *rows.shape[1:])
            self.buffer[: self.count] = old
        self.buffer[self.count : count], self.count = rows, count
        return self.rows

    def replace(self, rows: Tensor) -> None:
        """In a new buffer: the old one is still to be attended to, and a view would keep all of it alive."""
        self.buffer, self.count = rows.new_empty(0, *rows.shape[1:]), 0
        self.append(rows)
