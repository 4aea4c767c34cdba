"""The one form that rows of every layout are read into, so that they give the same tokens however they are written."""

import re
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from sp_train.data.rows.references import Medium

_NOT_A_PATH = re.compile(r"data:|\s*https?://", re.IGNORECASE)


@dataclass(frozen=True)
class ToolCall:
    name: str
    arguments: Any
    id: str | None = None


@dataclass
class Turn:
    role: str
    parts: list[Any]  # each a str or a Medium
    labelled: bool = False
    reasoning: str = ""
    calls: list[ToolCall] = field(default_factory=list)
    name: str | None = None  # of the speaker, or of the tool that answers
    call_id: str | None = None  # of the call that a tool answers

    @property
    def text(self) -> str:
        return "".join(part for part in self.parts if isinstance(part, str))

    def answers(self, call: ToolCall) -> bool:
        return call.id == self.call_id if call.id and self.call_id else call.name == self.name


@dataclass
class Conversation:
    turns: list[Turn]
    tools: list[Any] | None = None
    template_arguments: dict[str, Any] = field(default_factory=dict)
    choices: dict[str, str] = field(default_factory=dict)  # of a multiple-choice question: the options, by letter

    @property
    def media(self) -> list[Medium]:
        return [part for turn in self.turns for part in turn.parts if isinstance(part, Medium)]

    @property
    def paths(self) -> list[str]:
        """Of the media on disk, as the row writes them."""
        references = [medium.reference for medium in self.media]
        files = [file for each in references for file in (each if isinstance(each, tuple) else [each])]
        return [file for file in files if isinstance(file, str) and not _NOT_A_PATH.match(file)]


@dataclass
class Document:
    """Plain text, which gets no chat template."""

    text: str
    context: list[tuple[int, int]] = field(default_factory=list)  # ranges of characters that are not learnt
    learns_end: bool = True  # the end-of-sequence token


class Pair(NamedTuple):
    chosen: Conversation | Document
    rejected: Conversation | Document


Content = Conversation | Document | Pair


def sides_of(content: Content) -> list[Conversation | Document]:
    return list(content) if isinstance(content, Pair) else [content]


def paths_of(content: Content) -> list[str]:
    return [path for side in sides_of(content) if isinstance(side, Conversation) for path in side.paths]


def join_text(parts: list[Any]) -> list[Any]:
    joined: list[Any] = []
    for part in parts:
        if joined and isinstance(part, str) and isinstance(joined[-1], str):
            joined[-1] += part
        else:
            joined.append(part)
    return joined


def split_reasoning(text: str) -> tuple[str, str]:
    """The reasoning that a text opens with, between <think> and </think>, and the answer after it."""
    reasoning, closed, answer = text.partition("</think>")
    if not closed or not reasoning.lstrip().startswith("<think>"):
        return "", text
    return reasoning.lstrip().removeprefix("<think>").strip("\n"), answer.lstrip("\n")
