"""Runs the model's processor on one audio clip at a time, or on only the part of one that a rank will encode."""

import math
from collections.abc import Generator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache, partial
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from sp_train.data.errors import BadRow
from sp_train.data.media.files import MediaFile, cached_if_long
from sp_train.data.media.items import MediaItem, process
from sp_train.data.media.served import extractor_of
from sp_train.data.media.spectrograms import BLOCK_SECONDS, Blocks, frames_of, time_axis_of, trial_sound
from sp_train.data.media.waveforms import Mark, Waveform, decode_sound, index_sound

FRAMES = "frames"  # the key of what is read of a part of a clip's spectrogram: `[frames, values]`


@dataclass(frozen=True)
class AudioClip:
    """The `Recording` of a sound."""

    kind: ClassVar[str] = "audio"
    waveform: Waveform
    samples: range  # at the processor's rate
    frames: range | None = None  # of its spectrogram. With None, all that the processor gives.
    floor: float = -math.inf  # to which the processor raises the quietest values of this clip
    window: int = 0  # if the processor makes a row of each stretch of so many samples, from that stretch alone
    beside: int = 0  # the samples of a longer clip in its sample, to which the processor pads it

    def frames_from(self, start: int, count: int) -> "AudioClip":
        return replace(self, frames=range(start, start + count))

    def row(self, number: int) -> "AudioClip":
        return replace(self, samples=self.samples[number * self.window : (number + 1) * self.window])


class AudioReader:
    def __init__(self, processor: Any) -> None:
        """`processor` has its truncation off."""
        self._processor, self._extractor = processor, extractor_of(processor)
        self.rate: int = self._extractor.sampling_rate

    def measure(self, file: MediaFile, start: float | None, end: float | None) -> MediaItem:
        """The clip between these times, in seconds. Its spectrogram or waveform is on the meta device."""
        clip = self._between(file, start, end)
        if self._blocks is None:
            return self._of_silence(replace(clip, window=self._window))
        if self._blocks.depth < math.inf and len(clip.samples) > BLOCK_SECONDS * self.rate:
            loudest = partial(self._blocks.loudest, partial(self._decode, clip), len(clip.samples))
            key = ["loudest", clip.samples, self._extractor.to_json_string()]
            highest = cached_if_long(file, key, loudest, lambda _: len(clip.samples) / self.rate)
            clip = replace(clip, floor=highest - self._blocks.depth)
        return replace(self._blocks.measure(len(clip.samples)), recording=clip)

    def padded_among(self, item: MediaItem, clips: Sequence[MediaItem]) -> MediaItem:
        """A processor pads a sample's clips to the longest, and the last feature of some towers depends on how far."""
        if self._blocks or self._window:  # each of their frames or windows stands for itself
            return item
        assert isinstance(item.recording, AudioClip)
        longest = max(len(clip.recording.samples) for clip in clips if isinstance(clip.recording, AudioClip))
        if longest == len(item.recording.samples):
            return item
        return self._of_silence(replace(item.recording, beside=longest))

    def read(self, clips: Sequence[AudioClip]) -> Generator[dict[str, Tensor], None, None]:
        """The processor's tensors for each whole clip, and the `FRAMES` of any other."""

        @lru_cache(maxsize=2)  # neighbours share a block or two
        def block(whole: AudioClip, number: int) -> Tensor:
            if self._blocks is None:
                return frames_of(self._whole(whole), self._time_axis)
            return self._blocks.frames(partial(self._decode, whole), len(whole.samples), number).clamp(min=whole.floor)

        for clip in clips:
            if (wanted := clip.frames) is None:
                yield self._whole(clip).tensors
                continue
            size = self._blocks.frames_each if self._blocks else wanted.stop
            numbers = range(wanted.start // size, math.ceil(wanted.stop / size))
            frames = torch.cat([block(replace(clip, frames=None), number) for number in numbers])
            yield {FRAMES: frames.narrow(0, wanted.start % size, len(wanted)).clone()}

    @cached_property
    def _blocks(self) -> Blocks | None:
        return Blocks.by_trial(self._process, self.rate, self._processor.audio_token)

    @cached_property
    def _time_axis(self) -> int:
        sound = trial_sound(self.rate)
        return time_axis_of(self._process(sound, len(sound))) or 1

    @cached_property
    def _window(self) -> int:
        """As in `AudioClip`, by trial. It is 0 if the processor does not cut a clip into rows."""
        window, sound = getattr(self._extractor, "n_samples", 0), trial_sound(self.rate)
        if not 0 < window < len(sound):
            return 0
        rows, second = (self._process(part, len(part)).pixels for part in (sound, sound[window : 2 * window]))
        return window if rows[1:2].shape == second.shape and torch.allclose(rows[1:2], second, atol=1e-6) else 0

    def _between(self, file: MediaFile, start: float | None, end: float | None) -> AudioClip:
        waveform = _indexed(file)
        whole = range(waveform.length_at(self.rate))
        first, stop = (None if time is None else round(time * self.rate) for time in (start, end))
        clip = AudioClip(waveform, whole[first:stop])
        if len(clip.samples) < self.rate // 10:
            asked = f" from {start or 0:g} s" + ("" if end is None else f" to {end:g} s") if start or end else ""
            raise BadRow(f"{file.name} is {len(whole) / self.rate:.2f} s long, and has less than 0.1 s of sound{asked}")
        return clip

    def _decode(self, clip: AudioClip, part: slice) -> np.ndarray:
        wanted = clip.samples[part]
        return decode_sound(clip.waveform, self.rate, wanted.start, wanted.stop)

    def _whole(self, clip: AudioClip) -> MediaItem:
        return self._process(self._decode(clip, slice(None)), len(clip.samples), clip.waveform.file.name, clip.beside)

    def _of_silence(self, clip: AudioClip) -> MediaItem:
        silence = np.zeros(len(clip.samples), np.float32)
        item = self._process(silence, len(silence), clip.waveform.file.name, clip.beside)
        return replace(item.without_pixels(), recording=clip)

    def _process(self, samples: np.ndarray, total: int, name: str = "the audio", beside: int = 0) -> MediaItem:
        """`samples` are some or all of a clip of `total`."""
        settings = {"sampling_rate": self.rate, "return_tensors": "pt"}
        # Some pad a clip to a fixed length: Whisper's tower needs its 30 seconds, but Qwen2.5's no five minutes.
        if not total <= (padded := getattr(self._extractor, "n_samples", 0)) <= BLOCK_SECONDS * self.rate:
            # One second of zeros gives the same last frames as more would.
            settings["max_length"] = max(len(samples), beside) + min(self.rate, max(0, padded - total))
        clip = AudioClip(Waveform(MediaFile(name, b""), self.rate, total, ()), range(total))
        sounds = [samples, np.zeros(beside, np.float32)] if beside else [samples]
        item = process(self._processor, clip, name, len(sounds), audio=sounds, audio_kwargs=settings)
        if not beside and not any(key.endswith("mask") for key in item.tensors):  # Phi-4 makes none for a sole clip
            return self._process(samples, total, name, beside=len(samples))
        return item


def _indexed(file: MediaFile) -> Waveform:
    def index() -> tuple[int, int, tuple[Mark, ...]]:
        waveform = index_sound(file)
        return waveform.rate, waveform.samples, waveform.marks

    rate, samples, marks = cached_if_long(file, "marks", index, lambda found: found[1] / found[0])
    return Waveform(file, rate, samples, tuple(map(Mark._make, marks)))
