"""Rows as questions, for evaluation and reinforcement learning: a prompt, and a reference answer if there is one."""

import json
from dataclasses import replace
from functools import cached_property
from typing import Any

from sp_train.data.encode import Sample, SampleEncoder
from sp_train.data.errors import BadRow
from sp_train.data.prefixes import prefix_key
from sp_train.data.records import Row
from sp_train.data.rows.choices import choices_in, letter_of
from sp_train.data.rows.conversation import Conversation, Document, Pair, Turn, paths_of, split_reasoning
from sp_train.data.rows.values import fields_of, first_of

_ID_KEYS = ("id", "question_id", "qid", "uid", "uuid", "_id", "sample_id", "idx", "index")


class Question:
    """Making one only parses the row. Its media are measured when a sample is first asked for, and only once.

    Each step may raise `BadRow`. The samples are never cut or dropped for their length.
    """

    def __init__(self, row: Row, encoder: SampleEncoder) -> None:
        self.row, self._encoder = row, encoder
        self.fields: dict[str, Any] = row.load()
        content = encoder.rows.read(self.fields, set(), needs_answer=False)
        self._content = content.chosen if isinstance(content, Pair) else content

    @property
    def id(self) -> Any:
        return first_of(fields_of(self.fields, "a row"), *_ID_KEYS)

    @property
    def media_paths(self) -> list[str]:
        return paths_of(self._content)

    @property
    def is_document(self) -> bool:
        return isinstance(self._content, Document)

    @cached_property
    def choices(self) -> dict[str, str]:
        """The options of a multiple-choice row by letter, from a column or else from the question's own lines."""
        if isinstance(self._content, Document):
            return {}
        asked = [turn.text for turn in self._content.turns if turn.role == "user"]
        listed = choices_in(asked[-1]) if asked else {}
        return self._content.choices or (listed if self._answer is None or letter_of(self._answer, listed) else {})

    def option_as_answer(self, letter: str) -> str:
        """An option, written as the row writes its answer: as its letter, as its text, or as both."""
        answer, own = (self._answer or "").strip(), self.reference
        if own not in self.choices or answer == own:
            return letter
        if answer == self.choices[own]:
            return self.choices[letter]
        before, _, after = answer.upper().partition(own)
        label = f"{before}{letter}{after[:1]}"  # as in "(B)" or "B."
        return f"{label} {self.choices[letter]}" if after[1:].strip() else label

    @property
    def prefix(self) -> int:
        """The same for rows that open with the same video, images or document; 0 for a row with none."""
        return prefix_key(self._content, self.row) if isinstance(self._content, Conversation) else 0

    @property
    def reference(self) -> str | None:
        """The last answer without its reasoning. For multiple choice, it is the letter."""
        return self._answer and (letter_of(self._answer, self.choices) or self._answer)

    def prompt(self) -> Sample:
        """All that comes before the last answer, ending with the template's generation prompt. It has no labels."""
        return self._encoder.whole_sample(self._followed_by(), as_prompt=True)

    def answered(self, text: str | None = None) -> Sample | None:
        """The prompt with `text` as its only labelled answer. With no `text`, the sample that training would use."""
        if text is not None:
            return self._encoder.whole_sample(self._followed_by(Turn("assistant", [text], labelled=True)))
        if isinstance(self._content, Document):
            return self._encoder.whole_sample(self._content)
        has_answer = self.reference is not None and any(turn.labelled for turn in self._content.turns)
        return self._encoder.whole_sample(self._measured) if has_answer else None

    @cached_property
    def _answer(self) -> str | None:
        if isinstance(self._content, Document) or (last := self._content.turns[-1]).role != "assistant":
            return None
        calls = [json.dumps({"name": call.name, "arguments": call.arguments}, default=str) for call in last.calls]
        return "\n".join(filter(None, (split_reasoning(last.text)[1], *calls)))

    @cached_property
    def _measured(self) -> Conversation:
        if isinstance(self._content, Document):
            raise BadRow("the row is plain text, which has no prompt to answer")
        return self._encoder.measure(self._content, self.row.source, "train", set())

    def _followed_by(self, *answer: Turn) -> Conversation:
        turns = self._measured.turns if self.reference is None else self._measured.turns[:-1]
        return replace(self._measured, turns=[*(replace(turn, labelled=False) for turn in turns), *answer])
