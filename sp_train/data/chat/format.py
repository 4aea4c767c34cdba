"""Learns from sample chats how a chat template opens and ends an answer, and what it can write at all."""

import itertools
import re
from dataclasses import replace
from functools import cached_property

from sp_train.data.chat.literal import any_of
from sp_train.data.chat.render import CallStyle, Renderer
from sp_train.data.errors import BadRow
from sp_train.data.rows.conversation import Conversation, ToolCall, Turn
from sp_train.data.rows.values import common_start

_QUESTION = Turn("user", ["U"])
_ANSWER = Turn("assistant", ["A"])
_CALLS = [ToolCall("first_probe", {"key": "first value"}), ToolCall("last_probe", {"key": "last value"})]
_THOUGHT = "a sample thought"


class TemplateFormat:
    def __init__(self, renderer: Renderer, eos: str | None) -> None:
        self._plain, self.eos = renderer, eos or ""
        self._tokens = renderer.literal.added

    @cached_property
    def has_system_role(self) -> bool:
        return 0 in self._try(self._plain, Turn("system", ["S"]), _QUESTION, _ANSWER, _QUESTION, _ANSWER)[1]

    @cached_property
    def needs_reasoning_apart(self) -> bool:
        """Whether it writes reasoning that comes in a field of its own, and does not look for it in the text."""
        inline = Turn("assistant", [f"<think>\n{_THOUGHT}\n</think>\n\nA"])
        apart = replace(_ANSWER, reasoning=_THOUGHT)
        as_inline, as_apart = (self._try(self._plain, _QUESTION, answer)[0] for answer in (inline, apart))
        return _THOUGHT in as_apart and as_inline.split() != as_apart.split()

    @cached_property
    def call_renderer(self) -> Renderer | None:
        """The renderer that gets the template to write a tool call; None if it writes none."""
        for needs in itertools.product((False, True), repeat=len(CallStyle._fields)):
            renderer = replace(self._plain, style=CallStyle(*needs))
            text, _ = self._try(renderer, *_exchange(_CALLS[1:]))
            if "last value" in text and str(_CALLS[1].arguments) not in text:  # that would be Python, not JSON
                return renderer
        return None

    @cached_property
    def writes_several_calls(self) -> bool:
        text, _ = self._try(self.call_renderer or self._plain, *_exchange(_CALLS))
        return "first value" in text and "last value" in text

    @cached_property
    def header(self) -> re.Pattern[str]:
        """Matches the assistant's header. It includes a prefilled opening, such as <think>, if the answer has one."""
        closed, prompted = (_after(0, *self._plain.marked(Conversation([_QUESTION]), on)) for on in (False, True))
        text, marks = self._chat
        between = [text[marks[number - 1] : marks[number] - 1] for number in (3, 1)]
        if prompted == closed:  # the user's turn ends with the prompt, as in "[/INST]"
            return any_of(header.rstrip(" ") for header in between)
        thinking, thinking_marks = self._try(self._plain, _QUESTION, replace(_ANSWER, reasoning=_THOUGHT))
        answers = filter(None, [*between, _after(0, thinking, thinking_marks)])
        bare = min((self._whole_tags(common_start(answer, prompted)) for answer in answers), key=len, default="")
        bare = bare.partition("<think>")[0]
        return any_of(start[len(self._whole_tags(common_start(start, closed))) :] for start in (prompted, bare))

    @cached_property
    def header_after_result(self) -> re.Pattern[str]:
        """Some templates let an answer follow a tool's result with no header: there it starts where the result ends."""
        renderer = self.call_renderer or self._plain
        question, call, result, answer = _exchange(_CALLS[1:])
        text, marks = self._try(renderer, question, call, result, answer)
        before_answer = text[marks[2] : marks[3] - 1] if {2, 3} <= marks.keys() else ""
        before_call = _after(2, *self._try(renderer, question, call, result, call))
        shared = self._whole_tags(common_start(before_answer, before_call))
        # Mistral writes the call's id between a result and its last token, so no row has the whole of `shared`.
        last_token = max((token.start() for token in self._tokens.finditer(shared)), default=0)
        return any_of([before_answer.rstrip(" "), shared, shared[last_token:]])

    @cached_property
    def answer_end(self) -> re.Pattern[str]:
        """The tokens with which a model ends an answer."""
        middle, last = (self._closing(_after(number, *self._chat)) for number in (1, 3))
        if shared := self._leading_tokens(common_start(middle, last)):
            return any_of(["".join(shared).strip(), self.eos])
        return any_of(
            [*(token.strip() for text in (middle, last) for token in self._leading_tokens(text)[:1]), self.eos]
        )

    @cached_property
    def call_token(self) -> str | None:
        """The token with which a model ends its tool calls, where that is not how it ends an answer."""
        renderer = self.call_renderer or self._plain
        turns = _exchange(_CALLS if self.writes_several_calls else _CALLS[1:])
        text, marks = self._try(renderer, *turns)
        middle = text[: marks.get(2, 0)].rpartition("last value")[2]
        last = self._closing(self._try(renderer, *turns[:2])[0].rpartition("last value")[2])
        if not middle or self.answer_end.search(middle):
            return None
        shared = len(common_start(middle, last))
        tokens = list(self._tokens.finditer(middle))
        if self._leading_tokens(self._closing(_after(3, *self._chat))):
            return next((token[0] for token in reversed(tokens) if token.end() <= shared), None)
        # It closes no turn, as GLM's: the model stops by writing the token that opens the next one.
        return next((token[0] for token in tokens if token.end() > shared), None)

    @cached_property
    def call_end(self) -> re.Pattern[str]:
        return any_of([self.call_token]) if self.call_token else self.answer_end

    @cached_property
    def _chat(self) -> tuple[str, dict[int, int]]:
        text, marks = self._plain.marked(Conversation([_QUESTION, _ANSWER] * 2))
        if len(marks) < 4:
            raise BadRow("the model's chat template leaves out turns of a plain conversation")
        return text, marks

    def _closing(self, text: str) -> str:
        """What follows a turn, up to the next answer's header."""
        return self.header.split(text, maxsplit=1)[0]

    def _leading_tokens(self, text: str) -> list[str]:
        """The added tokens that `text` starts with, each with the blanks before it."""
        tokens, position = [], 0
        for token in self._tokens.finditer(text):
            if text[position : token.start()].strip():
                break
            tokens.append(text[position : token.end()])
            position = token.end()
        return tokens

    @staticmethod
    def _whole_tags(text: str) -> str:
        """Two texts that part at "<think>" and "</think>" still share a "<", which is no token of either."""
        return re.sub(r"<[^<>\s]*\Z", "", text)

    @staticmethod
    def _try(renderer: Renderer, *turns: Turn) -> tuple[str, dict[int, int]]:
        try:
            return renderer.marked(Conversation(list(turns)))
        except BadRow:
            return "", {}


def _exchange(calls: list[ToolCall]) -> list[Turn]:
    results = [Turn("tool", ["R"], name=call.name) for call in calls]
    return [_QUESTION, Turn("assistant", [], calls=calls), *results, _ANSWER]


def _after(number: int, text: str, marks: dict[int, int]) -> str:
    return text[marks.get(number, 0) :]
