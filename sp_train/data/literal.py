"""Tokenizes a rendered chat so that only the template's special tokens are special.

Where a row's text spells one, `escape` breaks the spelling with a Unicode noncharacter. The tokenizer looks for special
tokens first and normalizes afterwards, so a normalizer that deletes this character hands it the text as it was written.
"""

import copy
import re
from collections.abc import Iterable
from functools import cached_property
from typing import Any

import numpy as np

from sp_train.data.errors import BadRow

BREAK = "\ufdd0"
MARK = "\ufdd1"  # for the chat template's own use; `escape` keeps it out of the text


class LiteralTokenizer:
    def __init__(self, tokenizer: Any, placeholders: Iterable[str] = ()) -> None:
        self._tokenizer = tokenizer
        self._special = {id_: token for id_, token in tokenizer.added_tokens_decoder.items() if token.special}
        spellings = {*(token.content for token in self._special.values()), *placeholders}
        ordered = sorted((text for text in spellings if len(text.strip()) > 1), key=len, reverse=True)
        self.special = re.compile("|".join(map(re.escape, ordered)) or "(?!)")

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

    def __call__(self, text: str, add_special_tokens: bool) -> tuple[np.ndarray, np.ndarray]:
        """The ids [tokens], and each token's range of characters [tokens, 2]."""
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
