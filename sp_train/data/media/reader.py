"""Takes a conversation's media one at a time, each through the model's processor.

Taken singly, media can be measured without their pixels, left out by a cut, mixed freely in a packed row, and read by
whichever rank will encode them.
"""

from collections.abc import Generator, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from itertools import groupby
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sp_train.batch.media import concatenate
from sp_train.data.errors import BadRow, DataError
from sp_train.data.media.audio import AudioClip, AudioReader
from sp_train.data.media.files import Finder
from sp_train.data.media.frames import VideoFileFrame
from sp_train.data.media.items import Effort, MediaItem, Recording, run_processor
from sp_train.data.media.sampling import Timing
from sp_train.data.media.served import supports_audio, with_options
from sp_train.data.media.vision import FrameSpec, Vision
from sp_train.data.media.waveforms import has_sound
from sp_train.data.options import DataOptions
from sp_train.data.rows.references import Medium, PartOptions

IMAGE_COUNTS = "batch_num_images"
MEDIA_TYPES = "mm_token_type_ids"
OWN_BATCHES = "So rows cannot be read for it. Pass its batches to a Trainer of your own."


@dataclass(frozen=True)
class _PairLayout:
    """What a processor does with two media in one row, beyond what it does with each alone."""

    dims: dict[str, int] = field(default_factory=dict)  # along which it joins each tensor
    counter: tuple[int, int] | None = None  # if it numbers their texts: the place of the digit, and the first number
    differs: bool = False  # whether it makes something else of each, as LLaVA-OneVision tiles only a sole image


class MediaReader:
    def __init__(self, processor: Any, options: DataOptions) -> None:
        kinds = [kind for kind in ("image", "video") if hasattr(processor, f"{kind}_processor")]
        if supports_audio(processor):
            kinds.append("audio")
        self.placeholders = {kind: token for kind in kinds if (token := getattr(processor, f"{kind}_token", None))}
        self._processor = with_options(processor, options) if self.placeholders else processor
        self.vision = Vision(self._processor, options, self.placeholders)
        self.audio = AudioReader(self._processor) if supports_audio(processor) else None
        self._reads_tracks = options.use_audio_in_video
        if self._reads_tracks and not self.audio:
            raise DataError(
                f"--use-audio-in-video needs a model that takes audio. {type(processor).__name__} does not."
            )
        self._pair_layouts: dict[str, _PairLayout] = {}
        self._token_type_keys: list[str] = []
        self.opening = ""  # what the processor writes before any text, and its tokenizer does not
        if self.placeholders:
            made = _text_alone(processor)
            self._token_type_keys = [key for key in made if key.endswith("token_type_ids")]
            if MEDIA_TYPES in processor.model_input_names and MEDIA_TYPES not in made:  # Cosmos 3 has to be asked
                self._token_type_keys.append(MEDIA_TYPES)
            ids, plain = np.asarray(made["input_ids"][0]).tolist(), processor.tokenizer(".")["input_ids"]
            self.opening = processor.tokenizer.decode(ids[: -len(plain)]) if ids[-len(plain) :] == plain else ""

    def refuse_others(self, media: Sequence[Medium]) -> None:
        for kind in (medium.kind for medium in media):
            if kind != "audio" and _hides_image_tokens(self._processor):
                raise DataError(f"{type(self._processor).__name__} does not report its image tokens. {OWN_BATCHES}")
            if not self.placeholders:
                plural = kind if kind == "audio" else f"{kind}s"
                raise BadRow(f"the row has {plural}, but the model takes only text")
            if kind == "audio" and not self.audio:
                raise BadRow("the row has audio, but the model's processor takes none")

    def measured(self, parts: Sequence[Any], finder: Finder, effort: Effort) -> Iterator[Any]:
        """A turn's parts, with items in the place of its media."""
        parts = list(parts)
        while parts:
            part = parts.pop(0)
            if not isinstance(part, Medium):
                yield part
            elif part.kind == "audio":
                yield self._audio_item(part, finder)
            elif part.kind == "video" and self._reads_tracks:
                (video, *others) = self.vision.measure(part, finder, effort)
                # LLaMA-Factory lists a video's sound as a file of its own, right after it.
                listed = parts and isinstance(parts[0], Medium) and parts[0].kind == "audio"
                track = self._listed_track(parts.pop(0), part, finder) if listed else self._track(video, part)
                yield from (*self._with_track(video, track), *others)
            else:
                yield from self.vision.measure(part, finder, effort)

    def review(self, items: Sequence[MediaItem]) -> None:
        """Of a sample's items, tracks included."""
        if len({bool(item.track) for item in items if item.kind == "video"}) > 1:
            raise BadRow("some of the row's videos have sound and some have none, which the model cannot tell apart")

    def in_one_sample(self, items: Sequence[MediaItem]) -> list[MediaItem]:
        """A sample's items, which were each measured alone, as the processor makes them in one call."""
        if self.audio and len(clips := [item for item in items if item.kind == "audio"]) > 1:
            items = [self.audio.padded_among(item, clips) if item.kind == "audio" else item for item in items]
        if sum(item.kind == "image" for item in items) < 2 or not self._pair_layout("image").differs:
            return list(items)
        return [self.vision.among_several(item) if item.kind == "image" else item for item in items]

    def texts(self, items: Sequence[MediaItem]) -> list[str]:
        """What the processor writes for a sample's items of one kind. MiniCPM numbers them."""
        if len(items) < 2 or (counter := self._pair_layout(items[0].kind).counter) is None:
            return [item.text for item in items]
        place, first = counter
        return [f"{item.text[:place]}{number}{item.text[place + 1 :]}" for number, item in enumerate(items, first)]

    def token_types(self, ids: np.ndarray) -> dict[str, np.ndarray]:
        """A sample's entries such as `mm_token_type_ids`. They may depend on the marks that the template writes."""
        processor, types = self._processor, {}
        for key in self._token_type_keys:
            if key in processor.tokenizer.model_input_names:  # the tokenizer's own, for pairs of sentences
                types[key] = np.zeros_like(ids)
            else:
                create = getattr(processor, f"create_{key}", processor.create_mm_token_type_ids)
                types[key] = np.asarray(create([ids.tolist()])[0], dtype=ids.dtype)
        return types

    def join(self, rows: Sequence[Sequence[tuple[str, dict[str, Tensor]]]]) -> dict[str, Any]:
        """From the kind and the tensors of each row's media to the batch's, as the processor would lay them out."""
        kinds = {key: kind for row in rows for kind, tensors in row for key in tensors}
        joined: dict[str, Any] = {}
        for key, kind in kinds.items():
            # Some processors give a video's frames as the tiles of an image.
            layout = self._pair_layout("image" if key in self._pair_layout("image").dims else kind)
            found = [[tensors[key] for _, tensors in row if key in tensors] for row in rows]
            flat = [tensor for row in found for tensor in row]
            if (dim := layout.dims.get(key, 0)) == 1:  # [batch, tiles, ...], with tiles of zeros as padding
                flat, dim = [concatenate(key, row, 1) if row else flat[0][:, :0] for row in found], 0
            tensor = concatenate(key, flat, dim) if flat[0].ndim else flat[0]
            joined[key] = (
                tensor.tolist() if key in self._processor.skip_tensor_conversion or not tensor.ndim else tensor
            )
        if "image" in kinds.values() and self._pair_layout("image").differs:
            # The model tells a sole image from the others by their count. Those that were not alone have no entry.
            alone = [IMAGE_COUNTS in tensors for row in rows for kind, tensors in row if kind == "image"]
            runs = [[1] * len(list(run)) if sole else [len(list(run))] for sole, run in groupby(alone)]
            joined[IMAGE_COUNTS] = torch.tensor([count for run in runs for count in run])
        return joined

    def read(self, recordings: Sequence[Recording]) -> Generator[dict[str, Tensor], None, None]:
        """The processor's tensors for each. Those that follow on in one file are decoded in one run."""
        for is_sound, run in groupby(recordings, lambda recording: isinstance(recording, AudioClip)):
            reader: Any = self.audio if is_sound else self.vision
            with closing(reader.read(list(run))) as results:
                yield from results

    def _pair_layout(self, kind: str) -> _PairLayout:
        if kind not in self._pair_layouts:
            try:
                self._pair_layouts[kind] = self._try_a_pair(kind) if kind in self.vision.kinds else _PairLayout()
            except ValueError:  # it takes only one in a row
                self._pair_layouts[kind] = _PairLayout()
        return self._pair_layouts[kind]

    def _try_a_pair(self, kind: str) -> _PairLayout:
        run = self.vision.frames_per_patch if kind == "video" else 1
        spec = FrameSpec(kind, (), (64, 64), "{}", Timing.of_run(run) if kind == "video" else None)
        black = torch.zeros(run, 3, 64, 64, dtype=torch.uint8)
        ((sole,), one), (texts, two) = (
            run_processor(self._processor, kind, count, **self.vision.inputs_for(spec, [black] * count))
            for count in (1, 2)
        )
        shapes = {key: zip(np.shape(one[key]), np.shape(two[key]), strict=True) for key in one}
        dims = {key: next((dim for dim, (a, b) in enumerate(both) if a != b), 0) for key, both in shapes.items()}
        place = next((place for place, (a, b) in enumerate(zip(*texts, strict=False)) if a != b), len(texts[0]))
        counter = (place, int(texts[0][place])) if texts[0][place : place + 1].isdigit() else None
        return _PairLayout(dims, counter, IMAGE_COUNTS in one and sole != texts[0])

    def _audio_item(self, medium: Medium, finder: Finder) -> MediaItem:
        assert self.audio and not isinstance(medium.reference, tuple)
        file = finder.find(medium.reference, "audio")
        return self.audio.measure(file, medium.options.audio_start, medium.options.audio_end)

    def _listed_track(self, sound: Medium, video: Medium, finder: Finder) -> MediaItem:
        """It takes its video's clip times where it has none."""
        times = PartOptions(audio_start=video.options.video_start, audio_end=video.options.video_end)
        return self._audio_item(replace(sound, options=times | sound.options), finder)

    def _track(self, video: MediaItem, medium: Medium) -> MediaItem | None:
        assert self.audio and isinstance(video.recording, FrameSpec)
        frame = video.recording.frames[0]
        if not isinstance(frame, VideoFileFrame) or not has_sound(frame.track.file):
            return None
        return self.audio.measure(frame.track.file, medium.options.video_start, medium.options.video_end)

    def _with_track(self, video: MediaItem, track: MediaItem | None) -> list[MediaItem]:
        """Omni weaves the sound's tokens among the video's, by their times. Gemma 4 takes the sound after the video."""
        if track is None or not hasattr(self._processor, "replace_video_with_audio_token"):
            return [video, track] if track else [video]
        assert isinstance(video.recording, FrameSpec)
        processor = self._processor
        times = {"video_second_per_grid": [self.vision.frames_per_patch / video.recording.rate]}
        tokens = {"num_audio_tokens": [track.text.count(processor.audio_token)]}
        settings = {name: getattr(processor, name) for name in ("position_id_per_seconds", "seconds_per_chunk")}
        text = processor.replace_video_with_audio_token(video.tensors | times, 0, tokens, 0, **settings)
        return [replace(video, text=text, track=track)]


def _hides_image_tokens(processor: Any) -> bool:
    """Older processors, such as that of Idefics2, write them out in a way of their own."""
    from transformers import ProcessorMixin

    return (
        hasattr(processor, "image_processor")
        and type(processor).replace_image_token is ProcessorMixin.replace_image_token
    )


def _text_alone(processor: Any) -> Any:
    try:
        return processor(text=["."], return_tensors="pt")
    except ValueError as error:  # as PaliGemma's and GOT-OCR's do, which take no chat
        raise DataError(f"{type(processor).__name__} writes its own prompt around an image. {OWN_BATCHES}") from error
