"""Takes a conversation's media one at a time, each through the model's processor.

Taken singly, media can be measured without their pixels, left out by a cut, mixed freely in a packed row, and read by
whichever rank will encode them.
"""

from collections.abc import Generator, Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from itertools import groupby
from typing import Any

from torch import Tensor

from sp_train.data.errors import BadRow, DataError
from sp_train.data.media.files import Finder
from sp_train.data.media.frames import VideoFileFrame
from sp_train.data.media.hearing import Hearing, Sound, hears
from sp_train.data.media.items import Effort, MediaItem, Recording
from sp_train.data.media.served import is_omni, with_options
from sp_train.data.media.vision import Footage, Vision
from sp_train.data.media.waveforms import has_sound
from sp_train.data.options import DataOptions
from sp_train.data.report import Note
from sp_train.data.rows.references import Medium


class MediaReader:
    def __init__(self, processor: Any, options: DataOptions) -> None:
        kinds = [kind for kind in ("image", "video") if hasattr(processor, f"{kind}_processor")]
        kinds += ["audio"] * hears(processor)
        self.placeholders = {kind: token for kind in kinds if (token := getattr(processor, f"{kind}_token", None))}
        self._processor = with_options(processor, options) if self.placeholders else processor
        self.vision = Vision(self._processor, options, self.placeholders)
        self.hearing = Hearing(self._processor) if hears(processor) else None
        self._reads_tracks = options.use_audio_in_video
        if self._reads_tracks and not self.hearing:
            raise DataError(f"--use-audio-in-video needs a model that hears. {type(processor).__name__} does not.")
        self.token_type_keys: list[str] = []
        if self.placeholders:
            self.token_type_keys = [key for key in processor(text=["."]) if key.endswith("token_type_ids")]

    def refuse_others(self, media: Sequence[Medium]) -> None:
        for kind in (medium.kind for medium in media):
            if not self.placeholders:
                raise BadRow(f"the row has {kind}{'s' * (kind != 'audio')}, but the model takes only text")
            if kind == "audio" and not self.hearing:
                raise BadRow("the row has audio, which is read only for Gemma 4 and Qwen's Omni models")

    def measured(self, parts: Sequence[Any], finder: Finder, effort: Effort) -> Iterator[Any]:
        """A turn's parts, with items in the place of its media."""
        parts = list(parts)
        while parts:
            part = parts.pop(0)
            if not isinstance(part, Medium):
                yield part
            elif part.kind == "audio":
                yield self._hear(part, finder)
            elif part.kind == "video" and self._reads_tracks:
                (video, *others) = self.vision.see(part, finder, effort)
                # LLaMA-Factory lists a video's sound as a file of its own, right after it.
                listed = parts and isinstance(parts[0], Medium) and parts[0].kind == "audio"
                track = self._hear(parts.pop(0), finder) if listed else self._track(video, part)
                yield from (*self._with_track(video, track), *others)
            else:
                yield from self.vision.see(part, finder, effort)

    def review(self, items: Sequence[MediaItem]) -> set[Note]:
        """Of a sample's items, tracks included."""
        if len({bool(item.track) for item in items if item.kind == "video"}) > 1:
            raise BadRow("some of the row's videos have sound and some have none, which the model cannot tell apart")
        clips = [len(item.recording.clip) for item in items if isinstance(item.recording, Sound)]
        if self.hearing and clips and max(clips) > (most := self.hearing.served_seconds) * self.hearing.rate:
            return {("long audio", f"more than {most:g} s")}
        return set()

    def read(self, recordings: Sequence[Recording]) -> Generator[dict[str, Tensor], None, None]:
        """The processor's tensors for each. Those that follow on in one file are decoded in one run."""
        for is_sound, run in groupby(recordings, lambda recording: isinstance(recording, Sound)):
            sense: Any = self.hearing if is_sound else self.vision
            with closing(sense.read(list(run))) as results:
                yield from results

    def _hear(self, medium: Medium, finder: Finder) -> MediaItem:
        assert self.hearing and not isinstance(medium.reference, tuple)
        file = finder.find(medium.reference, "audio")
        return self.hearing.hear(file, medium.options.audio_start, medium.options.audio_end)

    def _track(self, video: MediaItem, medium: Medium) -> MediaItem | None:
        assert self.hearing and isinstance(video.recording, Footage)
        frame = video.recording.frames[0]
        if not isinstance(frame, VideoFileFrame) or not has_sound(frame.track.file):
            return None
        return self.hearing.hear(frame.track.file, medium.options.video_start, medium.options.video_end)

    def _with_track(self, video: MediaItem, track: MediaItem | None) -> list[MediaItem]:
        """Omni weaves the sound's tokens among the video's, by their times. Gemma 4 takes the sound after the video."""
        if track is None or not is_omni(self._processor):
            return [video, track] if track else [video]
        assert isinstance(video.recording, Footage)
        processor = self._processor
        times = {"video_second_per_grid": [self.vision.frames_per_patch / video.recording.rate]}
        tokens = {"num_audio_tokens": [track.text.count(processor.audio_token)]}
        settings = {name: getattr(processor, name) for name in ("position_id_per_seconds", "seconds_per_chunk")}
        text = processor.replace_video_with_audio_token(video.tensors | times, 0, tokens, 0, **settings)
        return [replace(video, text=text, track=track)]
