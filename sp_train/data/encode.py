"""From one row to one sample: token ids, labels and pixels."""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from sp_train.data.conversation import Conversation, Medium, read_row
from sp_train.data.errors import BadRow, DataError
from sp_train.data.literal import LiteralTokenizer
from sp_train.data.media.files import Finder
from sp_train.data.media.vision import Effort, Vision, Visual
from sp_train.data.options import DataOptions
from sp_train.data.rows import Row
from sp_train.data.template import ChatTemplate

IGNORE = -100


@dataclass(frozen=True)
class Sample:
    input_ids: np.ndarray
    labels: np.ndarray
    visuals: list[Visual] = field(default_factory=list)  # in the order of the text
    cut: bool = False

    def token_types(self, key: str) -> np.ndarray:
        types = np.zeros_like(self.input_ids)
        for id_, value in {pair for visual in self.visuals for pair in visual.token_types[key].items()}:
            types[self.input_ids == id_] = value
        return types


class SampleEncoder:
    def __init__(self, processor: Any, options: DataOptions) -> None:
        self.processor, self.options = processor, options
        self.tokenizer = getattr(processor, "tokenizer", processor)
        if not hasattr(self.tokenizer, "backend_tokenizer"):
            name = type(self.tokenizer).__name__
            raise DataError(f"{name} gives no offsets, and labels need them. Use a tokenizer with a tokenizer.json.")
        self.vision = Vision(processor, options)
        self._literal = LiteralTokenizer(self.tokenizer, self.vision.placeholders.values())
        self._template = ChatTemplate(processor, self._literal)

    def __call__(self, row: Row, effort: Effort) -> Sample | None:
        """The row's sample, or None if it is dropped for its length. Raises `BadRow`."""
        content = read_row(row.load(), markers=bool(self.vision.placeholders))
        if isinstance(content, str):
            return None if effort == "skim" else self._plain(content)
        if content.media and not self.vision.placeholders:
            raise BadRow(f"the row has {content.media[0].kind}s, but the model takes only text")
        root = self.options.media_root
        finder = Finder(
            (Path(root).expanduser().absolute(),) if root else row.source.folders, self.options.allow_remote
        )
        if effort != "skim":
            return self._chat(content, finder, effort)
        for medium in content.media:
            if not isinstance(medium.reference, tuple) and not finder.allow_remote:
                finder.find(medium.reference, medium.kind)
        return None

    def _plain(self, text: str) -> Sample | None:
        ids, _ = self._literal(self._literal.escape(text), add_special_tokens=True)
        if (eos := self.tokenizer.eos_token_id) is not None and eos not in ids[-1:]:
            ids = np.append(ids, eos)
        return self._fit(ids, np.ones(len(ids), dtype=bool))

    def _chat(self, conversation: Conversation, finder: Finder, effort: Effort) -> Sample | None:
        turns, visuals = [], []
        for turn in conversation.turns:
            parts: list[Any] = []
            for part in turn.parts:
                parts += self.vision.see(part, finder, effort) if isinstance(part, Medium) else [part]
            visuals += [part for part in parts if isinstance(part, Visual)]
            turns.append(replace(turn, parts=parts))
        text, spans = self._template.render(replace(conversation, turns=turns))
        learn = np.zeros(len(text), dtype=bool)  # for each character
        for start, end in spans:
            learn[start:end] = True
        text, learn, placed = self._expand(text, learn, visuals) if visuals else (text, learn, [])

        # As in transformers, a processor adds the start token that its template left out, and a tokenizer does not.
        bos = self.tokenizer.bos_token
        ids, offsets = self._literal(text, self.processor is not self.tokenizer and not (bos and text.startswith(bos)))
        before = np.concatenate([[0], np.cumsum(learn)])
        starts = np.minimum(offsets[:, 0], offsets[:, 1] - 1).clip(0)  # some tokenizers trim a blank's range to nothing
        if (sample := self._fit(ids, before[offsets[:, 1]] > before[starts])) is None:
            return None
        kept = offsets[: len(sample.input_ids), 1].max()
        return replace(sample, visuals=[visual for middle, visual in placed if middle < kept])

    def _expand(
        self, text: str, learn: np.ndarray, visuals: list[Visual]
    ) -> tuple[str, np.ndarray, list[tuple[int, Visual]]]:
        """Writes the placeholders out. Also gives each visual with the position of its middle."""
        by_kind = {kind: [visual for visual in visuals if visual.kind == kind] for kind in ("image", "video")}
        for kind, token in self.vision.placeholders.items():
            if text.count(token) != len(by_kind[kind]):
                raise BadRow(f"the model's chat template places {text.count(token)} of {len(by_kind[kind])} {kind}(s)")
        replacements = [[visual.text for visual in group] for group in by_kind.values()]
        (text,), (changes,) = self.processor.get_text_with_replacements([text], *replacements)
        remaining = {kind: iter(group) for kind, group in by_kind.items()}
        pieces, placed, copied = [], [], 0
        for change in changes:
            pieces += [learn[copied : change["span"][0]], np.zeros(len(change["replacement"]), dtype=bool)]
            placed.append((sum(change["new_span"]) // 2, next(remaining[change["type"]])))
            copied = change["span"][1]
        return text, np.concatenate([*pieces, learn[copied:]]), placed

    def _fit(self, ids: np.ndarray, labelled: np.ndarray) -> Sample | None:
        labelled[:1] = False  # nothing predicts the first token, and in a packed row another sample would
        if not labelled.any():
            raise BadRow("no answer: no token is left to learn from")
        labels = np.where(labelled, ids, IGNORE)
        limit = self.options.length_limit
        if limit is None or len(ids) <= limit:
            return Sample(ids, labels)
        if self.options.too_long == "drop" or not labelled[:limit].any():
            return None
        # What follows the last label teaches nothing. Media carry no labels, so this cut is never inside an image.
        end = np.flatnonzero(labelled[:limit])[-1] + 1
        return Sample(ids[:end], labels[:end], cut=True)
