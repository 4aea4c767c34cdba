"""A list of integer records that lives on disk, so that an index of any number of rows takes no memory."""

import os
import struct
import tempfile
from typing import Any


class Records:
    def __init__(self, width: int, content: bytes = b"") -> None:
        self._width, self._layout = width, struct.Struct(f"{width}q")
        self._file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115  (it has no name, so a killed job leaves nothing)
        self._file.write(content)
        self._length = len(content) // self._layout.size

    def append(self, *record: int) -> None:
        self._file.write(self._layout.pack(*record))
        self._length += 1

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, index: int) -> tuple[int, ...]:
        # pread, because forked data-loader workers share the file's position.
        size = self._layout.size
        return self._layout.unpack(os.pread(self._file.fileno(), size, range(self._length)[index] * size))

    def __reduce__(self) -> tuple[Any, ...]:
        return Records, (self._width, os.pread(self._file.fileno(), self._length * self._layout.size, 0))

    def __del__(self) -> None:
        self._file.close()
