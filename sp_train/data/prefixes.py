"""Finds the rows that are about one video or document, and counts what a model saves by seeing them together."""

import hashlib
from collections.abc import Iterable

import numpy as np

from sp_train.data.records import Row
from sp_train.data.rows.conversation import Conversation
from sp_train.data.rows.references import Medium

DOCUMENT_CHARACTERS = 1024  # texts that agree for this long are taken to hold the same document
BLOCK_TOKENS = 16


def prefix_key(conversation: Conversation, row: Row) -> int:
    """A 63-bit hash of a conversation up to its first media or document; 0 if it opens with neither.

    All that the template writes before them is part of it, since samples share nothing after their first difference.
    """
    opening: list[object] = [conversation.tools, conversation.template_arguments]
    has_document = False
    for turn in conversation.turns:
        if media := [at for at, part in enumerate(turn.parts) if isinstance(part, Medium)]:
            return _hash([*opening, turn.role, turn.parts[: media[-1] + 1], row.source.folders])
        is_long = len(turn.text) > DOCUMENT_CHARACTERS
        if turn.role != "system":
            if is_long and not has_document:
                return _hash([*opening, turn.role, turn.text[:DOCUMENT_CHARACTERS]])
            break
        opening.append(turn.text)
        has_document = has_document or is_long
    return _hash(opening) if has_document else 0


def _hash(value: object) -> int:
    return int.from_bytes(hashlib.sha256(repr(value).encode()).digest()[:8]) >> 1


def prefix_hashes(ids: np.ndarray) -> np.ndarray:
    """[blocks]: for each whole block of tokens, a hash of all the tokens up to its end."""
    multipliers = np.random.default_rng(0).integers(1, 2**63, len(ids))
    return np.cumsum((ids + 1) * multipliers)[BLOCK_TOKENS - 1 :: BLOCK_TOKENS].copy()


def shared_tokens(samples: Iterable[np.ndarray]) -> int:
    """The tokens that a model need not compute again, given the `prefix_hashes` of one micro-batch's samples."""
    hashes = np.concatenate(list(samples))
    return (len(hashes) - len(np.unique(hashes))) * BLOCK_TOKENS
