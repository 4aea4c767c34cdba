"""Runs the model's processor on audio: a block of 30 seconds at a time where that is known to work, or else a clip."""

import math
from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from importlib.metadata import version
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from sp_train.batch.media import holds_pixels
from sp_train.data import cache
from sp_train.data.errors import BadRow
from sp_train.data.media.files import MediaFile
from sp_train.data.media.items import MediaItem, process
from sp_train.data.media.served import is_of
from sp_train.data.media.waveforms import Mark, Waveform, decode_sound, index_sound

FEATURES = "input_features"
BLOCK_SECONDS = 30
KEPT_FROM_SECONDS = 120  # the index of a longer file is cached on disk; a shorter one is decoded again
WHISPER_RANGE = 2.0  # Whisper clamps features to at most this far below the clip's highest


def supports_audio(processor: Any) -> bool:
    return bool(getattr(processor, "feature_extractor", None) and getattr(processor, "audio_token", None))


def audio_reader(processor: Any) -> "ClipReader":
    return (BlockReader if is_of(processor, "Gemma4", "Qwen2_5Omni", "Qwen3Omni") else ClipReader)(processor)


@dataclass(frozen=True)
class AudioClip:
    kind: ClassVar[str] = "audio"
    waveform: Waveform
    clip: range  # of samples, at the processor's rate
    frames: range = range(0)  # of the clip's spectrogram
    floor: float = -math.inf

    def frames_from(self, start: int, count: int) -> "AudioClip":
        return replace(self, frames=self.frames[start : start + count])


class ClipReader:
    """Hands the processor each clip whole, so the rank that encodes a clip decodes all of it."""

    def __init__(self, processor: Any) -> None:
        self._processor, self._extractor = processor, processor.feature_extractor
        self.rate: int = self._extractor.sampling_rate

    def measure(self, file: MediaFile, start: float | None, end: float | None) -> MediaItem:
        """The clip between these times, in seconds. Its spectrogram or waveform is on the meta device."""
        sound = self._between(file, start, end)
        item = self._of_samples(sound, np.zeros(len(sound.clip), np.float32))
        return replace(item, tensors={key: x.to("meta") if holds_pixels(key) else x for key, x in item.tensors.items()})

    def read(self, sounds: Sequence[AudioClip]) -> Generator[dict[str, Tensor], None, None]:
        for sound in sounds:
            samples = decode_sound(sound.waveform, self.rate, sound.clip.start, sound.clip.stop)
            yield self._of_samples(sound, samples).tensors

    def frames(self, tensors: dict[str, Tensor]) -> Tensor:
        """`[frames, ...]`, of what `read` gives."""
        return next(tensor[0] for key, tensor in tensors.items() if holds_pixels(key))

    def _between(self, file: MediaFile, start: float | None, end: float | None) -> AudioClip:
        waveform = _indexed(file)
        whole = range(waveform.length_at(self.rate))
        first, stop = (None if time is None else round(time * self.rate) for time in (start, end))
        sound = AudioClip(waveform, whole[first:stop])
        if len(sound.clip) < self.rate // 10:
            asked = f" from {start or 0:g} s" + ("" if end is None else f" to {end:g} s") if start or end else ""
            raise BadRow(f"{file.name} is {len(whole) / self.rate:.2f} s long, and has less than 0.1 s of sound{asked}")
        return sound

    def _of_samples(self, sound: AudioClip, samples: np.ndarray) -> MediaItem:
        settings = {"sampling_rate": self.rate, "return_tensors": "pt"}
        return process(self._processor, sound, sound.waveform.file.name, audio=[samples], audio_kwargs=settings)


class BlockReader(ClipReader):
    """Decodes and processes each block alone, so a rank can make any part of a long clip's spectrogram.

    Nothing is cut: the blocks add up to what the processor gives with its truncation off.
    """

    def __init__(self, processor: Any) -> None:
        super().__init__(processor)
        self._is_whisper = is_of(self._extractor, "Whisper")
        self._mask_key = "feature_attention_mask" if self._is_whisper else "input_features_mask"
        self._time_axis = 2 if self._is_whisper else 1

    def measure(self, file: MediaFile, start: float | None, end: float | None) -> MediaItem:
        sound = self._between(file, start, end)
        # Every block adds as many frames and tokens, so silence as long as the rest gives the clip's shape.
        blocks = max(0, len(sound.clip) - self.rate) // (BLOCK_SECONDS * self.rate)
        rest = self._of_silence(len(sound.clip) - blocks * BLOCK_SECONDS * self.rate, self._padding(sound))
        frames, tokens = (n + blocks * each for n, each in zip(self._sizes(rest), self._per_block, strict=True))
        token = self._processor.audio_token
        text = rest.text.replace(token * rest.text.count(token), token * tokens)
        sound = replace(sound, frames=range(frames))
        if self._is_whisper and frames > self._per_block[0]:
            sound = replace(sound, floor=self._highest(sound) - WHISPER_RANGE)
        blank = torch.empty(frames, self._frames_of(rest).shape[1], device="meta")
        return replace(rest, text=text, tensors=self._as_tensors(blank), recording=sound)

    def read(self, sounds: Sequence[AudioClip]) -> Generator[dict[str, Tensor], None, None]:
        size = self._per_block[0]

        @lru_cache(maxsize=2)  # neighbours share a block or two
        def block(whole: AudioClip, number: int) -> Tensor:
            item, margin = self._block(whole, number)
            return self._frames_of(item)[margin : margin + size].clamp(min=whole.floor)

        for sound in sounds:
            whole, first = replace(sound, frames=range(0)), sound.frames.start // size
            blocks = [block(whole, number) for number in range(first, math.ceil(sound.frames.stop / size))]
            yield self._as_tensors(torch.cat(blocks).narrow(0, sound.frames.start % size, len(sound.frames)).clone())

    def frames(self, tensors: dict[str, Tensor]) -> Tensor:
        return tensors[FEATURES].movedim(self._time_axis, 1)[0]

    def _block(self, sound: AudioClip, number: int) -> tuple[MediaItem, int]:
        """A block between a second of each neighbour, and the number of frames before its own."""
        before = min(number, 1)
        start, stop = (number * BLOCK_SECONDS - before) * self.rate, ((number + 1) * BLOCK_SECONDS + 1) * self.rate
        wanted = sound.clip[start:stop]
        samples = decode_sound(sound.waveform, self.rate, wanted.start, wanted.stop)
        # A hard edge could be louder than anything in the clip, and Whisper's floor goes by the loudest.
        fade = np.hanning(self.rate)[: self.rate // 2].astype(np.float32)
        if before:
            samples[: len(fade)] *= fade
        if stop < len(sound.clip):
            samples[-len(fade) :] *= fade[::-1]
        item = self._process(sound, samples, self._padding(sound), sound.waveform.file.name)
        return item, before * self._per_block[0] // BLOCK_SECONDS

    def _highest(self, sound: AudioClip) -> float:
        def find() -> float:
            numbers = range(math.ceil(len(sound.frames) / self._per_block[0]))
            return max(float(self._block(sound, number)[0].tensors[FEATURES].max()) for number in numbers)

        key = ["loudest", sound.clip, self._extractor.to_json_string()]
        return _cached(sound.waveform.file, key, find, lambda _: len(sound.clip) / self.rate)

    @cached_property
    def _per_block(self) -> tuple[int, int]:
        """Frames and tokens."""
        short, long = (self._sizes(self._of_silence(seconds * self.rate, 0)) for seconds in (1, 1 + BLOCK_SECONDS))
        return long[0] - short[0], long[1] - short[1]

    def _padding(self, sound: AudioClip) -> int:
        """Qwen2.5 pads a short clip to a fixed length. One second of zeros gives the same last frames as more would."""
        return min(self.rate, max(0, getattr(self._extractor, "n_samples", 0) - len(sound.clip)))

    def _of_silence(self, samples: int, padding: int) -> MediaItem:
        sound = AudioClip(Waveform(MediaFile("silence", b""), self.rate, samples, ()), range(samples))
        return self._process(sound, np.zeros(samples, np.float32), padding, f"audio of {samples} samples")

    def _process(self, sound: AudioClip, samples: np.ndarray, padding: int, name: str) -> MediaItem:
        settings = {"truncation": False, "max_length": len(samples) + padding, "sampling_rate": self.rate}
        return process(self._processor, sound, name, audio=[samples], audio_kwargs=settings | {"return_tensors": "pt"})

    def _sizes(self, item: MediaItem) -> tuple[int, int]:
        return int(item.tensors[self._mask_key].sum()), item.text.count(self._processor.audio_token)

    def _frames_of(self, item: MediaItem) -> Tensor:
        return self.frames(item.tensors)[: self._sizes(item)[0]]

    def _as_tensors(self, frames: Tensor) -> dict[str, Tensor]:
        mask = torch.ones(1, len(frames), dtype=torch.int32 if self._is_whisper else torch.bool)
        return {FEATURES: frames[None].movedim(1, self._time_axis), self._mask_key: mask}


def _indexed(file: MediaFile) -> Waveform:
    def index() -> tuple[int, int, tuple[Mark, ...]]:
        waveform = index_sound(file)
        return waveform.rate, waveform.samples, waveform.marks

    rate, samples, marks = _cached(file, "marks", index, lambda found: found[1] / found[0])
    return Waveform(file, rate, samples, tuple(map(Mark._make, marks)))


def _cached(file: MediaFile, key: object, find: Callable[[], Any], seconds: Callable[[Any], float]) -> Any:
    """Caches a result that takes decoding a whole file, so that training reuses what the check has found."""
    if not isinstance(file.content, Path):
        return find()
    entry = [cache.stamp(file.content), key, version("av")]
    return cache.remembered("sound", entry, find, lambda found: seconds(found) >= KEPT_FROM_SECONDS)
