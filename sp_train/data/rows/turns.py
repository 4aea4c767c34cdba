"""Reads the turns of a conversation. A key that changes what a turn means is honoured or refused."""

import json
import re
import reprlib
from collections.abc import Iterator
from typing import Any

from sp_train.data.errors import BadRow
from sp_train.data.rows.conversation import Turn, join_text, split_reasoning
from sp_train.data.rows.fields import Fields
from sp_train.data.rows.references import (
    KINDS,
    LIST_KEYS,
    PART_KEYS,
    Marker,
    Medium,
    kind_of_file,
    listed_media,
    media_part,
    one_for_each_marker,
    option_name,
)
from sp_train.data.rows.tools import read_calls
from sp_train.data.rows.values import as_flag, as_text, first_of

ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "model", "bot"), "assistant"),
    **dict.fromkeys(("function_call", "tool_call"), "call"),
    **dict.fromkeys(("tool", "observation", "function", "tool_response", "function_response", "ipython"), "tool"),
}
REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
TEXT_KEYS = ("content", "value", "text")
_LEARN_KEYS = ("train", "training", "loss_weight")  # other trainers learn even a user's turn that has one of these
_MASK_KEYS = ("weight", "loss", "loss_scale", "loss_mask", "step_loss_mask", "trainable", *_LEARN_KEYS)
IN_PROMPT = "(in the prompt)"  # a key that marks a turn of a `prompt` column, which is never learnt
_CALL_KEYS = ("tool_calls", "function_call")
_CALL_PARTS = ("tool_call", "function_call", "tool_use")
_TURN_KEYS = {"role", "from", "name", "tool_call_id", *TEXT_KEYS, *_CALL_KEYS, *REASONING_KEYS, *_MASK_KEYS, *LIST_KEYS}
_TURN_KEYS.add(IN_PROMPT)
_TAGGED_FILE = re.compile(r"<(img|image|video|audio)>([^<>]+)</\1>")  # as Qwen-VL and ms-swift write a path
_REFUSED = {
    **dict.fromkeys(("train_detail", "training_detail", "train_details"), "A turn is learnt whole, or has `weight` 0"),
    **dict.fromkeys(("function_calls", "recipient"), "Write calls as `tool_calls`"),
    **dict.fromkeys(("tools", "functions"), "List tools under the row's `tools`"),
    "tool_responses": "Write each result as a turn of the role tool",
    "channel": "Write the analysis as `reasoning_content`, and calls as `tool_calls`",
    "mask": "Give a turn that is not to be learnt `weight` 0",
}


def marked_kinds(takes_media: bool, listed: dict[str, list[Medium]]) -> set[str]:
    """The kinds whose markers, such as "<image>", stand for media. "<audio>" is also HTML, so it needs audio listed."""
    pictures = {"image", "video"} if takes_media or any(listed.values()) else set()
    return pictures | ({"audio"} if listed["audio"] else set())


def read_turns(messages: list[Any], markers: set[str], row: Fields) -> list[Turn]:
    """A marker of another kind than `markers` is text, in a turn that lists no media of its own."""
    turns: list[Turn] = []
    for number, value in enumerate(messages, 1):
        message = row.of(value, f"turn {number}")
        turn = _turn(message, f"turn {number}", markers, row)
        if turn.role != "call":
            turns.append(turn)
        elif turns and turns[-1].role == "assistant" and not turn.reasoning:  # what it says and calls is one turn
            if turns[-1].labelled != turn.labelled and any(key in message for key in _MASK_KEYS):
                raise BadRow(f"turn {number} and the one before it make one turn, but only one of them is to be learnt")
            turns[-1].calls += turn.calls
        else:
            turn.role = "assistant"
            turns.append(turn)
    for number, turn in enumerate(turns, 1):
        if turn.role == "assistant" and not turn.text.strip() and not turn.calls:
            raise BadRow(f"no answer: the assistant's turn (turn {number}) is empty")
    return turns


def role_of(message: dict[str, Any]) -> str | None:
    return ROLES.get(str(first_of(message, "role", "from")).strip().lower())


def _turn(message: dict[str, Any], where: str, markers: set[str], row: Fields) -> Turn:
    if (role := role_of(message)) is None:
        name = first_of(message, "role", "from")
        found = "no `role` or `from`" if name is None else f"the unknown role {reprlib.repr(name)}"
        roles = "system, user (or human), assistant (or gpt), function_call and tool (or observation)"
        raise BadRow(f"{where} has {found}. Roles are {roles}")
    for key, fix in _REFUSED.items():
        if message.get(key) and (key, message[key]) not in (("channel", "final"), ("recipient", "user")):
            raise BadRow(f"{where} has `{key}`, which is not supported. {fix}")
    row.refuse_unknown_numbers(message, _TURN_KEYS, where)
    row.note_ignored(message.keys() - _TURN_KEYS, " of a turn")

    turn = Turn(role, [], _is_labelled(message, role, where), _reasoning(message, where))
    turn.name, turn.call_id = (as_text(message.get(key, ""), f"`{key}`") or None for key in ("name", "tool_call_id"))
    turn.calls = [call for key in _CALL_KEYS if message.get(key) for call in read_calls(message[key])]
    content = first_of(message, *TEXT_KEYS)
    if content is None and role == "user":
        raise BadRow(f"{where} has no `content` or `value`")
    if role == "call":
        if isinstance(content, str):
            inline, content = split_reasoning(content)
            turn.reasoning = turn.reasoning or inline
        turn.calls = turn.calls or read_calls(content)
        return turn
    if role == "tool" and _is_data(content):
        content = json.dumps(content, ensure_ascii=False, default=str)
    listed = listed_media(message)  # as Ollama writes them
    for item in content if isinstance(content, list) else [content]:
        if item is not None:
            turn.parts += _parts(item, turn, where, markers | marked_kinds(False, listed), row)
    if any(listed.values()):
        place_media([turn], listed)
    if role != "assistant" and (turn.calls or turn.reasoning):
        raise BadRow(f"{where} has tool calls or reasoning, which only an assistant's turn can have")
    return turn


def _is_labelled(message: dict[str, Any], role: str, where: str) -> bool:
    if role in ("assistant", "call"):
        return IN_PROMPT not in message and all(as_flag(message[key], key) for key in _MASK_KEYS if key in message)
    for key in _LEARN_KEYS:
        if key in message and as_flag(message[key], key):
            raise BadRow(f"{where} has `{key}` set, but only the assistant's turns are learnt. Remove it")
    return False


def _reasoning(message: dict[str, Any], where: str) -> str:
    texts = {as_text(message[key], f"`{key}` of {where}") for key in REASONING_KEYS if message.get(key)}
    if len({text.strip() for text in texts}) > 1:
        raise BadRow(f"{where} has different reasoning under two keys. Keep `reasoning_content`")
    if not texts and message.get("reasoning_details"):
        raise BadRow(f"{where} has `reasoning_details`, which is not supported. Write its text as `reasoning_content`")
    return min(texts, default="")


def _is_data(content: Any) -> bool:
    """Whether a tool's result is JSON of its own, and not typed parts."""

    def is_part(item: Any) -> bool:
        if not isinstance(item, dict):
            return not isinstance(item, bool | list)
        return _kind_of(item) in ("text", *KINDS) and ("type" in item or len(item) == 1)

    return not all(map(is_part, content if isinstance(content, list) else [content]))


def _kind_of(part: dict[str, Any]) -> str:
    name = part.get("type") or next((key for key in part if key.startswith(("text", *KINDS))), None)
    return re.sub(r"^(input|output)_|_url$", "", str(name).strip().lower())


def _parts(item: Any, turn: Turn, where: str, markers: set[str], row: Fields) -> Iterator[Any]:
    """The texts, media and markers in one item of a turn's content. Reasoning and calls are added to the `turn`."""
    if not isinstance(item, dict):
        yield from _split_text(as_text(item, where), markers)
        return
    part = row.of(item, where)
    kind = _kind_of(part)
    for key in _MASK_KEYS:
        if key in part and as_flag(part[key], key) != turn.labelled:
            raise BadRow(f"a part of {where} has a `{key}` of its own, but a turn is learnt whole or not at all")
    if kind in _CALL_PARTS:
        turn.calls += read_calls(first_of(part, kind, *TEXT_KEYS) or part)
        return
    known = {*PART_KEYS, *(key for key in part if option_name(key, kind))} if kind in KINDS else {*TEXT_KEYS, kind}
    known |= {"type", *_MASK_KEYS}
    row.refuse_unknown_numbers(part, known, f"a part of {where}")
    row.note_ignored(part.keys() - known, " of a part")
    if kind in KINDS:
        yield media_part(part, kind, where)
    elif kind in REASONING_KEYS:
        turn.reasoning += as_text(first_of(part, kind, *TEXT_KEYS), f"the reasoning of {where}")
    elif kind != "text":
        types = "text, image, video, audio, thinking and tool_call"
        raise BadRow(f"{where} has a part of type {reprlib.repr(part.get('type'))}. The types are {types}")
    elif (text := first_of(part, "text", "value", "content")) is None:
        raise BadRow(f"{where} has a text part with no `text`")
    else:
        yield from _split_text(as_text(text, where), markers)


def _split_text(text: str, markers: set[str]) -> Iterator[Any]:
    """Takes out the markers, and the files between tags such as <img>cat.jpg</img>. Other HTML stays text."""
    position = 0
    for match in _TAGGED_FILE.finditer(text) if markers else ():
        tag, path = match[1], match[2].strip()
        if kind_of_file(path) or re.fullmatch(r"https?://\S+", path):
            yield from _split_markers(text[position : match.start()], markers)
            yield Medium("image" if tag == "img" else tag, path)
            position = match.end()
    yield from _split_markers(text[position:], markers)


def _split_markers(text: str, markers: set[str]) -> Iterator[Any]:
    for index, piece in enumerate(re.split(f"<({'|'.join(markers)})>", text) if markers else [text]):
        yield Marker(piece) if index % 2 else piece


def place_media(turns: list[Turn], listed: dict[str, list[Medium]]) -> None:
    """Puts the media that a row lists where its markers are, or else before the first user text."""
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
        media = one_for_each_marker(media, len(slots))
        named = {slot.index for *_, slot in slots if slot.index is not None}
        if named and max(named) >= len(media):
            raise BadRow(f"a part asks for {kind} index {max(named)}, but the row lists {len(media)} {kind}(s)")
        free = [medium for index, medium in enumerate(media) if index not in named]
        if len(free) != sum(slot.index is None for *_, slot in slots):
            raise BadRow(f"{len(slots)} <{kind}> marker(s) do not match the {len(media)} {kind}(s) that the row lists")
        remaining = iter(free)
        for turn, at, slot in slots:
            turn.parts[at] = slot.filled(next(remaining) if slot.index is None else media[slot.index])
    if unmarked:
        if (first := next((turn for turn in turns if turn.role == "user"), None)) is None:
            raise BadRow("the row has media, but no user turn to put them in")
        first.parts[:0] = unmarked


def normalize_text(parts: list[Any]) -> list[Any]:
    """Joins adjacent text, and drops the line break with which some layouts set a marker apart."""
    joined = join_text(parts)
    for at, part in enumerate(joined):
        if isinstance(part, str):
            part = re.sub(r"\A\r?\n", "", part) if at > 0 else part
            joined[at] = re.sub(r"\r?\n\Z", "", part) if at < len(joined) - 1 else part
    return [part for part in joined if part != ""]
