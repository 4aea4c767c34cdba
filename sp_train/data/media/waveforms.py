"""Decodes any stretch of an audio file, or of a video's sound track, with FFmpeg.

A video's samples are numbered by the container's clock, as a player would play them. A track that starts late or has a
gap is silent there, so it stays in step with the picture.
"""

import contextlib
import math
from bisect import bisect_right
from collections.abc import Generator, Iterator
from dataclasses import dataclass, field
from itertools import chain
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from sp_train.data.errors import BadRow
from sp_train.data.media.containers import CLOCK_SLACK, DURATION_SLACK, clock_start, open_file, video_tracks
from sp_train.data.media.files import MediaFile

if TYPE_CHECKING:
    from av import AudioFrame, AudioStream, Packet
    from av.container import InputContainer

_STATES_ITS_DURATION = ("flac", "mov")
_CLOCK_RESTART = 1.0  # seconds. Stamps that go further back are those of another recording, joined to the first.


class Mark(NamedTuple):
    """A packet, by its time stamp, and the number of the first sample that it gives."""

    stamp: int
    sample: int


@dataclass(frozen=True)
class Waveform:
    file: MediaFile
    rate: int  # samples a second
    samples: int
    marks: tuple[Mark, ...] = field(compare=False)  # about one a second; none if stamps do not tell packets apart

    def length_at(self, rate: int) -> int:
        return math.ceil(self.samples * rate / self.rate)


def has_sound(file: MediaFile) -> bool:
    with open_file(file) as container:
        return bool(container.streams.audio)


def index_sound(file: MediaFile) -> Waveform:
    """Decodes the whole track, since stamps are rounded and only the decoder knows what it will trim."""
    marks: list[Mark] = []
    samples, rate, stamped = 0, 0, True

    def marked(packets: Iterator["Packet"]) -> Iterator["Packet"]:
        nonlocal stamped
        last = -math.inf
        for packet in packets:
            if packet.size:
                stamped = stamped and packet.pts is not None and packet.pts > last
                last = packet.pts or 0
                if not marks or samples - marks[-1].sample >= max(rate, 1):
                    marks.append(Mark(last, samples))
            yield packet

    with _open_track(file) as (container, stream):
        for position, frame in _numbered(marked(container.demux(stream)), 0, container):
            if frame.sample_rate != (rate := rate or frame.sample_rate):
                raise BadRow(f"{file.name} changes its sampling rate on the way. Convert it to one rate")
            samples = position + frame.samples
        if samples <= 0:
            raise BadRow(f"{file.name} is broken: it has no sound")
        ticks = (stream.start_time or 0) + (stream.duration or 0)
        stated = ticks * float(stream.time_base or 0) - clock_start(container)
        if container.format.name.startswith(_STATES_ITS_DURATION) and samples / rate + DURATION_SLACK < stated:
            raise BadRow(f"{file.name} is broken: its sound ends after {samples / rate:.1f} of {stated:.1f} seconds")
    return Waveform(file, rate, samples, tuple(marks) if stamped else ())


def decode_sound(waveform: Waveform, rate: int, start: int, stop: int) -> np.ndarray:
    """The mean of the channels at `rate`, from sample `start` to `stop` of that rate, in float32."""
    import av

    # The resampler starts on a whole second, where both rates have a sample, and has settled a tenth of one later.
    first, last = max(0, start - rate // 10) // rate, math.ceil(stop / rate + 0.1)
    samples = _at_own_rate(waveform, first * waveform.rate, min(last * waveform.rate, waveform.samples))
    if rate != waveform.rate:
        frame = av.AudioFrame.from_ndarray(samples[None], "flt", "mono")
        frame.sample_rate = waveform.rate
        resampler = av.AudioResampler(rate=rate)
        parts = [part.to_ndarray()[0] for part in (*resampler.resample(frame), *resampler.resample(None))]
        samples = np.concatenate([*parts, np.zeros(rate // 10, np.float32)])  # it may round the length down
    return samples[start - first * rate : stop - first * rate]


def _at_own_rate(waveform: Waveform, start: int, stop: int) -> np.ndarray:
    samples = np.zeros(stop - start, np.float32)
    with contextlib.closing(_frames_from(waveform, start)) as frames:
        for position, frame in frames:
            first, last = max(start, position), min(stop, position + frame.samples)
            if first < last:
                samples[first - start : last - start] = _mono(frame)[first - position : last - position]
            if position + frame.samples >= stop:
                return np.nan_to_num(samples, posinf=1, neginf=-1)
    raise BadRow(f"{waveform.file.name} is broken: its sound ends sooner than it did")


def _frames_from(waveform: Waveform, start: int) -> Generator[tuple[int, "AudioFrame"], None, None]:
    """Decoded frames, each with the number of its first sample. They begin at or before `start`."""
    import av

    passed = bisect_right(waveform.marks, start, key=lambda mark: mark.sample)
    if passed > 2:
        # Lossy codecs lean on earlier packets, so the decoder gets a second's run-up.
        run_up, mark = waveform.marks[passed - 2 : passed]
        with _open_track(waveform.file) as (container, stream):
            with contextlib.suppress(av.FFmpegError):
                container.seek(run_up.stamp, stream=stream)
            packets, settled = container.demux(stream), False
            for packet in packets:
                if packet.pts == mark.stamp and settled:
                    yield from _numbered(chain([packet], packets), mark.sample, container)
                    return
                if packet.pts is None or packet.pts >= mark.stamp:
                    break
                with contextlib.suppress(av.InvalidDataError):
                    settled = bool(packet.decode()) or settled
    with _open_track(waveform.file) as (container, stream):  # also where a seek has missed the mark
        yield from _numbered(container.demux(stream), 0, container)


def _numbered(
    packets: Iterator["Packet"], position: int, container: "InputContainer"
) -> Iterator[tuple[int, "AudioFrame"]]:
    """Stamps are rounded, so each frame follows on from the last unless its stamp clearly says otherwise."""
    zero, has_picture = clock_start(container), bool(video_tracks(container))
    for packet in packets:
        for frame in packet.decode():
            is_timed = has_picture and frame.time is not None
            late = frame.time - zero - position / frame.sample_rate if is_timed else 0  # seconds
            if late > CLOCK_SLACK or (position == 0 and late < -CLOCK_SLACK):
                position += round(late * frame.sample_rate)
            elif -_CLOCK_RESTART < late < -CLOCK_SLACK:  # it overlaps what has been played
                continue
            yield position, frame
            position += frame.samples


def _mono(frame: "AudioFrame") -> np.ndarray:
    values = frame.to_ndarray()  # [channels, samples] if planar, and otherwise [1, samples x channels]
    mean = values.mean(0) if frame.format.is_planar else values.reshape(frame.samples, -1).mean(1)
    if values.dtype.kind != "f":
        mean = mean / 2 ** (8 * values.itemsize - 1) - (values.dtype.kind == "u")
    return mean.astype(np.float32)


@contextlib.contextmanager
def _open_track(file: MediaFile) -> Iterator[tuple["InputContainer", "AudioStream"]]:
    with open_file(file) as container:
        stream = next(iter(container.streams.audio), None)
        if stream is None or stream.codec_context is None:
            raise BadRow(f"{file.name} has no sound that FFmpeg decodes")
        stream.codec_context.thread_count = 1  # as for video
        yield container, stream
