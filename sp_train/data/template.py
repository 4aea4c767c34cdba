"""Renders a conversation with the model's chat template, and finds the assistant's turns in the result.

This needs no generation markers, and takes two renderings however many turns there are. One has a numbered mark after
each turn's text. An answer then runs from the assistant's header, which follows the mark before it, through the end
token that follows its own. Header and end token are learnt from a sample chat.
"""

import re
from bisect import bisect_left, bisect_right
from dataclasses import replace
from functools import cached_property
from typing import Any

from sp_train.data.conversation import Conversation, Turn, join_text
from sp_train.data.errors import BadRow, DataError
from sp_train.data.literal import MARK, LiteralTokenizer

Span = tuple[int, int]


class ChatTemplate:
    def __init__(self, processor: Any, literal: LiteralTokenizer) -> None:
        self._tokenizer = getattr(processor, "tokenizer", processor)
        self._renderer = processor if processor.chat_template else self._tokenizer
        self._typed_parts = processor is not self._tokenizer
        self._literal = literal

    def render(self, conversation: Conversation) -> tuple[str, list[Span]]:
        """The escaped text, and the ranges of its characters to learn from."""
        if not self._renderer.chat_template:
            raise DataError(
                f"{self._tokenizer.name_or_path} has no chat template, so it takes only plain `text` rows. "
                "Use the model's instruction-tuned version, or put a chat_template.jinja in its folder."
            )
        if conversation.turns[0].role == "system" and not self._has_system_role:
            conversation = _fold_system_turn(conversation)
        text, marks = self._render_marked(conversation)
        if text != self._render(conversation):
            raise BadRow("the chat template rewrites the end of a turn, so the answers cannot be located")
        stops = [0, *sorted(marks.values()), len(text)]
        pieces, spans = [], []
        copied = added = cursor = 0
        for number, turn in enumerate(conversation.turns):
            if turn.text.strip() and number not in marks:
                raise BadRow(f"the model's chat template leaves out the {turn.role} turn (turn {number + 1})")
            if turn.role != "assistant":
                continue
            if (mark := marks.get(number)) is None:  # only tool calls
                low = max(cursor, marks.get(number - 1, 0))
            else:
                low = max(cursor, stops[bisect_left(stops, mark) - 1])
            high = stops[min(bisect_right(stops, mark or low), len(stops) - 1)]
            start = self._answer_start(text, turn, low, mark or high)
            end = self._end_token.search(text, mark or start, high)
            for call in turn.fields.get("tool_calls", ()):
                if end is None or call["function"]["name"] not in text[start : end.start()]:
                    raise BadRow(f"the model's chat template does not write the tool calls of turn {number + 1}")
            cursor = end.end() if end else marks[number]
            start += added
            if end is None:  # LLaVA's template ends no turn, and the model would never learn to stop
                pieces += [text[copied:cursor], self._tokenizer.eos_token or ""]
                copied, added = cursor, added + len(pieces[-1])
            if turn.labelled:
                spans.append((start, cursor + added))
        return "".join([*pieces, text[copied:]]), spans

    def _answer_start(self, text: str, turn: Turn, low: int, high: int) -> int:
        for header in self._headers:
            if (found := text.find(header, low, high)) >= 0:
                return found + len(header)
        answer = self._literal.escape(turn.text).strip()
        if answer and text.endswith(answer, low, high):
            return high - len(answer)
        raise BadRow("the start of an answer cannot be located in what the chat template writes")

    @cached_property
    def _has_system_role(self) -> bool:
        try:
            return 0 in self._render_marked(Conversation([Turn("system", ["S"]), *_sample_chat().turns]))[1]
        except BadRow:
            return False

    @cached_property
    def _headers(self) -> list[str]:
        """What ends the prompt of an answer. Reasoning templates open the last answer differently from the others."""
        question = Conversation(_sample_chat().turns[:1])
        closed, prompted = (self._render(question, True, prompt).rpartition(MARK)[2] for prompt in (False, True))
        text, marks = self._render_marked(_sample_chat())
        headers = []
        for number in (3, 1):
            between = text[marks[number - 1] : marks[number] - 1]
            if prompted == closed:  # the user's turn ends with the prompt, as in "[/INST]"
                headers.append(between.rstrip(" "))
            else:
                common = between[: _agreeing(between, prompted)]
                headers.append(common[_agreeing(common, closed) :])
        # A prompt that ends in "<think>" shares a "<" with an answer that starts with "</think>".
        return [header.removesuffix("<") for header in headers if header.strip()]

    @cached_property
    def _end_token(self) -> re.Pattern[str]:
        text, marks = self._render_marked(_sample_chat())
        following = (self._literal.special.match(text[marks[number] :].lstrip()) for number in (1, 3))
        tokens = [match[0] for match in following if match] + [self._tokenizer.eos_token]
        return re.compile("|".join(re.escape(token) for token in tokens if token) or "(?!)")

    def _render_marked(self, conversation: Conversation) -> tuple[str, dict[int, int]]:
        """The text, and where each turn's own text ends in it."""
        pieces = re.split(rf"{MARK}(\d+){MARK}", self._render(conversation, marked=True))
        marks, position = {}, 0
        for before, number in zip(pieces[::2], pieces[1::2], strict=False):
            position += len(before)
            marks[int(number)] = position
        return "".join(pieces[::2]), marks

    def _render(self, conversation: Conversation, marked: bool = False, prompt: bool = False) -> str:
        messages = [
            self._message(turn, f"{MARK}{number}{MARK}" if marked else "")
            for number, turn in enumerate(conversation.turns)
        ]
        tools = self._literal.escape(conversation.tools)
        try:
            return self._renderer.apply_chat_template(
                messages, tools=tools, tokenize=False, add_generation_prompt=prompt
            )
        except Exception as error:  # a template is a program, and may raise anything
            raise BadRow(f"the model's chat template refuses the conversation: {error}") from None

    def _message(self, turn: Turn, mark: str) -> dict[str, Any]:
        parts = [
            {"type": "text", "text": self._literal.escape(part)} if isinstance(part, str) else {"type": part.kind}
            for part in turn.parts or [""]
        ]
        if last := next((part for part in reversed(parts) if part.get("text", "").strip()), None):
            body = last["text"].rstrip()  # the mark must not shield blanks from a template that trims them
            last["text"] = body + mark + last["text"][len(body) :]
        content = parts if self._typed_parts else parts[0]["text"]
        return {**self._literal.escape(turn.fields), "role": turn.role, "content": content}


def _fold_system_turn(conversation: Conversation) -> Conversation:
    """Opens the first user turn with the system's text, as the makers of models with no system role advise."""
    system, first, *rest = conversation.turns
    if first.role != "user":
        return conversation
    parts = [*system.parts, "\n\n", *first.parts]
    return replace(conversation, turns=[replace(first, parts=join_text(parts)), *rest])


def _agreeing(one: str, other: str) -> int:
    """The length of the start that two strings share."""
    return next((at for at, (a, b) in enumerate(zip(one, other, strict=False)) if a != b), min(len(one), len(other)))


def _sample_chat() -> Conversation:
    return Conversation([Turn(role, [role[0].upper()]) for role in ("user", "assistant") * 2])
