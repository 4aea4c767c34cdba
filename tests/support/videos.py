"""Real video files whose frames show their own numbers, and real audio files."""

import av
import numpy as np

from sp_train.data.media import frames

# Keyframes to seek to, frames out of order, and true greys.
CODEC_OPTIONS = {"g": "6", "bf": "2", "qmin": "1", "qmax": "1", "x264-params": "b-adapt=0:scenecut=0"}


def numbered_picture(number, width=48, height=32):
    """Three grey bands, for the digits of the number in base 16."""
    digits = [number >> 8, number >> 4 & 15, number & 15]
    row = np.repeat(np.array(digits, dtype=np.uint8) * 16 + 8, width // 3 + 1)[:width]
    return np.broadcast_to(row[None, :, None], (height, width, 3)).copy()


def number_of(picture):
    high, middle, low = (int(band[:, 2:-2].mean()) // 16 for band in np.array_split(np.asarray(picture), 3, axis=1))
    return high << 8 | middle << 4 | low


def write_video(
    path, stamps=range(40), rate=10, codec="libx264", size=(48, 32), *, draw=None, setup=None, sound=None, **options
):
    """Each frame shows its time stamp, which counts in 1 / rate seconds. `setup` may change the stream.

    `sound` is the codec of a sound track.
    """
    muxer = {key: options.pop(key) for key in ("movflags",) if key in options}
    with av.open(str(path), "w", options=muxer) as container:
        stream = container.add_stream(codec, rate=rate, width=size[0], height=size[1], options=CODEC_OPTIONS | options)
        stream.thread_count = 1
        if setup:
            setup(stream)
        if sound:
            _add_sound(container, len(stamps) / rate, sound)
        for stamp in stamps:
            frame = av.VideoFrame.from_ndarray((draw or numbered_picture)(stamp, *size), "rgb24")
            frame = av.video.reformatter.VideoReformatter().reformat(frame, format=stream.pix_fmt, threads=1)
            frame.pts = stamp
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return path


def pack_b_frames(source, path):
    """As DivX and Xvid write MPEG-4: a B-frame shares the packet before it, and a blank frame keeps the count."""
    not_coded = bytes.fromhex("000001b6504f")
    with av.open(str(source)) as old, av.open(str(path), "w") as new:
        stream = new.add_stream_from_template(old.streams.video[0])
        groups = []
        for packet in filter(lambda packet: packet.size, old.demux(video=0)):
            data = bytes(packet)
            at = data.index(not_coded[:4])
            if data[at + 4] >> 6 == 2:  # a B-frame
                groups[-1][1].append(data)
            else:
                marked = data[:at] + b"\0\0\1\xb2DivX503b1393p" * packet.is_keyframe + data[at:]
                groups.append((packet.is_keyframe, [marked]))
        number = 0
        for is_keyframe, (anchor, *following) in groups:
            for at, data in enumerate([anchor + following[0], *following[1:], not_coded] if following else [anchor]):
                packet = av.Packet(data)
                packet.stream, packet.time_base, packet.is_keyframe = (
                    stream,
                    old.streams.video[0].time_base,
                    is_keyframe and not at,
                )
                packet.pts = packet.dts = number
                new.mux(packet)
                number += 1
    return path


def write_flash_and_beep(path, heard=((0, 8),), seen_from=0, codec="aac", rate=16000):
    """8 seconds, with both from 5 s to 5.2 s. The sound track has only the stretches in `heard`."""
    with av.open(str(path), "w", options={"avoid_negative_ts": "disabled"}) as container:
        video = container.add_stream("libx264", rate=10, width=48, height=32, options={"bf": "0"})
        sound = container.add_stream(codec, rate=rate, layout="mono")
        packets = []
        for stamp in range(10 * seen_from, 80):
            frame = av.VideoFrame.from_ndarray(np.full((48, 48), 235 if stamp in (50, 51) else 16, np.uint8), "yuv420p")
            frame.pts = stamp
            packets += video.encode(frame)
        for first in (at for start, stop in heard for at in range(start * rate, stop * rate, 1024)):
            times = np.arange(first, first + 1024) / rate
            samples = 0.5 * np.sin(6000 * times) * ((times >= 5) & (times < 5.2))
            frame = av.AudioFrame.from_ndarray(samples.astype(np.float32)[None], "fltp", "mono")
            frame.sample_rate, frame.pts = rate, first
            packets += sound.encode(frame)
        packets += video.encode() + sound.encode()
        container.mux(sorted(packets, key=lambda packet: packet.dts * packet.time_base))
    return path


def write_audio(path, seconds, codec="pcm_s16le", **settings):
    with av.open(str(path), "w") as container:
        _add_sound(container, seconds, codec, **settings)
    return path


def _add_sound(container, seconds, codec, rate=16000, layout="mono", **options):
    """Tones that never repeat, loud at first and later a thousand times fainter."""
    stream = container.add_stream(codec, rate=rate, layout=layout, options=options)
    times = np.arange(round(seconds * rate)) / rate
    loudness = np.where(times < 20, 0.5, 0.0005)
    channels = [loudness * np.sin(times * (2000 + 900 * n + 9 * times)) for n in range(stream.channels)]
    samples = np.array(channels, np.float32)
    for start in range(0, len(times), rate):
        frame = av.AudioFrame.from_ndarray(samples[:, start : start + rate].copy(), "fltp", layout)
        frame.sample_rate, frame.pts = rate, start
        container.mux(stream.encode(frame))
    container.mux(stream.encode())


def decoded_whole(path, rate=16000):
    """The mean of the channels, from start to end with no seek."""
    with av.open(str(path)) as container:
        resampler = av.AudioResampler("fltp", rate=rate)
        parts = [part for frame in (*container.decode(audio=0), None) for part in resampler.resample(frame)]
    return np.concatenate([part.to_ndarray() for part in parts], axis=1).mean(0)


def count_decoded(patch):
    """A list that gains the stamp of every frame that FFmpeg decodes for pixels, wanted or on the way.

    `patch` is `monkeypatch.setattr`, or like it.
    """
    decoded, decode_from = [], frames._Decoder._decode_from

    def counted(decoder, first):
        for stamp, frame in decode_from(decoder, first):
            decoded.append(stamp)
            yield stamp, frame

    patch(frames._Decoder, "_decode_from", counted)
    return decoded
