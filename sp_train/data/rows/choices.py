"""Multiple choice: finds a row's options, writes them out with letters, and tells which one an answer names."""

import ast
import re
from contextlib import suppress
from dataclasses import dataclass
from string import ascii_uppercase
from typing import Any

from sp_train.data.errors import AmbiguousRow, BadRow
from sp_train.data.rows.fields import Fields
from sp_train.data.rows.references import kind_of_file
from sp_train.data.rows.values import as_text, decoded, first_of

CHOICE_KEYS = ("options", "choices", "candidates", "endings")
# Keys that hold the answer only in a row with options.
CORRECT_KEYS = ("answerkey", "answer_key", "answer_idx", "answer_index", "correct_answer", "correct_choice", "label")

_COLUMN = re.compile(r"((?:option|choice|op|ending)[_ ]?|a(?=\d)|(?=[a-j]))([a-j]|\d)")  # A, option_a, a0, choice1
_LETTERED = re.compile(r"\s*(?:\(([A-Za-z])\)|([A-Za-z])[.):])\s*(.*)", re.DOTALL)  # A. owl, (a) owl
_QUOTED = r"""(?:'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*")"""


@dataclass(frozen=True)
class Choices:
    texts: dict[str, str]  # by letter
    lines: list[str]  # as the prompt lists them
    numbers: list[str]  # by which an answer may name them: the row's own, or else 0, 1, 2...
    loses_types: bool  # whether an option and an index look alike, as they do in a CSV file

    def are_in(self, text: str) -> bool:
        """Whether a prompt lists them already."""
        return all(re.search(rf"(?i)\b{letter}[.):]\s*{re.escape(own)}", text) for letter, own in self.texts.items())

    def as_answer(self, answer: Any) -> Any:
        """A number becomes the letter that the prompt shows. An answer in words stays as it is written."""
        number = str(answer).strip().removesuffix(".0")
        if not re.fullmatch(r"-?\d+", number):
            return answer
        letter = dict(zip(self.numbers, self.texts, strict=True)).get(number)
        if number in self.texts.values():
            if self.loses_types and letter and self.texts[letter] != number:
                raise AmbiguousRow(f"the answer {number} is both an option and the index of another. Write its letter")
            if isinstance(answer, str) or not letter:
                return answer
        if letter is None:
            counted = f"from {self.numbers[0]} to {self.numbers[-1]}"
            raise AmbiguousRow(f"the answer is {number}, but the options count {counted}. Write the answers as letters")
        return letter


def letter_of(answer: str, texts: dict[str, str]) -> str | None:
    """The option that an answer names: by its letter, by its text, or by both."""
    answer = answer.strip()
    if answer in texts:
        return answer
    if same := [letter for letter, text in texts.items() if text == answer]:
        return same[0]
    lettered = _split_letter(answer) or (answer.upper(), "")
    return lettered[0] if lettered[0] in texts else None


def choices_in(question: str) -> dict[str, str]:
    """The options that a question lists in its own text, one on each line from A on. The last such list counts."""
    texts: dict[str, str] = {}
    for letter, text in filter(None, map(_split_letter, question.splitlines())):
        if letter == "A":
            texts = {}
        if ascii_uppercase.index(letter) == len(texts):
            texts[letter] = text.strip()
    return texts if len(texts) > 1 else {}


def read_choices(row: Fields) -> Choices | None:
    for key in filter(row.has, CHOICE_KEYS):
        written = row.values[key]
        if options := _labelled(_python_list(decoded(written, strict=False))):
            row.take(key)
            return _choices(options, isinstance(written, str))
    columns: dict[str, dict[str, str]] = {}  # for each prefix, the key of each label
    for key, value in row.unread.items():
        if (match := _COLUMN.fullmatch(key)) and isinstance(value, str | int | float):
            columns.setdefault(match[1], {})[match[2]] = key
    for prefix, keys in columns.items():
        labels = "".join(sorted(keys))
        in_order = any(order.startswith(labels) for order in ("abcdefghij", "0123456789", "123456789"))
        are_operands = (prefix, labels) == ("", "ab") and not isinstance(row.values["a"], str)  # as in a + b
        if len(labels) > 1 and in_order and not are_operands:
            return _choices({label: row.take(keys[label]) for label in labels}, False)
    return None


def _python_list(value: Any) -> Any:
    """pandas writes a list of texts into a CSV cell as Python or NumPy prints it."""
    if isinstance(value, str) and re.fullmatch(rf"\[\s*{_QUOTED}(?:,?\s*{_QUOTED})*\s*\]", value.strip()):
        with suppress(SyntaxError, ValueError):
            return [ast.literal_eval(item) for item in re.findall(_QUOTED, value)]
    return value


def _labelled(value: Any) -> dict[str, Any] | None:
    """The options by the row's labels for them; None for a value of any other shape."""
    if isinstance(value, dict) and isinstance(value.get("text"), list):  # ARC has two lists side by side
        labels: Any = value.get("label")
        value = dict(zip(labels, value["text"], strict=False)) if _are_texts(labels) else value["text"]
    if isinstance(value, list) and all(isinstance(item, dict) for item in value):
        value = {str(first_of(item, "label", "key")): first_of(item, "text", "value") for item in value}
    if isinstance(value, list):
        value = dict(enumerate(value))
    if not isinstance(value, dict):
        return None
    options = {str(label): text for label, text in value.items() if text is not None}
    is_labelled = all(re.fullmatch(r"[A-Za-z]|\d+", label) for label in options)
    texts = list(options.values())
    return (
        options if is_labelled and len(texts) > 1 and _are_texts(texts) and not any(map(kind_of_file, texts)) else None
    )


def _choices(options: dict[str, Any], from_text: bool) -> Choices:
    if len(options) > len(ascii_uppercase):
        raise BadRow(f"the row has {len(options)} options, which is more than there are letters")
    written = [as_text(str(text), "an option").strip() for text in options.values()]
    has_letters = all(label.isalpha() for label in options)
    letters = [label.upper() for label in options] if has_letters else list(ascii_uppercase[: len(options)])
    own = [_split_letter(text) or ("", "") for text in written]
    if [letter for letter, _ in own] == letters:
        texts, lines = dict(own), written
    else:
        texts = dict(zip(letters, written, strict=True))
        lines = [f"{letter}. {text}" for letter, text in texts.items()]
    numbers = [str(number) for number in range(len(options))] if has_letters else list(options)
    return Choices(texts, lines, numbers, from_text or not all(isinstance(text, str) for text in options.values()))


def _split_letter(text: str) -> tuple[str, str] | None:
    match = _LETTERED.fullmatch(text)
    return ((match[1] or match[2]).upper(), match[3]) if match else None


def _are_texts(values: Any) -> bool:
    return isinstance(values, list) and all(isinstance(value, str | int | float) for value in values)
