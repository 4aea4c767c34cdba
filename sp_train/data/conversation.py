"""Turns a row of any layout into one form, so that a conversation gives the same tokens however it is written."""

import json
import re
import reprlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from sp_train.data import limits
from sp_train.data.errors import BadRow
from sp_train.data.media.references import KINDS, Marker, Medium, listed_media, media_part
from sp_train.data.media.references import Reference as Reference
from sp_train.data.values import as_list, as_text, decoded, fields_of, first_of

ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "model", "bot"), "assistant"),
    **dict.fromkeys(("tool", "observation", "function"), "tool"),
}
_TEMPLATE_FIELDS = ("tool_calls", "tool_call_id", "name", "reasoning_content", "thinking")


@dataclass
class Turn:
    role: str
    parts: list[Any]  # each a str or a Medium
    fields: dict[str, Any] = field(default_factory=dict)  # handed to the chat template as they are
    labelled: bool = False

    @property
    def text(self) -> str:
        return "".join(part for part in self.parts if isinstance(part, str))


@dataclass
class Conversation:
    turns: list[Turn]
    tools: list[Any] | None = None

    @property
    def media(self) -> list[Medium]:
        return [part for turn in self.turns for part in turn.parts if isinstance(part, Medium)]


def read_row(value: Any, markers: bool = True) -> Conversation | str:
    """The conversation in a row, or its plain text. With `markers` off, "<image>" in a row without media is text."""
    row = fields_of(value, "a row")
    if row.get("audio") or row.get("audios"):
        raise BadRow("the row has audio, which is not supported")
    listed = listed_media(row)
    messages = _messages(row)
    if messages is None:
        if any(listed.values()):
            raise BadRow("a plain `text` row cannot hold images or videos. Write it as `messages`")
        if not (text := as_text(row["text"], "`text`")).strip():
            raise BadRow("`text` is empty")
        _check_length(len(text))
        return text

    turns = [_turn(message, number, markers or any(listed.values())) for number, message in enumerate(messages, 1)]
    if row.get("system") and not (turns and turns[0].role == "system"):
        turns.insert(0, Turn("system", [as_text(row["system"], "`system`")]))
    _fill_slots(turns, listed)
    for turn in turns:
        turn.parts = _tidy(turn.parts)
    tools = decoded(row.get("tools")) or None
    extras = json.dumps([tools, *(turn.fields for turn in turns if turn.fields)], ensure_ascii=False, default=str)
    _check_length(sum(len(turn.text) for turn in turns) + len(as_text(extras, "a tool, a name or a reasoning field")))
    if not any(turn.labelled for turn in turns):
        raise BadRow("no answer: the conversation has no assistant turn to learn from")
    return Conversation([turn for turn in turns if turn.parts or turn.role != "system"], tools)


def _messages(row: dict[str, Any]) -> list[Any] | None:
    """The row's turns as it wrote them; None for plain text."""
    for key in ("messages", "conversations", "conversation"):
        if key in row:
            if not isinstance(messages := decoded(row[key]), list):
                raise BadRow(f"`{key}` must be a list of turns, not {reprlib.repr(messages)}")
            return messages
    if "instruction" in row or ("input" in row and "output" in row):
        history = decoded(row.get("history")) or []
        if not isinstance(history, list) or not all(isinstance(pair, list) and len(pair) == 2 for pair in history):
            raise BadRow("`history` must be a list of [question, answer] pairs")
        question = "\n\n".join(
            filter(None, (as_text(row.get(key, ""), f"`{key}`") for key in ("instruction", "input")))
        )
        pairs = [*history, (question, first_of(row, "output", "response"))]
        return [{"role": r, "content": c} for pair in pairs for r, c in zip(("user", "assistant"), pair, strict=True)]
    if "prompt" in row and ("completion" in row or "response" in row or "text" not in row):
        sides = {"user": row["prompt"], "assistant": first_of(row, "completion", "response")}
        turns = [side if isinstance(side, list) else [{"role": role, "content": side}] for role, side in sides.items()]
        return [*({**fields_of(turn, "a turn"), "weight": 0} for turn in turns[0]), *turns[1]]
    if "text" in row:
        return None
    expected = "`messages`, `conversations`, `instruction`, `prompt` or `text`"
    raise BadRow(f"the row has no {expected}. Its keys with a value are {reprlib.repr(list(row))}")


def _turn(value: Any, number: int, markers: bool) -> Turn:
    message = fields_of(value, f"turn {number}")
    name = first_of(message, "role", "from")
    if (role := ROLES.get(name.strip().lower()) if isinstance(name, str) else None) is None:
        found = "no `role` or `from`" if name is None else f"the unknown role {reprlib.repr(name)}"
        raise BadRow(f"turn {number} has {found}. Roles are system, user (or human), assistant (or gpt) and tool")
    content = first_of(message, "content", "value", "text")
    if content is None and role == "user":
        raise BadRow(f"turn {number} has no `content` or `value`")
    listed = listed_media(message)  # as Ollama writes them
    markers = markers or any(listed.values())
    items = content if isinstance(content, list) else [content]
    parts = [part for item in items if item is not None for part in _parts(item, f"turn {number}", markers)]
    fields = {key: message[key] for key in _TEMPLATE_FIELDS if message.get(key)}
    if "tool_calls" in fields:
        fields["tool_calls"] = [_tool_call(call) for call in as_list(decoded(fields["tool_calls"]))]
    turn = Turn(role, parts, fields, labelled=role == "assistant" and message.get("weight") != 0)
    if any(listed.values()):
        _fill_slots([turn], listed)
    if role == "assistant" and not turn.text.strip() and "tool_calls" not in fields:
        raise BadRow(f"no answer: the assistant's turn (turn {number}) is empty")
    return turn


def _parts(item: Any, where: str, markers: bool) -> Iterator[Any]:
    if isinstance(item, dict):
        part = fields_of(item, where)
        name = part.get("type") or next((key for key in part if key.startswith(("text", *KINDS))), None)
        kind = re.sub(r"^(input|output)_|_url$", "", str(name).strip().lower())
        if kind in KINDS:
            yield media_part(part, kind, where)
            return
        if kind != "text":
            raise BadRow(f"{where} has a part of type {reprlib.repr(name)}. The types are text, image and video")
        if (item := first_of(part, "text", "value", "content")) is None:
            raise BadRow(f"{where} has a text part with no `text`")
    text = as_text(item, where)
    for index, piece in enumerate(re.split(r"<(image|video)>", text) if markers else [text]):
        yield Marker(piece) if index % 2 else piece


def _fill_slots(turns: list[Turn], listed: dict[str, list[Medium]]) -> None:
    parts = [part for turn in turns for part in turn.parts]
    if listed["video"] and not listed["image"] and not any(getattr(part, "kind", "") == "video" for part in parts):
        for turn in turns:  # LLaVA's video sets mark a video with <image>
            turn.parts = [Marker("video") if part == Marker("image") else part for part in turn.parts]
    unmarked: list[Medium] = []
    for kind, media in listed.items():
        own = [(turn, at, part) for turn in turns for at, part in enumerate(turn.parts) if not isinstance(part, str)]
        slots = [(turn, at, part) for turn, at, part in own if isinstance(part, Marker) and part.kind == kind]
        inline = [part for *_, part in own if isinstance(part, Medium) and part.kind == kind]
        if not slots and not inline:
            unmarked += media
            continue
        if not slots and media in ([], inline):
            continue
        named = {slot.index for *_, slot in slots if slot.index is not None}
        if named and max(named) >= len(media):
            raise BadRow(f"a part asks for {kind} index {max(named)}, but the row lists {len(media)} {kind}(s)")
        free = [medium for index, medium in enumerate(media) if index not in named]
        if len(free) != sum(slot.index is None for *_, slot in slots):
            raise BadRow(f"{len(slots)} <{kind}> marker(s) do not match the {len(media)} {kind}(s) that the row lists")
        remaining = iter(free)
        for turn, at, slot in slots:
            turn.parts[at] = next(remaining) if slot.index is None else media[slot.index]
    if unmarked:
        if (first := next((turn for turn in turns if turn.role == "user"), None)) is None:
            raise BadRow("the row has images or videos, but no user turn to put them in")
        first.parts[:0] = unmarked


def join_text(parts: list[Any]) -> list[Any]:
    joined: list[Any] = []
    for part in parts:
        if joined and isinstance(part, str) and isinstance(joined[-1], str):
            joined[-1] += part
        else:
            joined.append(part)
    return joined


def _tidy(parts: list[Any]) -> list[Any]:
    """Joins adjacent text, and drops the line break with which some layouts set a marker apart."""
    joined = join_text(parts)
    for at, part in enumerate(joined):
        if isinstance(part, str):
            part = re.sub(r"\A\r?\n", "", part) if at > 0 else part
            joined[at] = re.sub(r"\r?\n\Z", "", part) if at < len(joined) - 1 else part
    return [part for part in joined if part != ""]


def _tool_call(value: Any) -> dict[str, Any]:
    """OpenAI writes a call's arguments as a string of JSON, and chat templates take an object."""
    call = fields_of(value, "a tool call")
    function = fields_of(call.get("function", call), "a tool call")
    if not isinstance(function.get("name"), str):
        raise BadRow("a tool call has no `name`")
    function = {"name": function["name"], "arguments": decoded(function.get("arguments", {}))}
    return {**({"id": call["id"]} if "id" in call else {}), "type": "function", "function": function}


def _check_length(characters: int) -> None:
    if characters > limits.MAX_TEXT_CHARACTERS:
        raise BadRow(f"the text has {characters:,} characters, over the limit of {limits.MAX_TEXT_CHARACTERS:,}")
