"""From one row to its samples: token ids, labels and pixels."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from sp_train.data.chat.labels import ChatTemplate, branch
from sp_train.data.chat.literal import LiteralTokenizer
from sp_train.data.documents import DocumentTokenizer
from sp_train.data.errors import BadRow, DataError
from sp_train.data.media.files import Finder
from sp_train.data.media.items import Effort, MediaItem
from sp_train.data.media.reader import MediaReader
from sp_train.data.options import DataOptions
from sp_train.data.processor import apply_options
from sp_train.data.records import Part, Row, Source
from sp_train.data.report import Note
from sp_train.data.rows.conversation import Content, Conversation, Document, Pair
from sp_train.data.rows.layouts import read_row
from sp_train.data.rows.references import KINDS

IGNORE = -100


@dataclass(frozen=True)
class Sample:
    input_ids: np.ndarray
    labels: np.ndarray
    media: list[MediaItem] = field(default_factory=list)  # in the order of the text
    cut: bool = False

    def token_types(self, key: str) -> np.ndarray:
        types = np.zeros_like(self.input_ids)
        for id_, value in {pair for item in self.media for pair in item.token_types[key].items()}:
            types[self.input_ids == id_] = value
        return types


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
        self._template = ChatTemplate(processor, self.literal)
        self._documents = DocumentTokenizer(self.literal, self.tokenizer.eos_token_id, options.length_limit)

    def __call__(self, row: Row, effort: Effort) -> Sample | None:
        """The sample that `row` stands for, or None if it is dropped for its length. Raises `BadRow`."""
        notes: set[Note] = set()
        content = self.read(row, notes)
        if isinstance(content, Pair):
            content = content.rejected if row.rejected else content.chosen
        if isinstance(content, Document):
            if not row.part.stop:
                return self._plain(content, notes)
            return self._fit(*self._documents.window(content, row.part.start, notes)[:2], whole=True)
        conversation = branch(self._template.adapt(content, notes), row.part)
        return self._chat(self._see(conversation, self.finder(row.source), effort), notes)

    def read(self, row: Row, notes: set[Note]) -> Content:
        return read_row(row.load(), bool(self.media.placeholders), self.options.preference, notes)

    def samples(
        self, row: Row, content: Content, effort: Effort, notes: set[Note]
    ) -> Iterator[tuple[Part, list[Sample]]]:
        """Each part of a row's `content` with its sample: two for a pair, and none if it is dropped for its length."""
        finder = self.finder(row.source)
        sides = list(content) if isinstance(content, Pair) else [content]
        if effort == "skim":
            for side in sides:
                self._look_for_media(side, finder)
        elif isinstance(content, Document) and self.options.too_long == "split":
            for part, ids, labelled in self._documents.windows(content, notes):
                yield part, [Sample(ids, np.where(labelled, ids, IGNORE))]
        elif isinstance(content, Conversation) and self.options.branch_turns:
            conversation = self._see(self._template.adapt(content, notes), finder, effort)
            for part in self._template.branches(conversation):
                sample = self._chat(branch(conversation, part), notes)
                yield part, [sample] if sample else []
        else:
            samples = [sample for side in sides if (sample := self._whole(side, finder, effort, notes))]
            yield Part(), samples if len(samples) == len(sides) else []

    def finder(self, source: Source) -> Finder:
        root = self.options.media_root
        return Finder((Path(root).expanduser().absolute(),) if root else source.folders, self.options.allow_remote)

    def _whole(self, side: Conversation | Document, finder: Finder, effort: Effort, notes: set[Note]) -> Sample | None:
        if isinstance(side, Document):
            return self._plain(side, notes)
        return self._chat(self._see(self._template.adapt(side, notes), finder, effort), notes)

    def _look_for_media(self, side: Conversation | Document, finder: Finder) -> None:
        media = side.media if isinstance(side, Conversation) else []
        self.media.refuse_others(media)
        for medium in media:
            if not isinstance(medium.reference, tuple) and not finder.allow_remote:
                finder.find(medium.reference, medium.kind)

    def _see(self, conversation: Conversation, finder: Finder, effort: Effort) -> Conversation:
        """The conversation with `MediaItem`s in the place of its media."""
        self.media.refuse_others(conversation.media)
        turns = [replace(turn, parts=[*self.media.measured(turn.parts, finder, effort)]) for turn in conversation.turns]
        return replace(conversation, turns=turns)

    def _plain(self, document: Document, notes: set[Note]) -> Sample | None:
        return self._fit(*self._documents.whole(document, notes))

    def _chat(self, conversation: Conversation, notes: set[Note]) -> Sample | None:
        rendering = self._template.render(conversation)
        text = rendering.text
        notes.update(rendering.notes, (("spelt", token) for token in self.literal.spelt(text)))
        learn = np.zeros(len(text), dtype=bool)  # for each character
        for spans in rendering.spans.values():
            for start, end in spans:
                learn[start:end] = True
        items = [part for turn in conversation.turns for part in turn.parts if isinstance(part, MediaItem)]
        text, learn, placed = self._expand(text, learn, items) if items else (text, learn, [])

        # As in transformers, a processor adds the start token that its template left out, and a tokenizer does not.
        bos = self.tokenizer.bos_token
        add_start = self.processor is not self.tokenizer and not (bos and text.startswith(bos))
        ids, offsets, whole = self.literal.head(text, add_start, self.options.length_limit)
        before = np.concatenate([[0], np.cumsum(learn[: offsets.max(initial=0)])])
        starts = np.minimum(offsets[:, 0], offsets[:, 1] - 1).clip(0)  # some tokenizers trim a blank's range to nothing
        if (sample := self._fit(ids, before[offsets[:, 1]] > before[starts], whole)) is None:
            return None
        kept = offsets[: len(sample.input_ids), 1].max()
        media = [each for middle, item in placed if middle < kept for each in (item, item.track) if each]
        notes |= self.media.review(media)
        return replace(sample, media=media)

    def _expand(
        self, text: str, learn: np.ndarray, items: list[MediaItem]
    ) -> tuple[str, np.ndarray, list[tuple[int, MediaItem]]]:
        """Writes the placeholders out. Also gives each item with the position of its middle."""
        by_kind = {kind: [item for item in items if item.kind == kind] for kind in KINDS}
        for kind, token in self.media.placeholders.items():
            if text.count(token) != len(by_kind[kind]):
                raise BadRow(f"the model's chat template places {text.count(token)} of {len(by_kind[kind])} {kind}(s)")
        replacements = [[item.text for item in group] for group in by_kind.values()]
        (text,), (changes,) = self.processor.get_text_with_replacements([text], *replacements)
        remaining = {kind: iter(group) for kind, group in by_kind.items()}
        pieces, placed, copied = [], [], 0
        for change in changes:
            pieces += [learn[copied : change["span"][0]], np.zeros(len(change["replacement"]), dtype=bool)]
            placed.append((sum(change["new_span"]) // 2, next(remaining[change["type"]])))
            copied = change["span"][1]
        return text, np.concatenate([*pieces, learn[copied:]]), placed

    def _fit(self, ids: np.ndarray, labelled: np.ndarray, whole: bool) -> Sample | None:
        labelled[:1] = False  # nothing predicts the first token, and in a packed row another sample would
        if whole and not labelled.any():
            raise BadRow("no answer: no token is left to learn from")
        labels = np.where(labelled, ids, IGNORE)
        limit = self.options.length_limit
        if limit is None or len(ids) <= limit:
            return Sample(ids, labels)
        if self.options.too_long != "cut" or not labelled[:limit].any():
            return None
        # What follows the last label teaches nothing. Media carry no labels, so this cut is never inside an image.
        end = np.flatnonzero(labelled[:limit])[-1] + 1
        return Sample(ids[:end], labels[:end], cut=True)
