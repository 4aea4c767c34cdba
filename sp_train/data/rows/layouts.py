"""Reads a row of any layout. A key that changes what a sample means is honoured or refused, and others are counted."""

import json
import reprlib
from dataclasses import dataclass
from typing import Any

from sp_train.data.errors import AmbiguousRow, BadRow
from sp_train.data.options import DataOptions
from sp_train.data.report import Note
from sp_train.data.rows.choices import CHOICE_KEYS, CORRECT_KEYS, Choices, read_choices
from sp_train.data.rows.clips import apply_row_options
from sp_train.data.rows.conversation import Content, Conversation, Document, Pair, Turn
from sp_train.data.rows.fields import Fields
from sp_train.data.rows.prompts import (
    PROMPT_KEYS,
    QUESTION_KEYS,
    as_turns,
    holds_turns,
    prompt_from_columns,
    prompt_from_template,
    text_of,
    with_choices,
)
from sp_train.data.rows.references import KINDS, LIST_KEYS, listed_media
from sp_train.data.rows.tools import match_results, read_tools
from sp_train.data.rows.turns import (
    IN_PROMPT,
    REASONING_KEYS,
    marked_kinds,
    normalize_text,
    place_media,
    read_turns,
    role_of,
)
from sp_train.data.rows.values import as_flag, as_text, common_start, decoded

_TURNS = ("messages", "conversations", "conversation")
_ANSWERS = ("completion", "response", "output", "answer", "solution", "target")
_CHOSEN = ("chosen", "chosen_response", "chosen_messages")
_REJECTED = ("rejected", "rejected_response", "rejected_messages")
MAIN_KEYS = (*_TURNS, "instruction", "input", "prompt", *QUESTION_KEYS, "chosen", "text")  # one makes a row a sample
LAYOUT_KEYS = {*MAIN_KEYS, *PROMPT_KEYS, *CHOICE_KEYS, *_ANSWERS, *_CHOSEN, *_REJECTED, *LIST_KEYS}
LAYOUT_KEYS |= {"system", "history", "tools", "label"}

_TEMPLATE_SWITCHES = ("enable_thinking", "reasoning_effort")  # which some formats keep beside the messages
_REFUSED = {
    **dict.fromkeys((f"rejected_{kind}s" for kind in KINDS), "the two sides of a pair share the row's media"),
    **dict.fromkeys(("completion_mask", "assistant_masks", "loss_mask"), "masks of tokens are not read: mask turns"),
    "objects": "boxes are not filled in. Write them into the text",
    "margin": "pairs have no margins here",
}


@dataclass(frozen=True)
class RowReader:
    options: DataOptions
    takes_media: bool  # if the model does not, "<image>" in a row without media is text

    def read(self, value: Any, notes: set[Note], needs_answer: bool = True) -> Content:
        row = Fields(value, self.options.ignore_keys or (), notes)
        _refuse_unsupported(row)
        content = self._pair(row) if self.options.preference else self._supervised(row, needs_answer)
        row.note_ignored(row.unread)
        return content

    def _supervised(self, row: Fields, needs_answer: bool) -> Conversation | Document:
        if row.has(*_REJECTED):
            _require_supervised_side(row)
        turns = _whole_conversation(row)
        if turns is None and not self._has_prompt(row):
            return _document(row)
        last = row.of(turns[-1], "a turn") if turns else {}
        if turns and role_of(last) in ("assistant", "call"):
            is_blank = not text_of(last, row) and len(last) <= 2  # as test sets leave the answer
            return self._conversation(row, turns[:-1] if is_blank and not needs_answer else turns, None, needs_answer)

        choices = read_choices(row)
        keys = ("output", *_ANSWERS) if row.has("instruction") else _ANSWERS
        answer = row.take(*keys, *(CORRECT_KEYS if choices else ()))
        prompt = self._prompt(row, turns, choices, answer)
        has_answer = answer not in (None, "")
        if needs_answer and not has_answer and turns is None:
            raise BadRow(f"no answer: the row has nothing under {', '.join(_ANSWERS)}")
        messages = prompt + _answer(row, answer, choices) if has_answer else prompt
        conversation = self._conversation(row, messages, choices, needs_answer)
        if has_answer or turns is None:
            self._refuse_left_out(row, [conversation], has_messages=turns is not None)
        return conversation

    def _has_prompt(self, row: Fields) -> bool:
        """Otherwise the row is plain text. A `prompt` beside a `text` and no answer is what generated that text."""
        if row.has("text", "segments") and not row.has_value(*_ANSWERS, *CHOICE_KEYS):
            return row.has_value("instruction", *QUESTION_KEYS)
        return row.has(*PROMPT_KEYS) or bool(self.options.prompt_template)

    def _prompt(self, row: Fields, turns: list[Any] | None, choices: Choices | None, answer: Any) -> list[Any]:
        """The turns before the answer, given those of the row's `messages` if it has any."""
        if turns is not None:
            return with_choices(turns, choices, row)
        if template := self.options.prompt_template:
            turns = prompt_from_template(template, row, choices)
        else:
            turns = with_choices(prompt_from_columns(row, answer), choices, row)
        return [*_history(row), *(row.of(turn, "a turn") | {IN_PROMPT: True} for turn in turns)]

    def _refuse_left_out(self, row: Fields, sides: list[Conversation], has_messages: bool) -> None:
        texts = [text for side in sides for turn in side.turns for text in (turn.text, turn.reasoning)]
        used = "\n".join(texts + [path for side in sides for path in side.paths])
        if not has_messages and not self.options.prompt_template:  # a template says which columns count
            row.refuse_unread_content(used)
        for key, value in row.unread.items() if has_messages else ():
            if key in PROMPT_KEYS and isinstance(value, str) and value.strip() not in used:
                raise AmbiguousRow(
                    f"the row has its prompt as turns, and more of one under `{key}`. Write that into a turn, "
                    f"or pass --ignore-keys {key}"
                )

    def _conversation(
        self, row: Fields, messages: list[Any], choices: Choices | None, needs_answer: bool = True
    ) -> Conversation:
        for key in ("kto_tag",) if choices else ("label", "kto_tag"):  # beside options, a `label` is an index
            if str(row.unread.get(key)).strip().lower() in ("false", "0", "0.0"):
                raise BadRow(
                    f"`{key}` marks the answer as unwanted, and supervised training would learn it. "
                    f"Leave such rows out, or pass --ignore-keys {key} if it means something else"
                )
        listed = listed_media(row.values)
        turns = read_turns(messages, marked_kinds(self.takes_media, listed), row)
        if not (turns and turns[0].role == "system") and (system := row.text("system", "system_prompt")):
            turns.insert(0, Turn("system", [system]))
        place_media(turns, listed)
        apply_row_options(turns, row)
        for turn in turns:
            turn.parts = normalize_text(turn.parts)
        if not any(turn.labelled if needs_answer else turn.role == "user" for turn in turns):
            raise BadRow("no answer: the conversation has no assistant turn to learn from")
        tools, arguments = read_tools(row.take("tools", "functions")), _template_arguments(row)
        match_results(turns, tools)
        calls = [(call.name, call.arguments, call.id) for turn in turns for call in turn.calls]
        structured = json.dumps([tools, arguments, calls], ensure_ascii=False, default=str)
        as_text(structured, "a tool, a call or an argument of the template")
        turns = [turn for turn in turns if turn.parts or turn.role != "system"]
        return Conversation(turns, tools, arguments, choices.texts if choices else {})

    def _pair(self, row: Fields) -> Pair:
        if not row.has(*_REJECTED):
            raise BadRow(f"--dpo needs `chosen` and `rejected`. The row's keys are {reprlib.repr(list(row.values))}")
        messages, chosen, rejected = _whole_conversation(row), row.take(*_CHOSEN), row.take(*_REJECTED)
        if chosen is None and messages:  # ms-swift's turns end with the chosen answer
            asked = max((at for at, turn in enumerate(messages, 1) if _is_request(turn, row)), default=0)
            messages, chosen = messages[:asked], messages[asked:]
        elif chosen is None and row.has(*PROMPT_KEYS):  # and so do its columns
            chosen = row.take(*_ANSWERS) or []
        elif chosen is None:
            raise BadRow("the row has `rejected`, but no `chosen`")
        if messages is None and not (row.has(*PROMPT_KEYS) or self.options.prompt_template or holds_turns(chosen)):
            return _pair_of_documents(row, as_text(chosen, "`chosen`"), as_text(rejected, "`rejected`"))

        sides = [as_turns(chosen, "assistant"), as_turns(rejected, "assistant")]
        has_own_prompt = [any(_is_request(turn, row) for turn in side) for side in sides]
        choices = None
        if not all(has_own_prompt):
            choices = read_choices(row)
            prompt = self._prompt(row, messages, choices, chosen)
            answers = [_answer(row, answer, choices) for answer in (chosen, rejected)]
            sides = [side if own else prompt + side for side, own in zip(answers, has_own_prompt, strict=True)]
        pair = [self._conversation(row, side, choices) for side in sides]
        if not all(has_own_prompt):
            self._refuse_left_out(row, pair, has_messages=messages is not None)
        _label_the_difference(*pair)
        return Pair(*pair)


def _refuse_unsupported(row: Fields) -> None:
    for key, cause in _REFUSED.items():
        if row.values.get(key):
            raise BadRow(f"{cause}, so `{key}` cannot be honoured")
    if row.has("input_ids") and row.has("labels"):
        raise BadRow("the row has `input_ids` and `labels`, but rows are tokenized here. Remove both")
    for key in ("weight", "loss_scale", "loss_weight", "sample_weight"):
        if row.has(key) and str(row.take(key)).strip() not in ("1", "1.0"):
            raise BadRow(f"the row has a `{key}`, but rows count alike. Remove it, and use --source-weights")


def _require_supervised_side(row: Fields) -> None:
    """Some preference sets repeat the chosen side as `messages`, for supervised training."""
    if not row.has("messages") or row.take("messages") != row.take("chosen"):
        raise AmbiguousRow(
            "this is a preference row, with a chosen and a rejected answer, and supervised training has no use for the "
            "rejected one. Pass --dpo, or write the chosen answer as the last turn and remove both keys"
        )
    row.take(*_REJECTED)
    row.notes.add(("chosen", "`messages`"))


def _whole_conversation(row: Fields) -> list[Any] | None:
    key = next(filter(row.has, _TURNS), None)
    if key is None:
        return None
    if not isinstance(messages := decoded(row.take(key)), list):
        raise BadRow(f"`{key}` must be a list of turns, not {reprlib.repr(messages)}")
    turns = []
    for message in messages:
        if isinstance(message, dict) and message.keys() == {"human", "assistant"}:  # ms-swift's pairs
            turns += [{"role": role, "content": message[role]} for role in ("human", "assistant")]
        else:
            turns.append(row.of(message, f"turn {len(turns) + 1}"))
    return turns if turns or not row.has(*PROMPT_KEYS) else None


def _history(row: Fields) -> list[Any]:
    history = decoded(row.take("history")) or []
    if not isinstance(history, list) or not all(isinstance(pair, list) and len(pair) == 2 for pair in history):
        raise BadRow("`history` must be a list of [question, answer] pairs")
    return [turn for asked, said in history for turn in (*as_turns(asked, "user"), *as_turns(said, "assistant"))]


def _answer(row: Fields, answer: Any, choices: Choices | None) -> list[Any]:
    turns = as_turns(choices.as_answer(answer) if choices else answer, "assistant")
    if turns and row.has(*REASONING_KEYS) and not row.has(*_REJECTED):
        turns[-1] = {"reasoning_content": row.take(*REASONING_KEYS), **row.of(turns[-1], "a turn")}
    return turns


def _template_arguments(row: Fields) -> dict[str, Any]:
    given = decoded(row.take("chat_template_kwargs")) or {}
    if not isinstance(given, dict):
        raise BadRow(f"`chat_template_kwargs` must be a JSON object, not {reprlib.repr(given)}")
    switches = {key: row.take(key) for key in _TEMPLATE_SWITCHES if row.has(key)}
    arguments = {key: value for key, value in (switches | given).items() if value is not None}
    if "enable_thinking" in arguments:
        arguments["enable_thinking"] = as_flag(arguments["enable_thinking"], "enable_thinking")
    return arguments


def _document(row: Fields) -> Document:
    if not row.has("text", "segments"):
        raise BadRow(
            "the row has no `messages`, `conversations`, `instruction`, `prompt` or `text`. Its keys with a value are "
            f"{reprlib.repr(list(row.values))}. To build a prompt from other columns, pass --prompt-template"
        )
    if any(listed_media(row.values).values()):
        raise BadRow("a plain `text` row cannot hold images, videos or audio. Write it as `messages`")
    document = Document(row.text("text"))
    if not row.has("text"):  # axolotl's template-free format
        if not isinstance(segments := decoded(row.take("segments")), list):
            raise BadRow("`segments` must be a list of objects with `text` and `label`")
        for segment in (row.of(segment, "a segment") for segment in segments):
            start = len(document.text)
            document.text += as_text(segment.get("text"), "a segment")
            document.learns_end = as_flag(segment.get("label"), "label")
            if not document.learns_end:
                document.context.append((start, len(document.text)))
    if not document.text or document.text.isspace():
        raise BadRow("`text` is empty")
    return document


def _label_the_difference(chosen: Conversation, rejected: Conversation) -> None:
    """The turns that both sides of a pair begin with are its prompt."""
    alike = [first == second for first, second in zip(chosen.turns, rejected.turns, strict=False)]
    shared = [*alike, False].index(False)
    for turn in chosen.turns[:shared] + rejected.turns[:shared]:
        turn.labelled = False
    if not all(any(turn.labelled for turn in side.turns) for side in (chosen, rejected)):
        raise BadRow("`chosen` and `rejected` do not differ in an answer")
    if any(side.turns[shared].role != "assistant" for side in (chosen, rejected)):
        raise BadRow("`chosen` and `rejected` answer different prompts")


def _pair_of_documents(row: Fields, chosen: str, rejected: str) -> Pair:
    """Two texts with no prompt beside them, as in hh-rlhf. The prompt is what they start with."""
    if any(listed_media(row.values).values()):
        raise BadRow("the row has media, but no `prompt` to put them in")
    if chosen == rejected:
        raise BadRow("`chosen` and `rejected` do not differ in an answer")
    row.refuse_unread_content(f"{chosen}\n{rejected}")
    prompt = [(0, len(common_start(chosen, rejected).removesuffix(" ")))]
    return Pair(Document(chosen, prompt), Document(rejected, prompt))


def _is_request(message: Any, row: Fields) -> bool:
    return role_of(row.of(message, "a turn")) == "user"
