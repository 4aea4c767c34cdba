"""Looks at every row once, sharing the work among the ranks."""

import itertools
import logging
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import torch.distributed as dist

from sp_train.batch.unpadded import IGNORED
from sp_train.comm.failures import on_every_rank
from sp_train.data.encode import Effort, Sample, SampleEncoder
from sp_train.data.errors import AmbiguousRow, BadRow, DataError
from sp_train.data.fingerprint import media_version
from sp_train.data.prefixes import prefix_key
from sp_train.data.records import MediaVersion, Part, Row
from sp_train.data.report import Counts, Note, Summary, is_first_rank
from sp_train.data.rows.conversation import Conversation, paths_of, sides_of
from sp_train.data.rows.references import KINDS

logger = logging.getLogger(__name__)

ROWS_PER_EXCHANGE = 32  # for each rank: few enough that none waits long in a collective
BAD_ROWS_SHOWN = 20


class Verdict(NamedTuple):
    """What the check learns of one row."""

    samples: tuple[Counts, ...] = ()
    fault: str | None = None
    notes: tuple[Note, ...] = ()
    media: tuple[str, ...] = ()  # the paths that it names, as written
    version: MediaVersion = MediaVersion()  # of those files
    is_chat: bool = False
    prefix: int = 0  # the same for rows about one video or document; 0 for a row with neither
    branched: bool = False  # its samples are branches of one conversation, which belong in one micro-batch

    def add_to(self, summary: Summary) -> None:
        summary.bad += bool(self.fault)
        summary.conversations += self.is_chat
        for counts in self.samples:
            summary.add(counts)
        for kind, name in self.notes:
            summary.notes.setdefault(kind, Counter())[name] += 1


def check_row(
    row: Row, encoder: SampleEncoder, effort: Effort = "measure", watch: Callable[[Sample], None] = lambda _: None
) -> Verdict:
    """Encodes one row and counts what it gives. The samples are passed to `watch`, and are not kept."""
    notes: set[Note] = set()
    samples: list[Counts] = []
    media: tuple[str, ...] = ()
    media_share = 0.0
    try:
        content = encoder.rows.read(row.load(), notes)
        media = tuple(paths_of(content))
        for part, sides in encoder.samples(row, content, effort, notes):
            samples.append(_count(part, sides))
            for sample in sides:
                watch(sample)
                media_share = encoder.media_share(sample)
        version = media_version(() if effort == "skim" else media, encoder.finder(row.source))
    except AmbiguousRow as error:
        raise DataError(f"{row}: {error}.") from None
    except BadRow as error:
        return Verdict(fault=f"{row}: {error}", media=media)
    is_chat = isinstance(sides_of(content)[0], Conversation)
    verdict = Verdict(tuple(samples), None, tuple(sorted(notes)), media, version, is_chat)
    if isinstance(content, Conversation):
        return verdict._replace(prefix=prefix_key(content, row, media_share), branched=len(samples) > 1)
    return verdict


def check_rows(
    rows: Iterable[Row], encoder: SampleEncoder, summary: Summary, shared: bool, effort: Effort = "measure"
) -> Iterator[tuple[Row, Verdict]]:
    """Yields each row with its verdict. With `shared`, all ranks call this, divide the work and get every verdict."""
    rank, world = (dist.get_rank(), dist.get_world_size()) if shared and dist.is_initialized() else (0, 1)
    remaining = iter(rows)
    chunk: list[Row] = []

    def judge_share() -> tuple[int, list[Verdict]]:
        chunk[:] = itertools.islice(remaining, ROWS_PER_EXCHANGE * world)
        return hash(tuple(row.place for row in chunk)), [check_row(row, encoder, effort) for row in chunk[rank::world]]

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
    labelled = sum(int((sample.labels != IGNORED).sum()) for sample in sides)
    kinds = [item.kind for sample in sides for item in sample.media]
    cut = any(sample.cut for sample in sides)
    images, videos, audios = map(kinds.count, KINDS)
    return Counts(part, sum(lengths), labelled, images, videos, audios, cut, max(lengths, default=0))
