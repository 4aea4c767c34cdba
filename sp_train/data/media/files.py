"""Finds the file behind a media reference: a path as any system writes it, a data URL, or a remote URL."""

import base64
import http.client
import io
import os
import re
import unicodedata
import urllib.parse
import urllib.request
from collections.abc import Callable
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any, BinaryIO

from sp_train.data import cache, limits
from sp_train.data.errors import BadRow
from sp_train.data.rows.references import Reference

KEPT_FROM_SECONDS = 120  # what is learnt of a longer recording is cached on disk; a shorter one is read again


@dataclass(frozen=True)
class MediaFile:
    name: str  # for messages
    content: Path | bytes

    def open(self) -> BinaryIO:
        return io.BytesIO(self.content) if isinstance(self.content, bytes) else open(self.content, "rb")

    def length(self) -> int:
        return len(self.content) if isinstance(self.content, bytes) else self.content.stat().st_size


@dataclass(frozen=True)
class Finder:
    """Looks for a relative path in each of its folders in turn."""

    folders: tuple[Path, ...]
    allow_remote: bool = False

    def find(self, reference: Reference, kind: str) -> MediaFile:
        if isinstance(reference, bytes):
            return MediaFile(f"an embedded {kind}", reference)
        if reference[:5].lower() == "data:":
            name = f"the {kind} in a data URL"
            return MediaFile(name, _data_url(reference, name))
        name = f"{kind} {reference[:300]!r}"
        scheme = match[1].lower() if (match := re.match(r"\s*(\w{2,})://", reference)) else None
        if scheme in ("http", "https"):
            if not self.allow_remote:
                raise BadRow(f"{name} is a remote URL. Pass --allow-remote to fetch it")
            return MediaFile(name, _download(reference.strip(), name))
        if scheme == "file":
            reference = urllib.parse.unquote(reference.partition("://")[2].removeprefix("localhost"))
        elif scheme:
            raise BadRow(f"{name} is a {scheme} URL. Only paths and data, file and http(s) URLs are read")
        return MediaFile(name, self._path(reference, name))

    def _path(self, written: str, name: str) -> Path:
        if "\0" in written:
            raise BadRow(f"{name} is missing: no path has a NUL character")
        slashed = os.path.expanduser(written.strip().replace("\\", "/"))
        # macOS and other systems spell the same accent with different code points.
        spellings = (written, slashed, unicodedata.normalize("NFC", slashed), unicodedata.normalize("NFD", slashed))
        # Names on disk are UTF-8 even where a batch system has left the locale at ASCII.
        names = [os.fsdecode(spelling.encode()) for spelling in spellings]
        for path in (folder / entry for folder in self.folders for entry in names):
            if os.path.isfile(path) or os.path.isdir(path):
                return path
        tried = str(self.folders[0] / slashed)[:500]
        raise BadRow(f"{name} is missing: no file at {tried!r}. Paths start at the data file, or at --media-root")


def cached_if_long(file: MediaFile, key: object, find: Callable[[], Any], seconds: Callable[[Any], float]) -> Any:
    """Caches a result that takes reading a whole file, so that the ranks reuse what the check has found."""
    if not isinstance(file.content, Path):
        return find()
    entry = [cache.stamp(file.content), key, version("av")]
    return cache.remembered("recordings", entry, find, lambda found: seconds(found) >= KEPT_FROM_SECONDS)


def _data_url(url: str, name: str) -> bytes:
    header, _, payload = url.partition(",")
    data = urllib.parse.unquote_to_bytes(payload)
    if not header.lower().endswith(";base64"):
        return data
    try:
        return base64.urlsafe_b64decode(data + b"==")  # takes both alphabets, with or without padding
    except ValueError as error:
        raise BadRow(f"{name} is broken: {error}") from None


def _download(url: str, name: str) -> bytes:
    try:
        address = urllib.parse.quote(url, safe="%/:=&?~#+!$,;'@()*[]")
        with urllib.request.urlopen(address, timeout=limits.DOWNLOAD_TIMEOUT_SECONDS) as response:
            data = response.read(limits.MAX_DOWNLOAD_BYTES + 1)
    except (OSError, ValueError, http.client.HTTPException) as error:
        raise BadRow(f"{name} could not be fetched: {error}") from None
    if len(data) > limits.MAX_DOWNLOAD_BYTES:
        raise BadRow(f"{name} is larger than the limit of {limits.MAX_DOWNLOAD_BYTES:,} bytes for a download")
    return data
