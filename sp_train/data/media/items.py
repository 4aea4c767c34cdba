"""What stands in a sample for an image, a video or an audio clip, and the call to the processor that makes it."""

import copy
from dataclasses import dataclass, replace
from typing import Any, Literal, Protocol, Self

import torch
from torch import Tensor

from sp_train.batch.media import RENAMED, holds_pixels
from sp_train.compat.patching import surrounded
from sp_train.data.errors import BadRow, DataError

# "skim" parses a row and looks for its files, and gives no sample. "train" gives the tokens, from the files' headers
# and indexes, and leaves the pixels to `MediaReader.read`. "measure" also decodes the images, and "verify" the videos.
Effort = Literal["skim", "train", "measure", "verify"]


class Recording(Protocol):
    """How to make an item's pixels or spectrogram. It is small and hashable, and equal ones give equal values."""

    @property
    def kind(self) -> str: ...

    def frames_from(self, start: int, count: int) -> Self:
        """A part, whose values are the same as in the whole."""


@dataclass(frozen=True)
class MediaItem:
    text: str  # what the processor writes in place of the template's placeholder
    tensors: dict[str, Tensor]  # pixels or a spectrogram, on the meta device until they are read, and their tables
    recording: Recording
    track: "MediaItem | None" = None  # a video's sound, if its tokens lie among the video's

    @property
    def kind(self) -> str:
        return self.recording.kind

    @property
    def pixels(self) -> Tensor:
        """Or its spectrogram. A mask may be larger, but has whole numbers."""
        large = (tensor for key, tensor in self.tensors.items() if holds_pixels(key))
        return max(large, key=lambda tensor: (tensor.is_floating_point(), tensor.numel()))

    def without_pixels(self) -> Self:
        return replace(self, tensors={key: x.to("meta") if holds_pixels(key) else x for key, x in self.tensors.items()})


def process(processor: Any, recording: Recording, name: str, copies: int = 1, **inputs: Any) -> MediaItem:
    """Runs the processor on one item, or on several `copies` of which the first is kept. `name` is for messages."""
    try:
        (text, *_), output = run_processor(processor, recording.kind, copies, **inputs)
    except (ValueError, RuntimeError, ZeroDivisionError) as error:
        if isinstance(error, DataError):
            raise
        raise BadRow(f"the model's processor refuses {name}: {error}") from None
    if copies > 1:
        output = {key: value[:1] for key, value in output.items() if len(value) == copies}
    return MediaItem(text, {key: torch.as_tensor(value) for key, value in output.items()}, recording)


def placeholder_of(processor: Any, kind: str) -> str:
    """What a chat template writes for a medium. It is usually the token that the processor then repeats."""
    return str(getattr(processor, f"{kind}_placeholder_token", None) or getattr(processor, f"{kind}_token"))


def run_processor(processor: Any, kind: str, count: int, **inputs: Any) -> tuple[list[str], dict[str, Any]]:
    """What it writes for each of a row's `count` placeholders, and all that it returns but the tokens."""
    replaced: list[dict[str, Any]] = []

    def note(own: Any, *args: Any, **kwargs: Any) -> Any:
        texts, changes = own(*args, **kwargs)
        replaced.extend(changes[0] if changes else ())
        return texts, changes

    # HunYuan's insists on the marks that a chat template puts around a placeholder.
    start, end = (str(getattr(processor, f"{kind}_{edge}_token", None) or "") for edge in ("start", "end"))
    text = [(start + placeholder_of(processor, kind) + end) * count]
    settings: dict[str, Any] = {"padding": False}  # which would change the tokenizer's state
    if kind == "audio":  # some of those processors give nothing else
        settings["return_tensors"] = "pt"
    with surrounded(private := copy.copy(processor), "get_text_with_replacements", note):  # threads share the processor
        output = private(text=text, text_kwargs=settings, **inputs)
    if len(replaced) != count:
        raise DataError(f"{type(processor).__name__} is not supported: it does not report its {kind} tokens.")
    tokens = ("input_ids", "attention_mask", "video_metadata", *(key for key in output if "token_type_ids" in key))
    media = {RENAMED.get(key, key): value for key, value in output.items() if value is not None and key not in tokens}
    return [change["replacement"] for change in replaced], media
