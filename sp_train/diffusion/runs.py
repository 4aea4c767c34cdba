"""Which rank holds which tokens of a sequence."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import groupby
from typing import NamedTuple


class Run(NamedTuple):
    rank: int
    length: int


@dataclass(frozen=True)
class Runs:
    """A sequence from start to end, as runs of tokens. A rank holds its own runs end to end.

    A video that is split in two is `(0, 50), (1, 50)`. With a text joined behind it, `(0, 4), (1, 4)` follow.
    """

    runs: tuple[Run, ...]

    @classmethod
    def of(cls, runs: Iterable[tuple[int, int]]) -> "Runs":
        """Drops empty runs and joins neighbours, so that equal divisions compare equal."""
        by_rank = groupby((run for run in runs if run[1] > 0), key=lambda run: run[0])
        return cls(tuple(Run(rank, sum(length for _, length in run)) for rank, run in by_rank))

    @classmethod
    def even(cls, length: int, size: int) -> "Runs":
        return cls.of((rank, length // size + (rank < length % size)) for rank in range(size))

    @property
    def length(self) -> int:
        return sum(run.length for run in self.runs)

    @property
    def in_rank_order(self) -> bool:
        return list(self.runs) == sorted(self.runs, key=lambda run: run.rank)

    def count(self, rank: int) -> int:
        return sum(run.length for run in self.runs if run.rank == rank)

    def spans(self, rank: int) -> list[tuple[int, int]]:
        """The start and length of each of the rank's runs."""
        return [(start, run.length) for start, run in self._with_starts() if run.rank == rank]

    def between(self, start: int, stop: int) -> "Runs":
        return Runs.of((run.rank, min(at + run.length, stop) - max(at, start)) for at, run in self._with_starts())

    def reshaped(self, repeats: int, periods: int, inner: int, new_inner: int) -> "Runs | None":
        """The runs along a new axis of the same memory, or None if a rank's values do not make up whole slices of it.

        The old axis has `inner` values for each token, and the new one `new_inner`. The new one spans `repeats` rows
        of the old, as when the batch is merged into it, or one of `periods` equal parts, as when that is undone.
        """
        values = Runs.of((run.rank, run.length * inner) for run in self.runs * repeats)
        period = values.between(0, values.length // periods)
        if Runs.of(period.runs * periods) != values or any(run.length % new_inner for run in period.runs):
            return None
        return Runs.of((run.rank, run.length // new_inner) for run in period.runs)

    def _with_starts(self) -> Iterator[tuple[int, Run]]:
        start = 0
        for run in self.runs:
            yield start, run
            start += run.length
