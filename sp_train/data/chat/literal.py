"""Tokenizes a rendered chat so that only the template's special tokens are special.

Where a row's text spells one, `escape` breaks the spelling with a Unicode noncharacter. The tokenizer looks for special
tokens first and normalizes afterwards, so a normalizer that deletes this character hands it the text as it was written.
"""

import copy
import re
from collections.abc import Collection, Iterable
from functools import cached_property
from typing import Any

import numpy as np

from sp_train.data import limits
from sp_train.data.errors import BadRow, DataError
from sp_train.errors import suggest

BREAK = "\ufdd0"
MARK = "\ufdd1"  # for the chat template's own use; `escape` keeps it out of the text

_CHARACTERS_A_TOKEN = 5  # a first guess
_UNSURE_TOKENS = 64  # at the end of a text that is cut off: the text that follows could change them


class LiteralTokenizer:
    def __init__(self, tokenizer: Any, placeholders: Collection[str] = (), allowed: Collection[str] = ()) -> None:
        """The text may use the `allowed` special tokens, but never the `placeholders` of media."""
        self._tokenizer = tokenizer
        added = tokenizer.added_tokens_decoder
        contents = {token.content for token in added.values()}
        for token in allowed:
            if token in placeholders:
                raise DataError(f"{token} stands for a model's media, so the text cannot use it. Write <image>.")
            if token not in contents:
                fix = f"To add it, use --new-tokens.{suggest(token, sorted(contents))}"
                raise DataError(f"--allowed-special-tokens: the tokenizer has no token {token}. {fix}")
        self._special = {id_: token for id_, token in added.items() if token.special and token.content not in allowed}
        spellings = {*(token.content for token in self._special.values()), *placeholders}
        spellings = {text for text in spellings if len(text.strip()) > 1}
        self.special = any_of(spellings)  # what the text cannot use
        self.added = any_of(contents)  # special or not
        self._escaped = any_of(text[0] + BREAK + text[1:] for text in spellings)

    def spelt(self, escaped_text: str) -> set[str]:
        """The special tokens that `escape` has kept as text."""
        return (
            {text.replace(BREAK, "") for text in self._escaped.findall(escaped_text)}
            if BREAK in escaped_text
            else set()
        )

    def escape(self, value: Any) -> Any:
        """Escapes a string, or all those in lists and objects."""
        if isinstance(value, dict):
            return {self.escape(key): self.escape(item) for key, item in value.items()}
        if isinstance(value, list):
            return [self.escape(item) for item in value]
        if not isinstance(value, str):
            return value
        text, found = value.replace(BREAK, "").replace(MARK, ""), 1
        while found:  # again, in case two spellings overlap
            text, found = self.special.subn(lambda match: match[0][0] + BREAK + match[0][1:], text)
        return text

    def head(self, text: str, add_special_tokens: bool, limit: int | None) -> tuple[np.ndarray, np.ndarray, bool]:
        """The ids [tokens], each token's range of characters [tokens, 2], and whether that is the whole text.

        Of a text with more than `limit` tokens it gives at least `limit` + 1, and tokenizes little more than those.
        """
        size = len(text) if limit is None else _CHARACTERS_A_TOKEN * (limit + _UNSURE_TOKENS)
        while size < len(text):
            ids, offsets = self._tokenize(text[:size], add_special_tokens)
            if len(ids) - _UNSURE_TOKENS > (limit or 0):
                return ids[:-_UNSURE_TOKENS], offsets[:-_UNSURE_TOKENS], False
            size *= 2
        return *self._tokenize(text, add_special_tokens), True

    def _tokenize(self, text: str, add_special_tokens: bool) -> tuple[np.ndarray, np.ndarray]:
        if len(text) > limits.MAX_TEXT_CHARACTERS:
            raise BadRow(f"the text has {len(text):,} characters, over the limit of {limits.MAX_TEXT_CHARACTERS:,}")
        escaped = BREAK in text
        encoded = (self._unescaping if escaped else self._tokenizer)(
            text, add_special_tokens=add_special_tokens, return_offsets_mapping=True, verbose=False
        )
        ids, offsets = encoded["input_ids"], encoded["offset_mapping"]
        if escaped:
            for id_, (start, end) in zip(ids, offsets, strict=True):
                if id_ in self._special and BREAK in text[start + 1 : end]:
                    raise BadRow(
                        f"the text spells {self._special[id_].content}, which this tokenizer cannot keep as text"
                    )
        return np.array(ids, dtype=np.int64), np.array(offsets, dtype=np.int64).reshape(-1, 2)

    @cached_property
    def _unescaping(self) -> Any:
        from tokenizers import AddedToken, normalizers

        tokenizer = copy.deepcopy(self._tokenizer)
        backend = tokenizer.backend_tokenizer
        steps = [] if backend.normalizer is None else [backend.normalizer]
        backend.normalizer = normalizers.Sequence([normalizers.Replace(BREAK, ""), *steps])
        late = [token for token in self._special.values() if token.normalized]  # these would match after the deletion
        backend.add_special_tokens(
            [AddedToken(t.content, lstrip=t.lstrip, rstrip=t.rstrip, normalized=False, special=True) for t in late]
        )
        return tokenizer


def any_of(texts: Iterable[str]) -> re.Pattern[str]:
    """Matches the longest of the `texts`, leaving out blank ones."""
    ordered = sorted({text for text in texts if text.strip()}, key=len, reverse=True)
    return re.compile("|".join(map(re.escape, ordered)) or "(?!)")
