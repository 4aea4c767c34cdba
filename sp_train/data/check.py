"""Looks at every row once, sharing the work among the ranks."""

import itertools
import logging
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import torch.distributed as dist

from sp_train.comm.failures import on_every_rank
from sp_train.data.encode import IGNORE, Effort, Sample, SampleEncoder
from sp_train.data.errors import BadRow, DataError, WrongTask
from sp_train.data.prefixes import prefix_key
from sp_train.data.records import Part, Row
from sp_train.data.report import Counts, Note, Summary, is_first_rank
from sp_train.data.rows.conversation import Content, Conversation, Pair
from sp_train.data.rows.references import KINDS

logger = logging.getLogger(__name__)

ROWS_PER_EXCHANGE = 32  # for each rank: few enough that none waits long in a collective
BAD_ROWS_SHOWN = 20
_NOT_A_PATH = re.compile(r"data:|\s*https?://", re.IGNORECASE)


class Verdict(NamedTuple):
    """What the check learns of one row."""

    samples: tuple[Counts, ...] = ()
    fault: str | None = None
    notes: tuple[Note, ...] = ()
    media: tuple[str, ...] = ()  # the paths that it names, as written
    prefix: int = 0  # the same for rows about one video or document; 0 for a row with neither
    branched: bool = False  # its samples are branches of one conversation, which belong in one micro-batch

    def add_to(self, summary: Summary) -> None:
        summary.bad += bool(self.fault)
        for counts in self.samples:
            summary.add(counts)
        for kind, name in self.notes:
            summary.notes.setdefault(kind, Counter())[name] += 1


def judge(
    row: Row, encoder: SampleEncoder, effort: Effort = "measure", watch: Callable[[Sample], None] = lambda _: None
) -> Verdict:
    """`watch` is shown each of the row's samples, which are not kept."""
    notes: set[Note] = set()
    samples: list[Counts] = []
    media: tuple[str, ...] = ()
    try:
        content = encoder.read(row, notes)
        media = _paths(content)
        for part, sides in encoder.samples(row, content, effort, notes):
            samples.append(_count(part, sides))
            for sample in sides:
                watch(sample)
    except WrongTask as error:
        raise DataError(f"{row}: {error}.") from None
    except BadRow as error:
        return Verdict(fault=f"{row}: {error}", media=media)
    verdict = Verdict(tuple(samples), None, tuple(sorted(notes)), media)
    if isinstance(content, Conversation):
        return verdict._replace(prefix=prefix_key(content, row), branched=len(samples) > 1)
    return verdict


def check_rows(
    rows: Iterable[Row], encoder: SampleEncoder, summary: Summary, shared: bool, effort: Effort = "measure"
) -> Iterator[tuple[Row, Verdict]]:
    """Each row with its verdict. With `shared`, all ranks call this, and all get the same."""
    rank, world = (dist.get_rank(), dist.get_world_size()) if shared and dist.is_initialized() else (0, 1)
    remaining = iter(rows)
    chunk: list[Row] = []

    def judge_share() -> tuple[int, list[Verdict]]:
        chunk[:] = itertools.islice(remaining, ROWS_PER_EXCHANGE * world)
        return hash(tuple(row.place for row in chunk)), [judge(row, encoder, effort) for row in chunk[rank::world]]

    while True:
        digests, shares = zip(*(on_every_rank(judge_share) if world > 1 else [judge_share()]), strict=True)
        require_same_data(digests)
        if not chunk:
            return
        verdicts = [shares[at % world][at // world] for at in range(len(chunk))]
        faults = [verdict.fault for verdict in verdicts if verdict.fault]
        if faults and not encoder.options.skip_bad_rows:
            advice = "Fix such rows, or pass --skip-bad-rows. `sp-train data` lists them all."
            raise DataError("\n".join([*faults[:BAD_ROWS_SHOWN], advice]))
        for fault in faults[: max(0, BAD_ROWS_SHOWN - summary.bad)] if is_first_rank() else ():
            logger.warning("skipped %s", fault)
        for row, verdict in zip(chunk, verdicts, strict=True):
            verdict.add_to(summary)
            yield row, verdict


def require_same_data(seen_by_each_rank: Iterable[object]) -> None:
    first, *others = seen_by_each_rank
    for rank, seen in enumerate(others, 1):
        if seen != first:
            raise DataError(f"Ranks 0 and {rank} read different data. Give every node the same files.")


def _count(part: Part, sides: list[Sample]) -> Counts:
    lengths = [len(sample.input_ids) for sample in sides]
    labelled = sum(int((sample.labels != IGNORE).sum()) for sample in sides)
    kinds = [item.kind for sample in sides for item in sample.media]
    cut = any(sample.cut for sample in sides)
    images, videos, audios = map(kinds.count, KINDS)
    return Counts(part, sum(lengths), labelled, images, videos, audios, cut, max(lengths, default=0))


def _paths(content: Content) -> tuple[str, ...]:
    sides = content if isinstance(content, Pair) else [content]
    references = [medium.reference for side in sides if isinstance(side, Conversation) for medium in side.media]
    files = [file for reference in references for file in (reference if isinstance(reference, tuple) else [reference])]
    return tuple(file for file in files if isinstance(file, str) and not _NOT_A_PATH.match(file))
