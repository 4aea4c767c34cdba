"""What stands in a sample for an image, a video or an audio clip, and the call to the processor that makes it."""

from dataclasses import dataclass
from typing import Any, Literal, Protocol, Self

import numpy as np
import torch
from torch import Tensor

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
    token_types: dict[str, dict[int, int]]  # for a key such as mm_token_type_ids, the value of each token id
    tensors: dict[str, Tensor]  # pixels or a spectrogram, on the meta device until they are read, and their companions
    recording: Recording
    track: "MediaItem | None" = None  # a video's sound, if its tokens lie among the video's

    @property
    def kind(self) -> str:
        return self.recording.kind


def process(processor: Any, recording: Recording, name: str, **inputs: Any) -> MediaItem:
    """Runs the processor on one item. `name` is for messages."""
    text = [getattr(processor, f"{recording.kind}_token")]
    settings = {"padding": False}  # padding would change the tokenizer's state, which threads share
    try:
        output = dict(processor(text=text, text_kwargs=settings, return_text_replacement_offsets=True, **inputs))
    except (ValueError, RuntimeError, ZeroDivisionError) as error:
        raise BadRow(f"the model's processor refuses {name}: {error}") from None
    if not (replaced := output.pop("text_replacement_offsets", [[]])[0]):
        raise DataError(f"{type(processor).__name__} is not supported: it does not report its {recording.kind} tokens.")
    ids = np.array(output.pop("input_ids")[0])
    types = {key: np.array(output.pop(key)[0]) for key in list(output) if key.endswith("token_type_ids")}
    output.pop("attention_mask", None)
    return MediaItem(
        replaced[0]["replacement"],
        {key: dict(zip(ids[row > 0].tolist(), row[row > 0].tolist(), strict=True)) for key, row in types.items()},
        {key: torch.as_tensor(value) for key, value in output.items()},
        recording,
    )
