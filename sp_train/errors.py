"""The errors of sp_train. Each is raised on every rank of a group, never on one while the others wait."""

import difflib
from collections.abc import Collection

_MOST_LISTED = 20


class SequenceParallelError(RuntimeError):
    """The group cannot behave like one device. The message names the cause and the fix."""


class UnsupportedModelError(SequenceParallelError):
    """The model has a layer or a mask that would give other results when sharded."""


class BatchMismatchError(SequenceParallelError):
    """The ranks of a group were handed different batches."""


def suggest(word: str, choices: Collection[str]) -> str:
    """The end of an error message about a `word` that is not among the `choices`. A short list of them is spelt out."""
    listed = 0 < len(choices) <= _MOST_LISTED
    guess = nearest(word, choices, cutoff=0.5)
    return (f" Did you mean {guess!r}?" if guess else "") + (
        f" The choices are {', '.join(choices)}." if listed else ""
    )


def nearest(word: str, choices: Collection[str], cutoff: float) -> str | None:
    by_spelling = {choice.lower(): choice for choice in choices}
    matches = difflib.get_close_matches(word.lower(), by_spelling, n=1, cutoff=cutoff)
    return by_spelling[matches[0]] if matches else None
