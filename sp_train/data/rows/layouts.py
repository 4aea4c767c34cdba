"""Reads a row of any layout. A key that changes what a sample means is honoured or refused, and others are counted."""

import json
import reprlib
from typing import Any

from sp_train.data.errors import BadRow, WrongTask
from sp_train.data.report import Note
from sp_train.data.rows.conversation import Content, Conversation, Document, Pair, Turn
from sp_train.data.rows.references import KINDS, LIST_KEYS, listed_media
from sp_train.data.rows.tools import connect, read_tools
from sp_train.data.rows.turns import REASONING_KEYS, ignored, marked_kinds, place_media, read_turns, role_of, tidy
from sp_train.data.rows.values import as_flag, as_list, as_text, common_start, decoded, fields_of

_TURNS = ("messages", "conversations", "conversation")
_PROMPTS = ("prompt", "query", "question")
_ANSWERS = ("completion", "response", "output", "answer")
_CHOSEN = ("chosen", "chosen_response", "chosen_messages")
_REJECTED = ("rejected", "rejected_response", "rejected_messages")
MAIN_KEYS = (*_TURNS, "instruction", "input", *_PROMPTS, "chosen", "text")  # one of them makes a row a sample
LAYOUT_KEYS = {
    *MAIN_KEYS,
    *_ANSWERS,
    *_CHOSEN,
    *_REJECTED,
    *LIST_KEYS,
    "system",
    "history",
    "context",
    "tools",
    "label",
}

_TEMPLATE_SWITCHES = ("enable_thinking", "reasoning_effort")  # which some formats keep beside the messages
_REFUSED = {
    **dict.fromkeys((f"rejected_{kind}s" for kind in KINDS), "the two sides of a pair share the row's media"),
    **dict.fromkeys(("completion_mask", "assistant_masks", "loss_mask"), "masks of tokens are not read: mask turns"),
    "objects": "boxes are not filled in. Write them into the text",
    "margin": "pairs have no margins here",
}


class _Fields:
    """A row's fields. It keeps track of which have been read."""

    def __init__(self, value: Any) -> None:
        self.values = fields_of(value, "a row")
        self.unread = self.values.keys() - LIST_KEYS

    def has(self, *keys: str) -> bool:
        return any(key in self.values for key in keys)

    def take(self, *keys: str) -> Any:
        """The value of the first of the `keys` that the row has."""
        key = next((key for key in keys if key in self.values), "")
        self.unread.discard(key)
        return self.values.get(key)

    def text(self, *keys: str) -> str:
        return as_text(self.take(*keys), f"`{keys[0]}`") if self.has(*keys) else ""


def read_row(value: Any, markers: bool, preference: bool, notes: set[Note]) -> Content:
    """What a row holds. With `markers` off, "<image>" in a row without media is text."""
    row = _Fields(value)
    _refuse_unsupported(row)
    content: Content
    if preference:
        content = _pair(row, markers, notes)
    else:
        if row.has(*_REJECTED):
            _require_supervised_side(row, notes)
        messages = _messages(row)
        content = _document(row) if messages is None else _conversation(row, messages, markers, notes)
    notes |= ignored(key for key in row.unread if row.values[key] not in ("", [], {}))
    return content


def _refuse_unsupported(row: _Fields) -> None:
    for key, cause in _REFUSED.items():
        if row.values.get(key):
            raise BadRow(f"{cause}, so `{key}` cannot be honoured")
    if row.has("input_ids") and row.has("labels"):
        raise BadRow("the row has `input_ids` and `labels`, but rows are tokenized here. Remove both")
    for key in ("weight", "loss_scale", "loss_weight", "sample_weight"):
        if row.has(key) and str(row.take(key)).strip() not in ("1", "1.0"):
            raise BadRow(f"the row has a `{key}`, but rows count alike. Remove it, and use --source-weights")


def _require_supervised_side(row: _Fields, notes: set[Note]) -> None:
    """Some preference sets repeat the chosen side as `messages`, for supervised training."""
    if not row.has("messages") or row.take("messages") != row.take("chosen"):
        raise WrongTask(
            "this is a preference row, with a chosen and a rejected answer, and supervised training has no use for the "
            "rejected one. Pass --dpo, or write the chosen answer as the last turn and remove both keys"
        )
    row.take(*_REJECTED)
    notes.add(("chosen", "`messages`"))


def _messages(row: _Fields, answered: bool = True) -> list[Any] | None:
    """The row's turns as it wrote them; None for plain text. Unless `answered`, a question may stand alone."""
    for key in _TURNS:
        if row.has(key):
            if not isinstance(messages := decoded(row.take(key)), list):
                raise BadRow(f"`{key}` must be a list of turns, not {reprlib.repr(messages)}")
            return [turn for message in messages for turn in _unpaired(message)]
    if row.has("instruction") or (row.has("input") and row.has("output")):
        question: Any = "\n\n".join(filter(None, (row.text("instruction"), row.text("input", "context"))))
        answer = row.take("output", "response", *_ANSWERS)
    elif row.has(*_PROMPTS) and (not row.has("text") or (row.has("prompt") and row.has("completion", "response"))):
        question, answer = row.take(*_PROMPTS), row.take(*_ANSWERS)
        if row.has("context", "input") and not row.has("prompt"):  # a prompt is complete
            question = "\n\n".join(filter(None, (row.text("context", "input"), as_text(question, "the question"))))
    elif not answered and row.has("input"):
        question, answer = row.take("input"), None
    else:
        return None
    history = decoded(row.take("history")) or []
    if not isinstance(history, list) or not all(isinstance(pair, list) and len(pair) == 2 for pair in history):
        raise BadRow("`history` must be a list of [question, answer] pairs")
    earlier = [turn for asked, said in history for turn in (*_turns(asked, "user"), *_turns(said, "assistant"))]
    asking = [{**fields_of(turn, "a turn"), "weight": 0} for turn in _turns(question, "user")]
    answering = _turns(answer, "assistant") if answered or answer is not None else []
    if answering and row.has(*REASONING_KEYS):
        answering[-1] = {"reasoning_content": row.take(*REASONING_KEYS), **fields_of(answering[-1], "a turn")}
    return [*earlier, *asking, *answering]


def _turns(value: Any, role: str) -> list[Any]:
    """A prompt or an answer, which is a text, a turn or a list of turns."""
    return list(as_list(decoded(value))) if _holds_turns(value) else [{"role": role, "content": value}]


def _holds_turns(value: Any) -> bool:
    if isinstance(value, str):  # a cell of a CSV file may be a list of turns in JSON; any other JSON is an answer
        turns = decoded(value, strict=False)
        return isinstance(turns, list) and bool(turns) and all(isinstance(t, dict) and role_of(t) for t in turns)
    return isinstance(value, list | dict)


def _unpaired(message: Any) -> list[Any]:
    """ms-swift also keeps a question and its answer in one object."""
    if isinstance(message, dict) and message.keys() == {"human", "assistant"}:
        return [{"role": role, "content": message[role]} for role in ("human", "assistant")]
    return [message]


def _conversation(row: _Fields, messages: list[Any], markers: bool, notes: set[Note]) -> Conversation:
    for key in ("label", "kto_tag"):
        if str(row.values.get(key)).strip().lower() in ("false", "0", "0.0"):
            raise BadRow(
                f"`{key}` marks the answer as unwanted, and supervised training would learn it. "
                "Leave such rows out, or rename the key if it means something else"
            )
    listed = listed_media(row.values)
    turns = read_turns(messages, marked_kinds(markers, listed), notes)
    if not (turns and turns[0].role == "system") and (system := row.text("system", "system_prompt")):
        turns.insert(0, Turn("system", [system]))
    place_media(turns, listed)
    for turn in turns:
        turn.parts = tidy(turn.parts)
    if not any(turn.labelled for turn in turns):
        raise BadRow("no answer: the conversation has no assistant turn to learn from")
    tools = read_tools(row.take("tools", "functions"))
    connect(turns, tools)
    arguments = decoded(row.take("chat_template_kwargs")) or {}
    if not isinstance(arguments, dict):
        raise BadRow(f"`chat_template_kwargs` must be a JSON object, not {reprlib.repr(arguments)}")
    switches = {key: row.take(key) for key in _TEMPLATE_SWITCHES if row.has(key)}
    arguments = {key: value for key, value in (switches | arguments).items() if value is not None}
    if "enable_thinking" in arguments:
        arguments["enable_thinking"] = as_flag(arguments["enable_thinking"], "enable_thinking")
    structured = [tools, arguments, *((call.name, call.arguments, call.id) for turn in turns for call in turn.calls)]
    as_text(json.dumps(structured, ensure_ascii=False, default=str), "a tool, a call or an argument of the template")
    return Conversation([turn for turn in turns if turn.parts or turn.role != "system"], tools, arguments)


def _document(row: _Fields) -> Document:
    if not row.has("text", "segments"):
        expected = "`messages`, `conversations`, `instruction`, `prompt` or `text`"
        raise BadRow(f"the row has no {expected}. Its keys with a value are {reprlib.repr(list(row.values))}")
    if any(listed_media(row.values).values()):
        raise BadRow("a plain `text` row cannot hold images, videos or audio. Write it as `messages`")
    document = Document(row.text("text"))
    if not row.has("text"):  # axolotl's template-free format
        if not isinstance(segments := decoded(row.take("segments")), list):
            raise BadRow("`segments` must be a list of objects with `text` and `label`")
        for segment in (fields_of(segment, "a segment") for segment in segments):
            start = len(document.text)
            document.text += as_text(segment.get("text"), "a segment")
            document.learns_end = as_flag(segment.get("label"), "label")
            if not document.learns_end:
                document.context.append((start, len(document.text)))
    if not document.text or document.text.isspace():
        raise BadRow("`text` is empty")
    return document


def _pair(row: _Fields, markers: bool, notes: set[Note]) -> Pair:
    if not row.has(*_REJECTED):
        raise BadRow(f"--dpo needs `chosen` and `rejected`. The row's keys are {reprlib.repr(list(row.values))}")
    prompt = _messages(row, answered=False)
    chosen, rejected = row.take(*_CHOSEN), row.take(*_REJECTED)
    if chosen is None and not prompt:
        raise BadRow("the row has `rejected`, but no `chosen`")
    if prompt is None and not _holds_turns(chosen):
        return _pair_of_documents(row, as_text(chosen, "`chosen`"), as_text(rejected, "`rejected`"))
    if chosen is None:  # ms-swift's turns end with the chosen answer
        assert prompt is not None
        asked = max((at for at, turn in enumerate(prompt, 1) if _opens_a_request(turn)), default=0)
        prompt, chosen = prompt[:asked], prompt[asked:]
    sides = []
    for answer in (_turns(chosen, "assistant"), _turns(rejected, "assistant")):
        has_own_prompt = any(map(_opens_a_request, answer))
        sides.append(_conversation(row, answer if has_own_prompt else [*(prompt or ()), *answer], markers, notes))
    alike = [first == second for first, second in zip(sides[0].turns, sides[1].turns, strict=False)]
    shared = [*alike, False].index(False)
    for side in sides:
        for turn in side.turns[:shared]:
            turn.labelled = False
    if not all(any(turn.labelled for turn in side.turns) for side in sides):
        raise BadRow("`chosen` and `rejected` do not differ in an answer")
    if any(side.turns[shared].role != "assistant" for side in sides):
        raise BadRow("`chosen` and `rejected` answer different prompts")
    return Pair(*sides)


def _pair_of_documents(row: _Fields, chosen: str, rejected: str) -> Pair:
    """Two texts with no prompt beside them, as in hh-rlhf. The prompt is what they start with."""
    if any(listed_media(row.values).values()):
        raise BadRow("the row has media, but no `prompt` to put them in")
    if chosen == rejected:
        raise BadRow("`chosen` and `rejected` do not differ in an answer")
    prompt = [(0, len(common_start(chosen, rejected).removesuffix(" ")))]
    return Pair(Document(chosen, prompt), Document(rejected, prompt))


def _opens_a_request(message: Any) -> bool:
    return role_of(fields_of(message, "a turn")) == "user"
