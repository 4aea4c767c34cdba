"""How a row names its images and videos: in typed parts, or in lists that markers point into."""

import re
import reprlib
from dataclasses import dataclass
from typing import Any

from sp_train.data.errors import BadRow
from sp_train.data.values import as_list, as_text, decoded, first_of

KINDS = ("image", "video")
# The keys that are read here: of a row or a turn, and of a typed part. `sp-train data` lists the others as ignored.
LIST_KEYS = {kind + ending for kind in KINDS for ending in ("", "s", "_path", "_paths")}
PART_KEYS = {*KINDS, "image_url", "video_url", "path", "url", "frames", "value", "base64", "index", "fps"}
_STILL = re.compile(r"^data:image/|\.(png|jpe?g|webp|bmp|tiff?|avif)$", re.IGNORECASE)

Reference = str | bytes  # a path, a URL, or the file's content


@dataclass(frozen=True)
class Medium:
    kind: str
    reference: Reference | tuple[Reference, ...]  # a tuple is a video's frames
    fps: float | None = None  # of those frames


@dataclass(frozen=True)
class Marker:
    """A marker, or a part that points into the row's `images` or `videos`."""

    kind: str
    index: int | None = None


def media_part(part: dict[str, Any], kind: str, where: str) -> Medium | Marker:
    for key in (kind, f"{kind}_url", "path", "url", "frames", "value"):
        if part.get(key):
            return _medium(kind, part[key], part.get("fps"))
    if data := part.get("base64"):
        return _medium(kind, data if str(data).startswith("data:") else f"data:;base64,{data}")
    index = part.get("index")
    if index is not None and not re.fullmatch(r"\d{1,9}(\.0)?", str(index)):  # pandas turns a nullable 0 into 0.0
        raise BadRow(f"{where} has the index {reprlib.repr(index)}, where a whole number from 0 is needed")
    return Marker(kind, None if index is None else int(float(index)))


def _medium(kind: str, value: Any, fps: Any = None) -> Medium:
    if kind == "video" and isinstance(value, dict) and value.get("frames"):
        value, fps = value["frames"], value.get("fps")
    if fps is not None and not (type(fps) in (int, float) and 1e-6 <= fps <= 1e6):
        raise BadRow(f"a video has fps={reprlib.repr(fps)}, where a number of frames a second is needed")
    if kind == "video" and isinstance(value, list) and value:
        return Medium(kind, tuple(_reference(frame, "frame") for frame in value), fps)
    return Medium(kind, _reference(value, kind), fps)


def _reference(value: Any, kind: str) -> Reference:
    if isinstance(value, dict):
        value = value.get("bytes") or value.get("path") or value.get("url") or value
    if not isinstance(value, str | bytes) or not value:
        raise BadRow(f"{reprlib.repr(value)} is not the path or URL of any {kind}")
    return value if isinstance(value, bytes) else as_text(value, f"the {kind}'s path")


def listed_media(row: dict[str, Any]) -> dict[str, list[Medium]]:
    return {kind: _listed(row, kind) for kind in KINDS}


def _listed(row: dict[str, Any], kind: str) -> list[Medium]:
    one, many = (as_list(decoded(row.get(key), strict=False) or []) for key in (kind, f"{kind}s"))
    if one and many and one != many:
        raise BadRow(f"the row has both `{kind}` and `{kind}s`. Keep one")
    paths = as_list(first_of(row, f"{kind}_path", f"{kind}_paths") or [])
    values = [value for value in one or many or paths if value is not None]
    if kind == "video" and values and all(isinstance(value, str) and _STILL.search(value) for value in values):
        values = [values]
    return [_medium(kind, value) for value in values]
