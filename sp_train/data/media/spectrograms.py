"""Makes a long clip's spectrogram one block at a time, so that a rank decodes only the blocks that it needs."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from sp_train.batch.media import holds_pixels
from sp_train.data.media.items import MediaItem

BLOCK_SECONDS = 30

Process = Callable[[np.ndarray, int], MediaItem]  # the processor, on some samples of a clip that has so many
Decode = Callable[[slice], np.ndarray]  # some samples of a clip


@dataclass(frozen=True)
class Blocks:
    """For a processor whose frames each depend on a short stretch of sound, and perhaps on the clip's loudest value."""

    process: Process
    rate: int
    token: str  # the placeholder
    time_axis: int
    frames_each: int  # that a block adds to a clip
    tokens_each: int
    depth: float = math.inf  # Whisper's processor raises all values to at most this far below the clip's highest

    @classmethod
    def by_trial(cls, process: Process, rate: int, token: str) -> "Blocks | None":
        """None unless the blocks of a trial sound add up to what the processor makes of the whole."""
        sound = trial_sound(rate)
        whole, rest = (process(part, len(sound)) for part in (sound, sound[BLOCK_SECONDS * rate :]))
        if len(whole.tensors) != 2 or len(whole.pixels) != 1 or (axis := time_axis_of(whole)) is None:
            return None
        frames, tokens = frames_of(whole, axis), whole.text.count(token) - rest.text.count(token)
        blocks = cls(process, rate, token, axis, len(frames) - len(frames_of(rest, axis)), tokens)
        if blocks.frames_each <= 0 or _sizes(blocks.measure(len(sound))) != _sizes(whole):
            return None
        joined = torch.cat([blocks.frames(lambda part: sound[part].copy(), len(sound), number) for number in (0, 1)])
        if joined.shape != frames.shape:
            return None
        for depth in (math.inf, round(float(frames.max() - frames.min()), 4)):
            if torch.allclose(joined.clamp(min=float(frames.max()) - depth), frames, rtol=0, atol=1e-5):
                return replace(blocks, depth=depth)
        return None

    def measure(self, samples: int) -> MediaItem:
        """Every block adds as many frames and tokens, so silence as long as the rest gives the clip's shapes."""
        count = max(0, samples - self.rate) // (BLOCK_SECONDS * self.rate)
        rest = self.process(np.zeros(samples - count * BLOCK_SECONDS * self.rate, np.float32), samples)
        tokens = rest.text.count(self.token)
        text = rest.text.replace(self.token * tokens, self.token * (tokens + count * self.tokens_each))
        mask = pad(_mask_of(rest), (count * self.frames_each, 0), value=1)
        shape = [mask.shape[1] if axis == self.time_axis else size for axis, size in enumerate(rest.pixels.shape)]
        blank = torch.empty(shape, dtype=rest.pixels.dtype, device="meta")
        return replace(rest, text=text, tensors={key: blank if holds_pixels(key) else mask for key in rest.tensors})

    def frames(self, decode: Decode, samples: int, number: int) -> Tensor:
        """`[frames, ...]` of one block, which is processed between a second of each neighbour."""
        before = min(number, 1)
        start, stop = (number * BLOCK_SECONDS - before) * self.rate, ((number + 1) * BLOCK_SECONDS + 1) * self.rate
        sound = decode(slice(start, stop))
        # A hard edge could be louder than anything in the clip, and the floor goes by the loudest.
        fade = np.hanning(self.rate)[: self.rate // 2].astype(np.float32)
        if before:
            sound[: len(fade)] *= fade
        if stop < samples:
            sound[-len(fade) :] *= fade[::-1]
        margin = before * self.frames_each // BLOCK_SECONDS
        return frames_of(self.process(sound, samples), self.time_axis)[margin : margin + self.frames_each]

    def loudest(self, decode: Decode, samples: int) -> float:
        blocks = (self.frames(decode, samples, n) for n in range(math.ceil(samples / (BLOCK_SECONDS * self.rate))))
        return max(float(frames.max()) for frames in blocks if len(frames))


def trial_sound(rate: int) -> np.ndarray:
    """A block and a little more of noise, which fades away and ends in silence."""
    count = BLOCK_SECONDS * rate + 237 * rate // 100
    noise = np.random.default_rng(0).uniform(-0.5, 0.5, count) * np.logspace(0, -2, count)
    noise[-rate // 2 :] = 0
    return noise.astype(np.float32)


def frames_of(item: MediaItem, time_axis: int) -> Tensor:
    """`[frames, ...]` of a clip, without its padding."""
    return item.pixels.movedim(time_axis, 1)[0, : int(_mask_of(item).sum())]


def time_axis_of(item: MediaItem) -> int | None:
    """The axis that is as long as the mask. Ask it of the trial sound: a short clip may be as long as it is wide."""
    mask = _mask_of(item)
    return next((axis for axis, size in enumerate(item.pixels.shape) if axis and (1, size) == mask.shape), None)


def _mask_of(item: MediaItem) -> Tensor:
    return next(tensor for key, tensor in item.tensors.items() if not holds_pixels(key))


def _sizes(item: MediaItem) -> tuple[object, ...]:
    return item.text, item.pixels.shape, _mask_of(item).shape, int(_mask_of(item).sum())
