"""How a row names its images, videos and audio: in typed parts, or in lists that markers point into."""

import re
import reprlib
from dataclasses import dataclass, field, fields, replace
from typing import Annotated, Any

from pydantic import Field

from sp_train.data.errors import BadRow
from sp_train.data.rows.values import as_list, as_text, decoded, first_of
from sp_train.errors import SequenceParallelError
from sp_train.validation import validated

Seconds = Annotated[float, Field(ge=0, le=1e9)]
Rate = Annotated[float, Field(ge=1e-6, le=1e6)]
Count = Annotated[int, Field(gt=0, le=2**40)]


@dataclass(frozen=True)
class PartOptions:
    """What a typed part says of its own medium, in Qwen's keys. Each overrides the run's option."""

    video_start: Seconds | None = None
    video_end: Seconds | None = None
    audio_start: Seconds | None = None
    audio_end: Seconds | None = None
    fps: Rate | None = None  # frames to take from each second; of listed frames without `sample_fps`, their own rate
    sample_fps: Rate | None = None  # the rate at which listed frames were taken
    nframes: Count | None = None
    min_frames: Count | None = None
    max_frames: Count | None = None
    min_pixels: Count | None = None  # of an image, or of each frame
    max_pixels: Count | None = None
    total_pixels: Count | None = None  # of a video, where a pair of frames counts once
    resized_height: Count | None = None
    resized_width: Count | None = None

    def __or__(self, other: "PartOptions") -> "PartOptions":
        return replace(self, **{name: value for name, value in vars(other).items() if value is not None})


KINDS = ("image", "video", "audio")
# The keys that are read here: of a row or a turn, and of a typed part. `sp-train data` lists the others as ignored.
LIST_KEYS = {kind + ending for kind in KINDS for ending in ("", "s", "_path", "_paths")}
PART_KEYS = {*KINDS, "input_audio", "path", "url", "frames", "value", "base64", "index"}
PART_KEYS |= {f"{kind}_url" for kind in KINDS}

_OPTION_TYPES = {option.name: option.type for option in fields(PartOptions)}
_CLIP_TIME = re.compile(r"(?:(video|audio)_|clip_|segment_)?(?:(start|begin)|end|stop)(?:_?time|_s|_secs?|_seconds)?")
_STILL = re.compile(r"^data:image/|\.(png|jpe?g|webp|bmp|tiff?|avif)$", re.IGNORECASE)
_ENDINGS = {
    "image": "png|jpe?g|webp|bmp|tiff?|avif|gif|heic",
    "video": "mp4|m4v|mov|mkv|webm|avi|flv|wmv|mpe?g|3gp",
    "audio": "wav|flac|mp3|m4a|aac|ogg|opus",
}

Reference = str | bytes  # a path, a URL, or the file's content


@dataclass(frozen=True)
class Medium:
    kind: str
    reference: Reference | tuple[Reference, ...]  # a tuple is a video's frames
    options: PartOptions = PartOptions()


@dataclass(frozen=True)
class Marker:
    """A marker, or a part that points into the row's `images`, `videos` or `audios`."""

    kind: str
    index: int | None = None
    options: PartOptions = field(default=PartOptions(), compare=False)

    def filled(self, medium: Medium) -> Medium:
        return replace(medium, options=medium.options | self.options)


def kind_of_file(value: Any) -> str | None:
    """Whether a value is the path or URL of an image, a video or audio, going by its ending."""
    if isinstance(value, dict) and value.keys() <= {"bytes", "path"}:  # as `datasets` stores a file
        return kind_of_file(value.get("path")) or ("image" if value.get("bytes") else None)
    for kind, endings in _ENDINGS.items() if isinstance(value, str) else ():
        if re.fullmatch(rf"data:{kind}/.*|[^\n]{{1,1000}}\.({endings})(\?\S*)?", value.strip(), re.I | re.S):
            return kind
    return None


def media_part(part: dict[str, Any], kind: str, where: str) -> Medium | Marker:
    for key in (kind, f"{kind}_url", "path", "url", "frames", "value"):
        if part.get(key):
            return _medium(kind, part[key], part)
    audio = part.get("input_audio")  # OpenAI's form
    if data := audio.get("data") if isinstance(audio, dict) else audio or part.get("base64"):
        return _medium(kind, data if str(data).startswith("data:") else f"data:;base64,{data}", part)
    index = part.get("index")
    if index is not None and not re.fullmatch(r"\d{1,9}(\.0)?", str(index)):  # pandas turns a nullable 0 into 0.0
        raise BadRow(f"{where} has the index {reprlib.repr(index)}, where a whole number from 0 is needed")
    return Marker(kind, None if index is None else int(float(index)), read_options(part, kind))


def _medium(kind: str, value: Any, part: dict[str, Any]) -> Medium:
    if isinstance(value, dict):
        part = value | part
        if kind == "video" and value.get("frames"):
            value = value["frames"]
    if kind == "video" and isinstance(value, list) and value:
        return Medium(kind, tuple(_reference(frame, "frame") for frame in value), read_options(part, kind))
    return Medium(kind, _reference(value, kind), read_options(part, kind))


def option_name(key: str, kind: str) -> str | None:
    """The field of `PartOptions` that a key sets for a medium of this kind, if any."""
    if time := _CLIP_TIME.fullmatch(key):
        applies = kind != "image" and time[1] in (None, kind)
        return f"{kind}_{'start' if time[2] else 'end'}" if applies else None
    is_size = key.endswith(("_pixels", "_height", "_width"))
    return key if key in _OPTION_TYPES and (kind == "video" or (kind == "image" and is_size)) else None


def read_options(values: dict[str, Any], kind: str, where: str = "a part") -> PartOptions:
    given: dict[str, Any] = {}
    for key, written in values.items():
        if (name := option_name(key, kind)) is None or written in (None, ""):
            continue
        try:
            value = validated(_as_seconds(written), _OPTION_TYPES[name], key, strict=False)
        except SequenceParallelError as error:
            raise BadRow(f"{where}'s {str(error).rstrip('.')}") from None
        if given.setdefault(name, value) != value:
            raise BadRow(f"{where} gives {name} twice, once as `{key}`. Keep one")
    if ("resized_height" in given) != ("resized_width" in given):
        raise BadRow(f"{where} has only one of `resized_height` and `resized_width`. Give both")
    return PartOptions(**given)


def _as_seconds(value: Any) -> Any:
    """Converts a time that is written as 1:02:03.5."""
    if not isinstance(value, str) or not re.fullmatch(r"(\d+:){1,2}\d+(\.\d+)?", value.strip()):
        return value
    return sum(float(number) * 60**place for place, number in enumerate(reversed(value.split(":"))))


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
    return [_medium(kind, value, {}) for value in values]


def one_for_each_marker(media: list[Medium], markers: int) -> list[Medium]:
    """A row's list of image files is one video's frames, unless each has a marker: then they are animations."""
    if len(media) == 1 and isinstance(files := media[0].reference, tuple) and len(files) == markers > 1:
        return [replace(media[0], reference=file) for file in files]
    return media
