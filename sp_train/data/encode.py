"""From one row to its samples: token ids, labels and pixels."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from sp_train.batch.unpadded import IGNORED
from sp_train.data.chat.labels import ChatTemplate, branch
from sp_train.data.chat.literal import LiteralTokenizer
from sp_train.data.documents import DocumentTokenizer
from sp_train.data.errors import BadRow, DataError
from sp_train.data.fingerprint import media_version
from sp_train.data.media.files import Finder
from sp_train.data.media.items import Effort, MediaItem, placeholder_of
from sp_train.data.media.reader import MediaReader
from sp_train.data.options import DataOptions
from sp_train.data.processor import apply_options
from sp_train.data.records import Part, Row, Source
from sp_train.data.report import Note, some_of
from sp_train.data.rows.conversation import Content, Conversation, Document, Pair, paths_of, sides_of
from sp_train.data.rows.layouts import RowReader
from sp_train.data.rows.references import KINDS


@dataclass(frozen=True)
class Sample:
    input_ids: np.ndarray
    labels: np.ndarray
    media: list[MediaItem] = field(default_factory=list)  # in the order of the text
    cut: bool = False


class SampleEncoder:
    def __init__(self, processor: Any, options: DataOptions) -> None:
        self.processor, self.options = processor, options
        self.tokenizer = getattr(processor, "tokenizer", processor)
        if not hasattr(self.tokenizer, "backend_tokenizer"):
            name = type(self.tokenizer).__name__
            raise DataError(f"{name} gives no offsets, and labels need them. Use a tokenizer with a tokenizer.json.")
        self.new_token_ids = apply_options(processor, options)
        self.media = MediaReader(processor, options)
        allowed = [*(options.allowed_special_tokens or ()), *(options.new_tokens or ())]
        self.literal = LiteralTokenizer(self.tokenizer, list(self.media.placeholders.values()), allowed)
        self.rows = RowReader(options, takes_media=bool(self.media.placeholders))
        self._template = ChatTemplate(processor, self.literal)
        self._documents = DocumentTokenizer(self.literal, self.tokenizer.eos_token_id, options.length_limit)

    def __call__(self, row: Row, effort: Effort) -> Sample | None:
        """The sample that `row` stands for, or None if it is dropped for its length. Raises `BadRow`."""
        notes: set[Note] = set()
        content = self.rows.read(row.load(), notes)
        self._require_unchanged_media(row, content)
        if isinstance(content, Pair):
            content = content.rejected if row.rejected else content.chosen
        if isinstance(content, Conversation):
            return self._chat(self.measure(content, row.source, effort, notes, row.part), notes)
        if row.part.stop:
            return self._fit(_labelled(*self._documents.window(content, row.part.start, notes)[:2]))
        return self._plain(content, notes)

    def samples(
        self, row: Row, content: Content, effort: Effort, notes: set[Note]
    ) -> Iterator[tuple[Part, list[Sample]]]:
        """Each part of a row's `content` with its sample: two for a pair, and none if it is dropped for its length."""
        sides = sides_of(content)
        if effort == "skim":
            for side in sides:
                self._look_for_media(side, self.finder(row.source))
        elif isinstance(content, Document) and self.options.too_long == "split":
            for part, ids, labelled in self._documents.windows(content, notes):
                yield part, [_labelled(ids, labelled)]
        elif isinstance(content, Conversation) and self.options.branch_turns:
            conversation = self.measure(content, row.source, effort, notes)
            for part in self._template.branches(conversation):
                sample = self._chat(branch(conversation, part), notes)
                yield part, [sample] if sample else []
        else:
            samples = [sample for side in sides if (sample := self._one_side(side, row.source, effort, notes))]
            yield Part(), samples if len(samples) == len(sides) else []

    def measure(
        self, conversation: Conversation, source: Source, effort: Effort, notes: set[Note], part: Part | None = None
    ) -> Conversation:
        """The conversation, or a branch of it, as the template can write it and with `MediaItem`s for its media."""
        conversation, finder = branch(self._template.adapt(conversation, notes), part or Part()), self.finder(source)
        self.media.refuse_others(conversation.media)
        turns = [replace(turn, parts=[*self.media.measured(turn.parts, finder, effort)]) for turn in conversation.turns]
        return replace(conversation, turns=turns)

    def whole_sample(self, content: Conversation | Document, as_prompt: bool = False) -> Sample:
        """A document's or a measured conversation's sample, whatever its length."""
        if isinstance(content, Document):
            return _labelled(*replace(self._documents, limit=None).whole(content, set())[:2])
        sample, _, placed = self._tokenize(content, set(), None, as_prompt)
        return self._with_media(sample, placed)

    def end_token_ids(self) -> list[int]:
        """The tokens with which the chat template ends an answer or a tool call."""
        return sorted(self.tokenizer.convert_tokens_to_ids(list(self._template.end_tokens())))

    def media_share(self, sample: Sample) -> float:
        """The share of a sample's tokens that stand for media."""
        ids = self.tokenizer.convert_tokens_to_ids(list(self.media.placeholders.values()))
        return float(np.isin(sample.input_ids, ids).mean()) if sample.media else 0.0

    def finder(self, source: Source) -> Finder:
        root = self.options.media_root
        return Finder((Path(root).expanduser().absolute(),) if root else source.folders, self.options.allow_remote)

    def _require_unchanged_media(self, row: Row, content: Content) -> None:
        paths, checked = paths_of(content), row.media.contents
        with suppress(BadRow):  # a file that has gone is reported by its reader, and may be skipped
            if checked and checked != media_version(paths, self.finder(row.source), row.media).contents:
                names = some_of([repr(path) for path in dict.fromkeys(paths)], most=3)
                raise DataError(f"{row}: {names} changed while in use. Train on a copy that stays as it is.")

    def _one_side(
        self, side: Conversation | Document, source: Source, effort: Effort, notes: set[Note]
    ) -> Sample | None:
        if isinstance(side, Document):
            return self._plain(side, notes)
        return self._chat(self.measure(side, source, effort, notes), notes)

    def _look_for_media(self, side: Conversation | Document, finder: Finder) -> None:
        media = side.media if isinstance(side, Conversation) else []
        self.media.refuse_others(media)
        for medium in media:
            if not isinstance(medium.reference, tuple) and not finder.allow_remote:
                finder.find(medium.reference, medium.kind)

    def _plain(self, document: Document, notes: set[Note]) -> Sample | None:
        ids, labelled, is_whole = self._documents.whole(document, notes)
        return self._fit(_labelled(ids, labelled), is_whole)

    def _chat(self, conversation: Conversation, notes: set[Note]) -> Sample | None:
        start, is_whole, placed = self._tokenize(conversation, notes, self.options.length_limit)
        sample = self._fit(start, is_whole)
        return sample and self._with_media(sample, placed)

    def _tokenize(
        self, conversation: Conversation, notes: set[Note], limit: int | None, as_prompt: bool = False
    ) -> tuple[Sample, bool, list[tuple[int, MediaItem]]]:
        """The tokens up to a little past `limit`, whether those are all, and each item with its middle token."""
        rendering = self._template.render(conversation, as_prompt)
        text = rendering.text
        notes.update(rendering.notes, (("spelt", token) for token in self.literal.spelt(text)))
        learn = np.zeros(len(text), dtype=bool)  # for each character
        for spans in rendering.spans.values():
            for start, end in spans:
                learn[start:end] = True
        if not text.startswith(opening := self.media.opening):
            text, learn = opening + text, np.pad(learn, (len(opening), 0))
        items = [part for turn in conversation.turns for part in turn.parts if isinstance(part, MediaItem)]
        items = self.media.in_one_sample(items)
        text, learn, middles = self._expand(text, learn, items) if items else (text, learn, [])

        # As in transformers, a processor adds the start token that its template left out, and a tokenizer does not.
        bos = self.tokenizer.bos_token
        add_start = self.processor is not self.tokenizer and not (bos and text.startswith(bos))
        ids, offsets, is_whole = self.literal.head(text, add_start, limit)
        before = np.concatenate([[0], np.cumsum(learn[: offsets.max(initial=0)])])
        starts = np.minimum(offsets[:, 0], offsets[:, 1] - 1).clip(0)  # some tokenizers trim a blank's range to nothing
        ends = np.maximum.accumulate(offsets[:, 1])
        placed = [(int(np.searchsorted(ends, middle, side="right")), item) for middle, item in middles]
        return _labelled(ids, before[offsets[:, 1]] > before[starts]), is_whole, placed

    def _with_media(self, sample: Sample, placed: list[tuple[int, MediaItem]]) -> Sample:
        media = [each for token, item in placed if token < len(sample.input_ids) for each in (item, item.track) if each]
        self.media.review(media)
        return replace(sample, media=media)

    def _expand(
        self, text: str, learn: np.ndarray, items: list[MediaItem]
    ) -> tuple[str, np.ndarray, list[tuple[int, MediaItem]]]:
        """Writes the placeholders out. Also gives each item with the position of its middle."""
        by_kind = {kind: [item for item in items if item.kind == kind] for kind in KINDS}
        for kind in self.media.placeholders:
            if (count := text.count(placeholder_of(self.processor, kind))) != len(by_kind[kind]):
                raise BadRow(f"the model's chat template places {count} of {len(by_kind[kind])} {kind}(s)")
        replacements = [self.media.texts(group) for group in by_kind.values()]
        (text,), (changes,) = self.processor.get_text_with_replacements([text], *replacements)
        remaining = {kind: iter(group) for kind, group in by_kind.items()}
        pieces, placed, copied = [], [], 0
        for change in changes:
            pieces += [learn[copied : change["span"][0]], np.zeros(len(change["replacement"]), dtype=bool)]
            placed.append((sum(change["new_span"]) // 2, next(remaining[change["type"]])))
            copied = change["span"][1]
        return text, np.concatenate([*pieces, learn[copied:]]), placed

    def _fit(self, sample: Sample, is_whole: bool = True) -> Sample | None:
        """Applies --too-long. Unless `is_whole`, the sample is only the start of its row."""
        limit, labelled = self.options.length_limit, np.flatnonzero(sample.labels != IGNORED)
        if is_whole and not len(labelled):
            raise BadRow("no answer: no token is left to learn from")
        if limit is None or len(sample.input_ids) <= limit:
            return sample
        if self.options.too_long != "cut" or not (labelled < limit).any():
            return None
        # What follows the last label teaches nothing. Media carry no labels, so this cut is never inside an image.
        end = labelled[labelled < limit][-1] + 1
        return Sample(sample.input_ids[:end], sample.labels[:end], cut=True)


def _labelled(ids: np.ndarray, is_learnt: np.ndarray) -> Sample:
    labels = np.where(is_learnt, ids, IGNORED)
    labels[:1] = IGNORED  # nothing predicts the first token, and in a packed row another sample would
    return Sample(ids, labels)
