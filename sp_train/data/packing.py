"""Packs samples into rows of a token budget, in one pass and in constant memory."""

from collections.abc import Iterable, Iterator
from typing import TypeVar

T = TypeVar("T")

OPEN_ROWS = 64


def pack(samples: Iterable[tuple[T, int]], budget: int | None) -> Iterator[list[T]]:
    """Best fit among the open rows. When a sample fits none and too many are open, the fullest is closed."""
    if budget is None:
        yield from ([sample] for sample, _ in samples)
        return
    rows: list[list[T]] = []
    room: list[int] = []
    for sample, tokens in samples:
        best = min((at for at in range(len(rows)) if room[at] >= tokens), key=room.__getitem__, default=len(rows))
        if best == len(rows):
            rows.append([])
            room.append(budget)
        rows[best].append(sample)
        room[best] -= tokens
        if len(rows) > OPEN_ROWS:
            fullest = room.index(min(room))
            del room[fullest]
            yield rows.pop(fullest)
    yield from rows
