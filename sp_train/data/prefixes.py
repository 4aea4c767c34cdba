"""Finds the rows that are about one video or document, and counts what a model saves by seeing them together."""

import hashlib
from collections.abc import Iterable

import numpy as np

from sp_train.batch.prefixes import LEAST_SAVING
from sp_train.data.records import Row
from sp_train.data.rows.conversation import Conversation
from sp_train.data.rows.references import Medium

DOCUMENT_CHARACTERS = 1024  # a shorter common start is not worth grouping by
LEAST_SHARE = 2 * LEAST_SAVING  # of a sample. Two samples that share less are computed apart.
BLOCK_TOKENS = 16


def prefix_key(conversation: Conversation, row: Row, media_share: float = 1.0) -> int:
    """A 63-bit hash of the media or document that a conversation opens with, and of all before it; else 0.

    What is hashed makes up at least `LEAST_SHARE` of the sample, so the model will share it between equal keys.
    `media_share` is the share of the sample's tokens that stand for media.
    """
    turns = conversation.turns
    first = next((number for number, turn in enumerate(turns) if turn.role != "system"), len(turns))
    parts = [(turn.role, part) for turn in turns[: first + 1] for part in turn.parts]
    before: list[object] = [conversation.tools, conversation.template_arguments]
    if media := [at for at, (_, part) in enumerate(parts) if isinstance(part, Medium)]:
        before.append(row.source.folders)
        if media_share >= LEAST_SHARE:
            return _hash([before, parts[: media[-1] + 1]])
    # Rounding up to a power of two gives most questions about one document the same length to hash.
    characters = sum(len(turn.text) + len(turn.reasoning) for turn in turns)
    wanted = max(DOCUMENT_CHARACTERS, 1 << int(characters * LEAST_SHARE).bit_length())
    for at, (role, part) in enumerate(parts):
        if isinstance(part, str):
            if len(part) >= wanted:
                return _hash([before, parts[:at], role, part[:wanted]])
            wanted -= len(part)
    return 0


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
