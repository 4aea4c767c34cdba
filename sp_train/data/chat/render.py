"""Hands a conversation to the model's chat template."""

import json
import re
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from sp_train.data.chat.literal import MARK, LiteralTokenizer
from sp_train.data.errors import BadRow
from sp_train.data.processor import template_owner
from sp_train.data.rows.conversation import Conversation, ToolCall, Turn, split_reasoning
from sp_train.data.rows.turns import REASONING_KEYS


class CallStyle(NamedTuple):
    """What a template asks of a turn with tool calls."""

    needs_ids: bool = False  # of nine letters or digits, as Mistral's
    needs_json_text: bool = False  # for the arguments


@dataclass(frozen=True)
class Renderer:
    processor: Any
    literal: LiteralTokenizer
    arguments: dict[str, Any]
    style: CallStyle = CallStyle()  # noqa: RUF009  (a tuple)

    def text(self, conversation: Conversation, prompt: bool = False, marked: bool = False) -> str:
        turns = _with_ids(conversation.turns) if self.style.needs_ids else conversation.turns
        messages = [self._message(turn, f"{MARK}{at}{MARK}" if marked else "") for at, turn in enumerate(turns)]
        extras = self.literal.escape({**self.arguments, "tools": conversation.tools})
        try:
            owner = template_owner(self.processor)
            return owner.apply_chat_template(messages, tokenize=False, add_generation_prompt=prompt, **extras)
        except Exception as error:  # a template is a program, and may raise anything
            raise BadRow(f"the model's chat template refuses the conversation: {error}") from None

    def marked(self, conversation: Conversation, prompt: bool = False) -> tuple[str, dict[int, int]]:
        """The text, and for each turn's number where that turn's own text ends in it."""
        pieces = re.split(rf"{MARK}(\d+){MARK}", self.text(conversation, prompt, marked=True))
        marks, position = {}, 0
        for before, number in zip(pieces[::2], pieces[1::2], strict=False):
            position += len(before)
            marks[int(number)] = position
        return "".join(pieces[::2]), marks

    def _message(self, turn: Turn, mark: str) -> dict[str, Any]:
        parts = [
            {"type": "text", "text": self.literal.escape(part)} if isinstance(part, str) else {"type": part.kind}
            for part in turn.parts or [""]
        ]
        last = next((part for part in reversed(parts) if part.get("text", "").strip()), None)
        if mark and last and has_own_text(turn):
            # The mark must not shield blanks from a template that trims them, nor hide the tag that Qwen3's looks for.
            body = last["text"].rstrip().removesuffix("</tool_response>" if turn.role == "user" else "")
            last["text"] = body + mark + last["text"][len(body) :]
        content = parts if hasattr(self.processor, "tokenizer") else parts[0]["text"]
        fields = {
            **dict.fromkeys(REASONING_KEYS, turn.reasoning),  # each template reads one of them
            "tool_calls": [self._call(call) for call in turn.calls],
            "tool_call_id": turn.call_id,
            "name": turn.name,
        }
        given = {key: value for key, value in fields.items() if value}
        return {**self.literal.escape(given), "role": turn.role, "content": content}

    def _call(self, call: ToolCall) -> dict[str, Any]:
        arguments = call.arguments
        if self.style.needs_json_text and not isinstance(arguments, str):
            arguments = json.dumps(arguments, ensure_ascii=False, default=str)
        function = {"name": call.name, "arguments": arguments}
        return {**({"id": call.id} if call.id else {}), "type": "function", "function": function}


def has_own_text(turn: Turn) -> bool:
    """Whether a turn has text that every template should write: reasoning does not count."""
    return bool((split_reasoning(turn.text)[1] if turn.role == "assistant" else turn.text).strip())


def _with_ids(turns: list[Turn]) -> list[Turn]:
    """Numbers the calls whose ids are missing or of another form, and their results to match."""
    numbered, count = [], 0
    unanswered: list[tuple[ToolCall, str]] = []
    for turn in turns:
        if turn.calls:
            ids = [call.id or "" for call in turn.calls]
            ids = [id_ if len(id_) == 9 and id_.isalnum() else f"call{count + at:05d}" for at, id_ in enumerate(ids)]
            count += len(ids)
            unanswered = list(zip(turn.calls, ids, strict=True))
            turn = replace(turn, calls=[replace(call, id=id_) for call, id_ in unanswered])
        elif turn.role == "tool" and unanswered:
            at = next((at for at, (call, _) in enumerate(unanswered) if turn.answers(call)), 0)
            turn = replace(turn, call_id=unanswered.pop(at)[1])
        numbered.append(turn)
    return numbered
