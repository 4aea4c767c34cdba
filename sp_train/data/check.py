"""Looks at every row once, sharing the work among the ranks, and counts what it finds."""

import itertools
import logging
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch.distributed as dist

from sp_train.comm.failures import on_every_rank
from sp_train.data.encode import IGNORE, Effort, Sample, SampleEncoder
from sp_train.data.errors import BadRow, DataError
from sp_train.data.rows import Row

logger = logging.getLogger(__name__)

ROWS_PER_EXCHANGE = 32  # for each rank: few enough that none waits long in a collective
BAD_ROWS_SHOWN = 20


class Verdict(NamedTuple):
    tokens: int = 0  # 0 for a row that is bad, or dropped for its length
    labelled: int = 0
    images: int = 0
    videos: int = 0
    cut: bool = False
    fault: str | None = None


@dataclass
class Summary:
    samples: int = 0
    tokens: int = 0
    labelled: int = 0
    images: int = 0
    videos: int = 0
    cut: int = 0
    dropped: int = 0
    bad: int = 0
    packed_rows: int = 0

    def add(self, verdict: Verdict) -> None:
        self.samples += verdict.tokens > 0
        self.tokens += verdict.tokens
        self.labelled += verdict.labelled
        self.images += verdict.images
        self.videos += verdict.videos
        self.cut += verdict.cut
        self.dropped += not verdict.tokens and not verdict.fault
        self.bad += bool(verdict.fault)

    def __str__(self) -> str:
        share = self.labelled / max(1, self.tokens)
        counts = {
            "image(s)": self.images,
            "video(s)": self.videos,
            "cut": self.cut,
            "dropped as too long": self.dropped,
            "bad row(s) skipped": self.bad,
            "packed row(s)": self.packed_rows,
        }
        rest = "".join(f", {count:,} {name}" for name, count in counts.items() if count)
        return f"{self.samples:,} sample(s), {self.tokens:,} tokens ({share:.1%} labelled){rest}"

    def require_samples(self, name: str) -> None:
        if self.dropped and not self.samples:
            fix = "Raise --max-length and --pack, or cut samples whose answer starts in time with --too-long cut"
            raise DataError(f"{name} has no sample left: {self.dropped:,} dropped as too long. {fix}.")
        if not self.samples:
            raise DataError(f"{name} has no rows" + (" but bad ones." if self.bad else "."))


def judge(row: Row, encoder: SampleEncoder, effort: Effort = "measure") -> tuple[Verdict, Sample | None]:
    try:
        sample = encoder(row, effort)
    except BadRow as error:
        return Verdict(fault=f"{row}: {error}"), None
    if sample is None:
        return Verdict(), None
    kinds = [visual.kind for visual in sample.visuals]
    labelled = int((sample.labels != IGNORE).sum())
    return Verdict(len(sample.input_ids), labelled, kinds.count("image"), kinds.count("video"), sample.cut), sample


def usable_rows(
    rows: Iterable[Row], encoder: SampleEncoder, summary: Summary, shared: bool, effort: Effort = "measure"
) -> Iterator[tuple[Row, int]]:
    """The rows to train on, with their lengths. With `shared`, all ranks call this, and all get the same."""
    rank, world = (dist.get_rank(), dist.get_world_size()) if shared and dist.is_initialized() else (0, 1)
    remaining = iter(rows)
    chunk: list[Row] = []

    def judge_share() -> tuple[int, list[Verdict]]:
        chunk[:] = itertools.islice(remaining, ROWS_PER_EXCHANGE * world)
        return hash(tuple(row.place for row in chunk)), [judge(row, encoder, effort)[0] for row in chunk[rank::world]]

    while True:
        digests, shares = zip(*(on_every_rank(judge_share) if world > 1 else [judge_share()]), strict=True)
        if len(set(digests)) > 1:
            other = next(at for at, digest in enumerate(digests) if digest != digests[0])
            raise DataError(f"Ranks 0 and {other} read different data. Give every node the same files.")
        if not chunk:
            return
        verdicts = [shares[at % world][at // world] for at in range(len(chunk))]
        faults = [verdict.fault for verdict in verdicts if verdict.fault]
        if faults and not encoder.options.skip_bad_rows:
            advice = "Fix such rows, or pass --skip-bad-rows. `sp-train data` lists them all."
            raise DataError("\n".join([*faults[:BAD_ROWS_SHOWN], advice]))
        for fault in faults[: max(0, BAD_ROWS_SHOWN - summary.bad)] if rank == 0 else ():
            logger.warning("skipped %s", fault)
        for row, verdict in zip(chunk, verdicts, strict=True):
            summary.add(verdict)
            if verdict.tokens:
                yield row, verdict.tokens
