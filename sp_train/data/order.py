"""From checked rows to the items of an epoch: grouped, mixed, shuffled and packed, each in one pass."""

import math
import random
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

from sp_train.data.check import Verdict
from sp_train.data.errors import DataError
from sp_train.data.options import DataOptions
from sp_train.data.packing import pack
from sp_train.data.report import Counts

T = TypeVar("T")


@dataclass
class Bundle(Generic[T]):
    """Samples that stay in one row of a batch."""

    samples: list[T]
    tokens: int
    prefix: int = 0  # the same for samples that begin alike; 0 for one that shares nothing
    rows: int = 1  # how many rows of the data set they come from


def bundles(verdict: Verdict, describe: Callable[[Counts], T], options: DataOptions) -> Iterator[Bundle[T]]:
    """Bundles one row's samples, as `describe` represents them. Branches stay together as far as the limit allows."""
    alone = (Bundle([describe(counts)], counts.tokens, verdict.prefix) for counts in verdict.samples if counts.tokens)
    if not verdict.branched:
        yield from alone
        return
    current = next(alone, None)
    for branch in alone:
        assert current is not None
        if current.tokens + branch.tokens > (options.row_limit or math.inf):
            yield current
            current = branch
        else:
            current = Bundle(current.samples + branch.samples, current.tokens + branch.tokens, verdict.prefix)
    if current is not None:
        yield current


def group(bundles: Iterable[Bundle[T]], options: DataOptions, most_open: float = math.inf) -> Iterator[Bundle[T]]:
    """Joins bundles of one prefix, up to --group-by-prefix rows and the limit on a row's tokens."""
    waiting: dict[int, Bundle[T]] = {}
    for bundle in bundles:
        if not options.group_by_prefix or not bundle.prefix:
            yield bundle
            continue
        if earlier := waiting.pop(bundle.prefix, None):
            if (tokens := earlier.tokens + bundle.tokens) > (options.row_limit or math.inf):
                yield earlier
            else:
                bundle = Bundle(earlier.samples + bundle.samples, tokens, bundle.prefix, earlier.rows + bundle.rows)
        if bundle.rows == options.group_by_prefix:
            yield bundle
            continue
        waiting[bundle.prefix] = bundle
        if len(waiting) > most_open:
            yield waiting.pop(next(iter(waiting)))
    yield from waiting.values()


def mix(sources: Sequence[Callable[[], Iterable[Bundle[T]]]], options: DataOptions) -> Iterator[Bundle[T]]:
    """One epoch of the `sources`, each of which starts a pass over its bundles when it is called."""
    if options.source_weights:
        return _weighted(sources, options.source_weights)
    return _repeated(sources, options.repeats or [1] * len(sources))


def shuffle(items: Iterable[T], buffer_size: int, draw: random.Random) -> Iterator[T]:
    buffer: list[T] = []
    for item in items:
        buffer.append(item)
        if len(buffer) > buffer_size:
            at = draw.randrange(len(buffer))
            buffer[at], buffer[-1] = buffer[-1], buffer[at]
            yield buffer.pop()
    draw.shuffle(buffer)
    yield from buffer


def to_items(bundles: Iterable[Bundle[T]], budget: int | None) -> Iterator[list[T]]:
    for packed in pack(((bundle.samples, bundle.tokens) for bundle in bundles), budget):
        yield [sample for samples in packed for sample in samples]


def _repeated(sources: Sequence[Callable[[], Iterable[T]]], repeats: Sequence[float]) -> Iterator[T]:
    """Pass after pass. The fraction of a last pass is spread evenly over its source."""
    for done in range(math.ceil(max(repeats, default=0))):
        for source, times in zip(sources, repeats, strict=True):
            share = min(1, times - done)
            for number, item in enumerate(source() if share > 0 else ()):
                if round((number + 1) * share) > round(number * share):
                    yield item


def _weighted(sources: Sequence[Callable[[], Iterable[Bundle[T]]]], weights: Sequence[float]) -> Iterator[Bundle[T]]:
    """Takes from whichever source is furthest behind its share. Each starts again until all have been read whole."""
    passes = [iter(source()) for source in sources]
    upcoming = [next(bundles, None) for bundles in passes]
    if None in upcoming:
        raise DataError(f"Source {upcoming.index(None) + 1} has no sample to fill its share of --source-weights.")
    taken = [0] * len(sources)
    unfinished = set(range(len(sources)))
    while unfinished:
        at = min(range(len(sources)), key=lambda number: (taken[number] + 1) / weights[number])
        if (bundle := upcoming[at]) is None:
            passes[at] = iter(sources[at]())
            bundle = next(passes[at])
        yield bundle
        taken[at] += bundle.rows
        upcoming[at] = next(passes[at], None)
        if upcoming[at] is None:
            unfinished.discard(at)
