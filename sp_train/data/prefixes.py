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
    """A 63-bit hash of the media or the document that a conversation opens with; 0 if it opens with neither."""
    system = ""
    subject: object = None
    for turn in conversation.turns:
        if media := [part for part in turn.parts if isinstance(part, Medium)]:
            subject = (media, row.source.folders)
        elif turn.role == "system":
            system += turn.text
            continue
        elif len(turn.text) > DOCUMENT_CHARACTERS:
            subject = (system, turn.text[:DOCUMENT_CHARACTERS])
        elif len(system) > DOCUMENT_CHARACTERS:
            subject = system
        break
    return int.from_bytes(hashlib.sha256(repr(subject).encode()).digest()[:8]) >> 1 if subject else 0


def prefix_hashes(ids: np.ndarray) -> np.ndarray:
    """[blocks]: for each whole block of tokens, a hash of all the tokens up to its end."""
    multipliers = np.random.default_rng(0).integers(1, 2**63, len(ids))
    return np.cumsum((ids + 1) * multipliers)[BLOCK_TOKENS - 1 :: BLOCK_TOKENS].copy()


def shared_tokens(samples: Iterable[np.ndarray]) -> int:
    """The tokens that a model need not compute again, given the `prefix_hashes` of one micro-batch's samples."""
    hashes = np.concatenate(list(samples))
    return (len(hashes) - len(np.unique(hashes))) * BLOCK_TOKENS
