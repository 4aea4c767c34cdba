"""Renders a conversation with the model's chat template, and finds the assistant's turns in the result.

This needs no generation markers, and takes two renderings however many turns there are. One has a numbered mark after
each turn's text. An answer then runs from the assistant's header, which follows the mark before it, through the end
token that follows its own mark or its last tool call. Headers and end tokens are learnt from sample chats.
"""

import json
from bisect import bisect_left, bisect_right
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import accumulate, pairwise
from typing import Any

from sp_train.data.chat.format import TemplateFormat
from sp_train.data.chat.literal import LiteralTokenizer
from sp_train.data.chat.render import Renderer, has_own_text
from sp_train.data.errors import BadRow, DataError
from sp_train.data.processor import takes_argument, template_source
from sp_train.data.records import Part
from sp_train.data.report import Note
from sp_train.data.rows.conversation import Conversation, ToolCall, Turn, join_text, split_reasoning

Span = tuple[int, int]

DROPPED_REASONING = ("dropped", "reasoning")
DROPPED_TEXT = ("dropped", "text beside tool calls")


@dataclass(frozen=True)
class Rendering:
    text: str  # escaped
    spans: dict[int, list[Span]]  # for each labelled turn's number, the ranges of characters to learn from
    notes: set[Note]


class ChatTemplate:
    def __init__(self, processor: Any, literal: LiteralTokenizer) -> None:
        self._processor, self._literal = processor, literal
        self._tokenizer = getattr(processor, "tokenizer", processor)
        self._source = template_source(processor)

    def adapt(self, conversation: Conversation, notes: set[Note]) -> Conversation:
        """The same conversation, in the turns and arguments that this template can write."""
        if not self._source:
            raise DataError(
                f"{self._tokenizer.name_or_path} has no chat template, so it takes only plain `text` rows. "
                "Use the model's instruction-tuned version, or pass --chat-template."
            )
        arguments = {}
        for name, value in conversation.template_arguments.items():
            if takes_argument(self._source, name):
                arguments[name] = value
            elif value and not isinstance(value, bool) and name != "reasoning_effort":  # it is content, not a switch
                raise BadRow(f"the model's chat template has no use for `{name}` of `chat_template_kwargs`")
            else:
                notes.add(("unused", f"`{name[:50]}`"))
        _, format_ = self._format(arguments)
        turns = conversation.turns
        if turns[0].role == "system" and not format_.has_system_role:
            turns = _fold_system_turn(turns)
        if any(len(turn.calls) > 1 for turn in turns) and format_.call_renderer and not format_.writes_several_calls:
            turns = list(_one_call_a_turn(turns))
        if any(_inline_reasoning(turn) for turn in turns) and format_.needs_reasoning_apart:
            turns = [_with_reasoning_apart(turn) for turn in turns]
        return replace(conversation, turns=turns, template_arguments=arguments)

    def render(self, conversation: Conversation, as_prompt: bool = False) -> Rendering:
        """Renders what `adapt` gave. With `as_prompt`, the text ends with the opening of the next answer."""
        renderer, format_ = self._format(conversation.template_arguments)
        for number, turn in enumerate(conversation.turns):
            if turn.calls:
                if format_.call_renderer is None:
                    raise _calls_not_written(number)
                renderer = format_.call_renderer
        text, marks = renderer.marked(conversation, as_prompt)
        if text != renderer.text(conversation, as_prompt):
            raise BadRow("the chat template rewrites the end of a turn, so the answers cannot be located")
        rendering = _Search(text, marks, format_, self._literal).run(conversation.turns)
        if conversation.tools and "tools" not in self._source:
            if format_.call_renderer is None:
                raise BadRow("the model's chat template has no use for `tools`. Pass one that has as --chat-template")
            rendering.notes.add(("unused", "`tools`"))
        return rendering

    def branches(self, conversation: Conversation) -> list[Part]:
        """Ranges of turns that, each rendered as the end of the conversation, give every answer the context it had.

        An answer needs no branch of its own if a later one's text starts with it.
        """
        labelled = [number for number, turn in enumerate(conversation.turns) if turn.labelled]
        if not self.render(conversation).notes & {DROPPED_REASONING, DROPPED_TEXT}:
            return [Part()]
        parts: list[Part] = []
        later = ""
        for number in reversed(labelled):
            own = self.render(branch(conversation, Part(number, number + 1)))
            if later.startswith(own.text[: own.spans[number][-1][1]]):
                parts[-1] = parts[-1]._replace(start=number)
            else:
                parts.append(Part(number, number + 1))
                later = own.text
        return parts[::-1]

    def end_tokens(self) -> set[str]:
        """The added tokens on which a trained model has to stop: those that end its answers and its tool calls."""
        question, answer = Turn("user", ["U"]), Turn("assistant", ["A"], labelled=True)
        thought, call = replace(answer, reasoning="T"), replace(answer, parts=[], calls=[ToolCall("probe", {})])
        ends, inside = set[str](), set[str]()
        for turns in ([question, answer] * 2, [question, thought], [question, call]) if self._source else ():
            with suppress(BadRow):  # not every template writes calls
                rendering = self.render(self.adapt(Conversation(turns), set()))
                for start, stop in (spans[-1] for spans in rendering.spans.values()):
                    text = rendering.text[start:stop].rstrip()
                    for token in self._literal.added.finditer(text):
                        (ends if token.end() == len(text) else inside).add(token[0])
        return ends - inside  # gpt-oss ends an earlier answer with the token that also ends its reasoning

    def _format(self, arguments: dict[str, Any]) -> tuple[Renderer, TemplateFormat]:
        return _learn_format(self._processor, self._literal, json.dumps(arguments, default=str))


@lru_cache(maxsize=16)
def _learn_format(processor: Any, literal: LiteralTokenizer, arguments: str) -> tuple[Renderer, TemplateFormat]:
    renderer = Renderer(processor, literal, json.loads(arguments))
    return renderer, TemplateFormat(renderer, getattr(processor, "tokenizer", processor).eos_token)


def branch(conversation: Conversation, part: Part) -> Conversation:
    """The conversation up to the end of `part`, with the turns before it as context."""
    if not part.stop:
        return conversation
    context = [replace(turn, labelled=False) for turn in conversation.turns[: part.start]]
    return replace(conversation, turns=context + conversation.turns[part.start : part.stop])


class _Search:
    """One pass over a rendered conversation, from answer to answer."""

    def __init__(self, text: str, marks: dict[int, int], format_: TemplateFormat, literal: LiteralTokenizer) -> None:
        self._text, self._marks, self._format, self._literal = text, marks, format_, literal
        self._stops = [0, *sorted(marks.values()), len(text)]
        self._cursor = 0  # the end of the last answer
        self._missing_ends: dict[int, str] = {}  # tokens to insert, by position

    def run(self, turns: list[Turn]) -> Rendering:
        found, notes, asked = {}, set(), 0
        for number, turn in enumerate(turns):
            if has_own_text(turn) and number not in self._marks:
                if not turn.calls:
                    raise BadRow(f"the model's chat template leaves out the {turn.role} turn (turn {number + 1})")
                notes |= {DROPPED_TEXT} if turn.labelled else set()
            if turn.role in ("user", "tool"):
                asked = max(asked, self._marks.get(number, 0))
            if turn.role != "assistant":
                continue
            spans = self._answer(turns, number, max(asked, self._cursor))
            self._cursor = spans[-1][1]
            if turn.labelled:
                found[number] = spans
                reasoning = self._literal.escape(turn.reasoning or _inline_reasoning(turn)).strip()
                if self._text.find(reasoning, spans[0][0], self._cursor) < 0:
                    notes.add(DROPPED_REASONING)
        return self._with_missing_ends(found, notes)

    def _with_missing_ends(self, spans: dict[int, list[Span]], notes: set[Note]) -> Rendering:
        positions = sorted(self._missing_ends)
        tokens = [self._missing_ends[position] for position in positions]
        pieces = [self._text[start:stop] for start, stop in pairwise([0, *positions, len(self._text)])]
        text = "".join(piece + token for piece, token in zip(pieces, [*tokens, ""], strict=True))
        inserted = [0, *accumulate(map(len, tokens))]

        def moved(position: int) -> int:
            return position + inserted[bisect_right(positions, position)]

        return Rendering(text, {turn: [(moved(a), moved(b)) for a, b in own] for turn, own in spans.items()}, notes)

    def _answer(self, turns: list[Turn], number: int, low: int) -> list[Span]:
        turn, mark = turns[number], self._marks.get(number)
        if mark is not None and not turn.calls:
            low = max(low, self._stops[bisect_left(self._stops, mark) - 1])
            start = self._start(turns, number, low, mark)
            return [(start, self._end_of_text(mark))]
        high = self._stop_after(low)
        if high == mark:
            high = self._stop_after(mark)
        start = position = self._start(turns, number, low, high)
        for call in turn.calls:
            name = self._literal.escape(call.name)
            if (position := self._text.find(name, position, high)) < 0:
                raise _calls_not_written(number)
            position += len(name)
        if mark is None or mark < high:
            return [(start, self._end_of_calls(max(position, mark or 0), high, number))]
        # Gemma 4's template writes what is said beside the calls after their results.
        said = mark - len(self._literal.escape(split_reasoning(turn.text)[1]).strip())
        end = self._format.answer_end.match(self._text, mark)
        return [(start, self._end_of_calls(position, high, number)), (said, end.end() if end else mark)]

    def _start(self, turns: list[Turn], number: int, low: int, high: int) -> int:
        if header := self._format.header.search(self._text, low, high):
            return header.end()
        follows = turns[number - 1].role if number else None
        if follows == "tool" and (header := self._format.header_after_result.search(self._text, low, high)):
            return header.end()
        answer = self._literal.escape(turns[number].text).strip()
        if answer and not turns[number].reasoning and self._text.endswith(answer, low, high):
            return high - len(answer)
        if number and low == self._cursor:  # it goes on from the last answer
            return low
        raise BadRow("the start of an answer cannot be located in what the chat template writes")

    def _end_of_text(self, mark: int) -> int:
        if end := self._format.answer_end.search(self._text, mark, self._stop_after(mark)):
            return end.end()
        self._missing_ends[mark] = self._format.eos  # LLaVA's template ends no turn, and a model would never stop
        return mark

    def _end_of_calls(self, low: int, high: int, number: int) -> int:
        for pattern in (self._format.call_end, self._format.answer_end):
            if end := pattern.search(self._text, low, high):
                return end.end()
        if high < len(self._text):
            raise BadRow(f"the model's chat template writes no token that ends turn {number + 1}")
        position = len(self._text.rstrip())
        self._missing_ends[position] = self._format.call_token or self._format.eos
        return position

    def _stop_after(self, position: int) -> int:
        return self._stops[min(bisect_right(self._stops, position), len(self._stops) - 1)]


def _calls_not_written(number: int) -> BadRow:
    return BadRow(f"the model's chat template does not write the tool calls of turn {number + 1}")


def _inline_reasoning(turn: Turn) -> str:
    opens_with_text = turn.role == "assistant" and turn.parts and isinstance(turn.parts[0], str)
    return split_reasoning(turn.parts[0])[0] if opens_with_text else ""


def _with_reasoning_apart(turn: Turn) -> Turn:
    if turn.reasoning or not _inline_reasoning(turn):
        return turn
    reasoning, answer = split_reasoning(turn.parts[0])
    return replace(turn, reasoning=reasoning, parts=[part for part in (answer, *turn.parts[1:]) if part != ""])


def _fold_system_turn(turns: list[Turn]) -> list[Turn]:
    """Opens the first user turn with the system's text, as the makers of models with no system role advise."""
    system, first, *rest = turns
    if first.role != "user":
        return turns
    return [replace(first, parts=join_text([*system.parts, "\n\n", *first.parts])), *rest]


def _one_call_a_turn(turns: list[Turn]) -> Iterator[Turn]:
    """For a model that makes one call at a time: each call is followed by its own result."""
    remaining = deque(turns)
    while remaining:
        turn = remaining.popleft()
        if len(turn.calls) < 2:
            yield turn
            continue
        results = []
        while remaining and remaining[0].role == "tool":
            results.append(remaining.popleft())
        if results and len(results) != len(turn.calls):
            counts = f"{len(turn.calls)} calls have {len(results)} result(s)"
            raise BadRow(f"the model's chat template takes one tool call at a time, and {counts}")
        for number, call in enumerate(turn.calls):
            yield replace(turn, calls=[call]) if number == 0 else Turn("assistant", [], turn.labelled, calls=[call])
            if results:
                yield results.pop(next((at for at, result in enumerate(results) if result.answers(call)), 0))
