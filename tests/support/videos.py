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
