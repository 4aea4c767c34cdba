"""Tokenizes plain text, whole or in windows. Neither tokenizes much more at a time than one sample can hold."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from sp_train.data.chat.literal import BREAK, MARK, LiteralTokenizer
from sp_train.data.records import Part
from sp_train.data.report import Note
from sp_train.data.rows.conversation import Document


@dataclass(frozen=True)
class DocumentTokenizer:
    literal: LiteralTokenizer
    eos: int | None
    limit: int | None  # tokens of one sample

    def whole(self, document: Document, notes: set[Note]) -> tuple[np.ndarray, np.ndarray, bool]:
        """The ids, which of them are learnt, and whether they cover the text. They end soon after the limit."""
        ids, labelled, _, complete = self._tokenize_from(document, 0, notes)
        return ids, labelled, complete

    def windows(self, document: Document, notes: set[Note]) -> Iterator[tuple[Part, np.ndarray, np.ndarray]]:
        """Each window that has something to learn, with its ids and which of them are learnt."""
        start = 0
        while start < len(document.text):
            ids, labelled, stop = self.window(document, start, notes)
            if labelled.any():
                yield Part(start, stop), ids, labelled
            start = stop

    def window(self, document: Document, start: int, notes: set[Note]) -> tuple[np.ndarray, np.ndarray, int]:
        """The ids that fit from that character on, which of them are learnt, and where the next window starts."""
        assert self.limit is not None
        ids, labelled, starts, _ = self._tokenize_from(document, start, notes)
        labelled[:1] = False  # nothing predicts the first token
        if len(ids) <= self.limit:
            return ids, labelled, len(document.text)
        # The end token is never left alone, and the bytes of one character stay together.
        stop = max(int(starts[min(self.limit, len(ids) - 2)]), start + 1)
        kept = min(self.limit, int(np.searchsorted(starts, stop)))
        return ids[:kept], labelled[:kept], stop

    def _tokenize_from(
        self, document: Document, start: int, notes: set[Note]
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray, bool]:
        """For each token its id, whether it is learnt and its first character; and whether they reach the end."""
        size = len(document.text) if self.limit is None else 8 * self.limit + 1024
        while True:  # escaping the whole rest for each window would take quadratic time
            written = document.text[start : start + size]
            text = self.literal.escape(written)
            ids, offsets, complete = self.literal.head(text, True, self.limit)
            if not complete or start + size >= len(document.text):
                break
            size *= 2
        notes.update(("spelt", token) for token in self.literal.spelt(text))
        if text != written:
            offsets = _as_written(offsets, text, written)
        # Some tokenizers leave a token's leading blank out of its range, and the tokens that they add have no range.
        ends = np.maximum.accumulate(offsets[:, 1])
        starts = np.minimum(np.concatenate([[0], ends])[:-1], np.where(offsets[:, 1] > 0, offsets[:, 0], ends))
        starts, ends = start + starts, start + ends
        # Tokens that share the bytes of a character count as starting together.
        starts = np.maximum.accumulate(np.where(starts < np.concatenate([[0], ends])[:-1], 0, starts))
        labelled = np.ones(len(ids), dtype=bool)
        for first, last in document.context:
            labelled &= (starts < first) | (ends > last)
        if complete and self.eos is not None and self.eos not in ids[-1:]:
            ids, starts = np.append(ids, self.eos), np.append(starts, len(document.text))
            labelled = np.append(labelled, document.learns_end)
        return ids, labelled, starts, complete


def _as_written(offsets: np.ndarray, escaped: str, written: str) -> np.ndarray:
    """Positions in the text as written. The two texts differ only in the characters that escaping uses."""

    def common(text: str) -> np.ndarray:
        return ~np.isin(np.frombuffer(text.encode("utf-32-le"), np.uint32), [ord(BREAK), ord(MARK)])

    common_before = np.concatenate([[0], np.cumsum(common(escaped))])
    return np.append(np.flatnonzero(common(written)), len(written))[common_before[offsets]]
