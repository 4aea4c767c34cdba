"""References to single frames, which let a rank decode only its own, and a decoder that seeks as little as it can."""

import contextlib
from collections.abc import Generator, Iterable, Iterator
from dataclasses import dataclass
from itertools import groupby
from typing import TYPE_CHECKING, cast

import numpy as np
from PIL import Image

from sp_train.data.errors import BadRow, DataError
from sp_train.data.media.containers import Keyframe, Track, open_container
from sp_train.data.media.files import MediaFile
from sp_train.data.media.images import as_shown, load_image, open_image

if TYPE_CHECKING:
    from av import Packet, VideoFrame


@dataclass(frozen=True)
class Still:
    file: MediaFile


@dataclass(frozen=True)
class AnimationFrame:
    file: MediaFile
    number: int


@dataclass(frozen=True)
class VideoFileFrame:
    track: Track
    stamp: int
    keyframe: Keyframe | None  # the last one up to this frame


Frame = Still | AnimationFrame | VideoFileFrame


def decode(frames: Iterable[Frame]) -> Generator[np.ndarray, None, None]:
    """Each frame as it is shown, `[height, width, 3]` in uint8. A file stays open for a run of its frames."""
    for origin, run in groupby(frames, lambda frame: frame.track if isinstance(frame, VideoFileFrame) else frame.file):
        if isinstance(origin, Track):
            yield from _decode_track(origin, cast(Iterator[VideoFileFrame], run))
        else:
            yield from _decode_image(origin, cast(Iterator[Still | AnimationFrame], run))


def _decode_image(file: MediaFile, frames: Iterable[Still | AnimationFrame]) -> Iterator[np.ndarray]:
    with contextlib.ExitStack() as stack:
        animation: Image.Image | None = None
        for frame in frames:
            if isinstance(frame, Still):
                yield np.array(load_image(file))
                continue
            animation = animation or stack.enter_context(open_image(file))
            animation.seek(frame.number)
            yield np.array(as_shown(animation))


def _decode_track(track: Track, frames: Iterable[VideoFileFrame]) -> Iterator[np.ndarray]:
    from av.video.reformatter import VideoReformatter

    # PyAV's shared converter has threads, and a forked worker that inherits it waits for them for ever.
    converter = VideoReformatter()
    with contextlib.ExitStack() as stack:
        decoder = _Decoder(track, stack)
        for frame in frames:
            picture = converter.reformat(decoder.frame_at(frame), format="rgb24", threads=1).to_ndarray()
            yield np.array(track.upright(Image.fromarray(picture))) if track.mirrored or track.degrees else picture


class _Decoder:
    """Decodes forwards, and seeks only where a keyframe lies between it and the frame that is wanted."""

    def __init__(self, track: Track, stack: contextlib.ExitStack) -> None:
        self._track, self._stack = track, stack
        self._wanted = 0
        self._frames: Iterator[tuple[int, VideoFrame]] = iter(())
        self._current: tuple[int, VideoFrame] | None = None  # with its stamp
        self._open()

    def frame_at(self, frame: VideoFileFrame) -> "VideoFrame":
        backwards, self._wanted = frame.stamp < self._wanted, frame.stamp
        if self._current is None or backwards or (frame.keyframe and frame.keyframe.stamp > self._current[0]):
            self._start_at(frame.keyframe)
            # Streams that refresh the picture bit by bit show nothing for a while after a seek.
            if self._current is None or self._current[0] > frame.stamp:
                self._start_at(None)
        while self._current is not None and self._current[0] < frame.stamp:
            self._current = next(self._frames, None)
        if self._current is None:
            raise BadRow(f"{self._track.file.name} is broken: it ends before a frame that it lists")
        return self._current[1]

    def _open(self) -> None:
        self._stack.close()
        self._container, self._stream = self._stack.enter_context(open_container(self._track.file))
        if self._track.file.length() != self._track.length:  # batches are indexed some steps before they are decoded
            raise DataError(f"{self._track.file.name} changed while in use. Train on a copy that stays as it is.")

    def _start_at(self, keyframe: Keyframe | None) -> None:
        first = keyframe and self._seek(keyframe)
        if first is None:  # a seek may fail or overshoot in a file with no index; reading up to the keyframe cannot
            self._open()
            first = self._next_keyframe(keyframe)
        self._frames = self._decode_from(first) if first else iter(())
        self._current = next(self._frames, None)

    def _seek(self, keyframe: Keyframe) -> "Packet | None":
        import av

        with contextlib.suppress(av.FFmpegError):
            self._container.seek(keyframe.seek_to, stream=self._stream)
            if (packet := self._next_keyframe(keyframe)) and packet.pts == keyframe.stamp:
                return packet
        return None

    def _next_keyframe(self, keyframe: Keyframe | None) -> "Packet | None":
        """Passes over packets, without decoding them, up to this keyframe or else the next."""
        for packet in self._container.demux(self._stream):
            if packet.is_keyframe and (keyframe is None or (packet.pts is not None and packet.pts >= keyframe.stamp)):
                return packet
        return None

    def _decode_from(self, first: "Packet") -> Iterator[tuple[int, "VideoFrame"]]:
        codec, stamped = self._stream.codec_context, self._track.stamped
        count = 0
        for packets in ([first], self._container.demux(self._stream)):
            for packet in packets:
                if stamped and codec.name == "h264":  # a frame on the way that no other refers to need not be decoded
                    passed = packet.pts is not None and packet.pts < self._wanted
                    codec.skip_frame = "NONREF" if passed else "DEFAULT"
                for frame in codec.decode(packet):
                    yield (frame.pts or 0) if stamped else count, frame
                    count += 1
