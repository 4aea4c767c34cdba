"""The totals and warnings that the check of a data set reports."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch.distributed as dist

from sp_train.data.errors import DataError
from sp_train.data.records import Part

_MOST_NAMED = 20

# A note is a kind and a name: something in a row that does not reach the model as it was written.
Note = tuple[str, str]
_NOTES = {
    "ignored": "Keys that are ignored: {}.",
    "spelt": "The text spells special tokens, which stay ordinary text: {}. "
    "To have them read as tokens, name them in --allowed-special-tokens.",
    "dropped": "The chat template leaves out {}. "
    "--branch-turns learns what it drops only from earlier turns, and --chat-template takes another template.",
    "unused": "The chat template has no use for {}.",
    "chosen": "These are preference rows, and only the chosen side is learnt, from {}. To learn from both, pass --dpo.",
}


class Counts(NamedTuple):
    """The counts of one sample, or of both sides of a preference pair together."""

    part: Part = Part()
    tokens: int = 0  # 0 for one that is dropped for its length
    labelled: int = 0
    images: int = 0
    videos: int = 0
    audios: int = 0
    cut: bool = False
    longest: int = 0  # of a pair, the longer side


@dataclass
class Summary:
    samples: int = 0
    tokens: int = 0
    labelled: int = 0
    images: int = 0
    videos: int = 0
    audios: int = 0
    cut: int = 0
    dropped: int = 0
    bad: int = 0
    packed_rows: int = 0
    conversations: int = 0  # rows that are not plain text
    longest: int = 0  # tokens of one sample
    notes: dict[str, Counter[str]] = field(default_factory=dict)  # for each kind and name, the number of rows

    def add(self, counts: Counts) -> None:
        self.samples += counts.tokens > 0
        self.dropped += counts.tokens == 0
        self.tokens += counts.tokens
        self.labelled += counts.labelled
        self.images += counts.images
        self.videos += counts.videos
        self.audios += counts.audios
        self.cut += counts.cut
        self.longest = max(self.longest, counts.longest)

    def __str__(self) -> str:
        share = self.labelled / max(1, self.tokens)
        counts = {
            "image(s)": self.images,
            "video(s)": self.videos,
            "audio clip(s)": self.audios,
            "cut": self.cut,
            "dropped as too long": self.dropped,
            "bad row(s) skipped": self.bad,
            "packed row(s)": self.packed_rows,
        }
        rest = "".join(f", {count:,} {name}" for name, count in counts.items() if count)
        return f"{self.samples:,} sample(s), {self.tokens:,} tokens ({share:.1%} labelled){rest}"

    def warnings(self) -> Iterator[str]:
        for kind, message in _NOTES.items():
            if rows := Counter(self.notes.get(kind)).most_common():
                yield message.format(some_of([f"{name} in {count:,} row(s)" for name, count in rows]))

    def require_samples(self, name: str) -> None:
        if self.dropped and not self.samples:
            raise DataError(
                f"{name} has no sample left: {self.dropped:,} dropped as too long. Raise --max-length and --pack, cut "
                "samples whose answer starts in time with --too-long cut, or split documents with --too-long split."
            )
        if not self.samples:
            raise DataError(f"{name} has no rows" + (" but bad ones." if self.bad else "."))


def some_of(names: Sequence[str], most: int = _MOST_NAMED) -> str:
    rest = f" and {len(names) - most:,} more" if len(names) > most else ""
    return ", ".join(names[:most]) + rest


def is_first_rank() -> bool:
    return not dist.is_initialized() or dist.get_rank() == 0
