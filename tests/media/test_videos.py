"""Video files as people have them: which frames are taken, how they look, and which files are refused."""

from fractions import Fraction

import av
import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils.data import DataLoader
from transformers.video_utils import load_video

from sp_train.data import DataError, DataOptions
from sp_train.data.media import containers
from sp_train.data.media.files import Finder, MediaFile
from sp_train.data.media.frames import decode
from sp_train.data.media.images import image_size, load_image
from sp_train.data.media.reader import MediaReader
from sp_train.data.media.served import served_processor
from sp_train.data.media.videos import open_videos
from sp_train.data.rows.references import media_part
from tests.data.helpers import assert_same, chat, encode, picture, prepare, processor, text, tokenizer, write
from tests.support.videos import count_decoded, number_of, numbered_picture, pack_b_frames, write_video

CONTAINERS = [
    ("v.mp4", "libx264", {}),
    ("v.mp4", "libx264", {"x264-params": "open-gop=1:b-adapt=0:scenecut=0"}),
    ("v.mkv", "mpeg4", {}),
    ("v.webm", "libvpx-vp9", {"lossless": "1"}),
    ("v.avi", "mpeg4", {}),
    ("v.avi", "libx264", {"bf": "0"}),
    ("v.avi", "libx264", {}),
    ("v.flv", "libx264", {}),
    ("v.ts", "libx264", {}),
    ("v.wmv", "wmv2", {"bf": "0"}),
]
UNEVEN = [*range(50), *range(50, 190, 10), *range(195, 200)]  # time stamps, in tenths of a second


def opened(path, with_sound=False, **part):
    (video,) = open_videos(media_part({"video": path.name, **part}, "video", ""), Finder((path.parent,)), 1, with_sound)
    return video


def taken(path, name="qwen3_vl", part=None, **options):
    """The numbers that the chosen frames show."""
    medium = media_part({"video": path.name, **(part or {})}, "video", "")
    items = MediaReader(processor(name), DataOptions(**options)).vision.measure(medium, Finder((path.parent,)), "train")
    return [number_of(frame) for item in items for frame in decode(item.recording.frames)]


@pytest.mark.parametrize(("name", "codec", "options"), [*CONTAINERS, ("v.h264", "libx264", {})])
def test_any_frame_is_found_in_any_order(tmp_path, name, codec, options):
    video = opened(write_video(tmp_path / name, codec=codec, **options))
    assert (video.fps, len(video.numbers), video.size) == (10, 40, (48, 32))
    for numbers in (list(range(40)), [39, 17, 17, 5, 6, 29, 0, 11], *([number] for number in range(9, 20))):
        assert [number_of(frame) for frame in decode(map(video.frame, numbers))] == numbers


@pytest.mark.parametrize(("name", "codec", "options"), CONTAINERS)
def test_a_varying_rate_keeps_every_frame_and_follows_the_clock_beside_sound(tmp_path, name, codec, options):
    path = write_video(tmp_path / name, UNEVEN, codec=codec, **options)
    video, clip = opened(path), opened(path, video_start=6.5, video_end=9)
    assert [number_of(frame) for frame in decode(map(video.frame, video.numbers))] == UNEVEN
    assert [number_of(frame) for frame in decode(map(clip.frame, clip.numbers))] == [60, 70, 80, 90]
    video = opened(path, with_sound=True)
    assert len(video.numbers) / video.fps == pytest.approx(20, abs=0.4)
    for number, frame in zip(video.numbers, decode(map(video.frame, video.numbers)), strict=True):
        assert number_of(frame) == max(stamp for stamp in UNEVEN if stamp <= number / video.fps * 10 + 0.5)


@pytest.mark.parametrize("name", ["qwen2_5_vl", "qwen3_vl"])
@pytest.mark.parametrize("oddity", ["wide pixels", "varying rate"])
def test_an_odd_video_is_trained_as_transformers_serves_it(tmp_path, name, oddity):
    def widen(stream):
        stream.codec_context.sample_aspect_ratio = Fraction(2)

    settings = {"setup": widen} if oddity == "wide pixels" else {"stamps": UNEVEN}
    path = str(write_video(tmp_path / "v.mp4", **settings))
    row = chat([{"type": "video", "video": path}, text("?")], [text("!")])
    saved = served_processor(processor(name), DataOptions())
    frames, metadata = load_video(path, backend="pyav", sample_indices_fn=saved.video_processor.sample_frames)
    prompt = [saved.apply_chat_template(row["messages"])]
    wanted = saved(text=prompt, videos=[frames], video_metadata=[metadata], do_sample_frames=False, return_tensors="pt")
    trained = encode(tmp_path, row, name)
    for key in ("input_ids", "video_grid_thw", "pixel_values_videos"):
        torch.testing.assert_close(trained[key], wanted[key])


@pytest.mark.parametrize("between", ["1", "2"])
def test_packed_b_frames_come_once_each(tmp_path, between):
    video = opened(pack_b_frames(write_video(tmp_path / "a.avi", codec="mpeg4", bf=between), tmp_path / "v.avi"))
    for numbers in (list(range(40)), [38, 17, 5]):
        assert [number_of(frame) for frame in decode(map(video.frame, numbers))] == numbers


def test_a_rows_own_times_and_rate_are_those_of_its_video(tmp_path):
    write_video(tmp_path / "v.mp4", range(80))
    part = {"type": "video", "video": "v.mp4", "video_start": 4, "video_end": 6, "fps": 2}
    twin = encode(tmp_path, chat([part, text("?")], "!"), "qwen3_vl")
    for keys in ({"start": 4, "end": 6}, {"video_start": 4, "video_end": "6"}, {"start_time": "0:04", "end_time": 6.0}):
        assert_same(encode(tmp_path, chat("<video>?", "!", video="v.mp4", fps=2, **keys), "qwen3_vl"), twin)
    assert_same(encode(tmp_path, chat([part, text("?")], "!", fps=9, start=1), "qwen3_vl"), twin)
    with pytest.raises(DataError, match=r"`start_frame` may say which part.*--ignore-keys start_frame"):
        encode(tmp_path, chat("?", "!", video="v.mp4", start_frame=40), "qwen3_vl")


def test_joined_and_late_recordings(tmp_path):
    data = write_video(tmp_path / "v.ts").read_bytes()
    (tmp_path / "joined.ts").write_bytes(data + data)
    assert taken(tmp_path / "joined.ts", fps=10, max_frames=80) == [*range(40), *range(40)]
    (tmp_path / "late.ts").write_bytes(data[188 * 8 :])
    late = taken(tmp_path / "late.ts", fps=10)
    assert late[0] > 0 and late == list(range(late[0], 40))


def test_a_frame_costs_no_more_than_the_way_from_its_keyframe(tmp_path, monkeypatch):
    video = opened(write_video(tmp_path / "v.mp4", range(240), g="30"))
    decoded = count_decoded(monkeypatch.setattr)
    assert [number_of(frame) for frame in decode(map(video.frame, [100, 115, 230]))] == [100, 115, 230]
    assert len(decoded) < (115 - 89) + (230 - 209)  # less, since frames that nothing refers to are passed over
    assert len(set(decoded)) == len(decoded)


@pytest.mark.parametrize("mirrored", [False, True])
@pytest.mark.parametrize("degrees", [0, 90, 180, 270])
def test_a_video_is_turned_and_mirrored_as_it_says(tmp_path, degrees, mirrored):
    corner = np.zeros((32, 48, 3), dtype=np.uint8)
    corner[:16, :16] = 255
    setup = lambda stream: stream.set_display_rotation(degrees, hflip=mirrored)  # noqa: E731
    video = opened(write_video(tmp_path / "v.mp4", range(3), draw=lambda *_: corner, setup=setup))
    (frame,) = decode([video.frame(1)])
    turned = np.rot90(corner, degrees // 90)
    assert np.array_equal(frame > 128, (np.fliplr(turned) if mirrored else turned) > 128)
    assert video.size == frame.shape[1::-1]


@pytest.mark.parametrize("suffix", ["gif", "png", "webp", "avif"])
def test_an_animated_image_is_a_video(tmp_path, suffix):
    first, *rest = (Image.fromarray(numbered_picture(number)) for number in range(8))
    path = tmp_path / f"v.{suffix}"
    first.save(path, save_all=True, append_images=rest, duration=[250] * 7 + [2250], lossless=True, quality=100)
    assert taken(path, fps=2) == [0, 2, 4, 6, 7, 7, 7, 7]

    one = encode(tmp_path, chat([{"type": "video", "video": path.name}, text("?")], "!"), "qwen3_vl")
    assert one["video_grid_thw"][0, 0] == 2
    assert_same(encode(tmp_path, chat("?", "!", video=path.name), "qwen3_vl"), one)
    for question in ("<video><video>?", "?"):
        two = encode(tmp_path, chat(question, "!", videos=[path.name] * 2), "qwen3_vl")
        assert torch.equal(two["video_grid_thw"], one["video_grid_thw"].repeat(2, 1))


@pytest.mark.parametrize("name", ["v.mp4", "v.mkv", "v.avi", "v.flv", "v.ts", "v.gif"])
def test_a_file_that_is_cut_short_is_a_bad_row(tmp_path, name):
    path = tmp_path / name
    if name == "v.gif":
        picture().save(path, save_all=True, append_images=[picture(seed=seed) for seed in range(1, 9)])
    else:
        write_video(path, draw=lambda stamp, *size: np.array(picture(*size, stamp)), movflags="faststart")
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 2 // 3 | 1])
    with pytest.raises(DataError, match=f"row 1: video '{name}' is broken"):
        prepare(write(tmp_path / "x.jsonl", [chat("?", "!", video=name)]), "qwen3_vl")


def test_sound_that_goes_on_after_the_picture_is_no_cut(tmp_path):
    sound = []

    def add_sound(stream):
        track = stream.container.add_stream("pcm_s16le", rate=8000, layout="mono")
        frame = av.AudioFrame.from_ndarray(np.zeros((1, 8000 * 9), dtype=np.int16), "s16", "mono")
        frame.rate, frame.pts = 8000, 0
        sound.extend(track.encode(frame))
        stream.container.mux(sound)

    assert len(opened(write_video(tmp_path / "v.mkv", setup=add_sound)).numbers) == 40


def test_a_video_that_is_replaced_between_its_index_and_its_frames(tmp_path):
    video = opened(write_video(tmp_path / "v.mp4"))
    write_video(tmp_path / "v.mp4", range(100, 150))
    with pytest.raises(DataError, match="changed while in use"):
        next(decode([video.frame(0)]))


def test_text_is_no_video(tmp_path):
    (tmp_path / "notes.txt").write_text("A line of text.\n" * 999)
    with pytest.raises(DataError, match="no video track"):
        prepare(write(tmp_path / "x.jsonl", [chat("?", "!", video="notes.txt")]), "qwen3_vl")


@pytest.mark.parametrize(
    ("name", "part", "expected"),
    [
        ("qwen3_vl", {"video_start": 6, "video_end": 9}, [60, 70, 80, 90]),
        ("gemma3", {"video_start": 6, "video_end": 9}, [60, 75, 90]),
        ("qwen3_vl", {"video_start": 9.7, "video_end": 99}, [97, 98, 99]),
        ("qwen3_vl", {"fps": 0.5}, [0, 25, 50, 74, 99]),
        ("qwen3_vl", {"sample_fps": 0.5}, [0, 25, 50, 74, 99]),
        ("qwen3_vl", {"nframes": 2}, [0, 99]),
        ("qwen3_vl", {"max_frames": 4.0}, [0, 33, 66, 99]),  # pandas makes floats of a column with gaps
        ("qwen3_vl", {"fps": 0.1, "min_frames": 5}, [0, 25, 50, 74, 99]),
        ("qwen2_5_vl", {"nframes": 4}, [0, 25, 50, 75]),
        ("qwen2_5_vl", {"video_end": 0}, [0, 0]),
        ("smolvlm", {"nframes": 12}, list(range(0, 100, 9))),
        ("smolvlm", {"max_frames": 2, "video_end": 3}, [0, 30]),
        ("internvl", {"max_frames": 2}, [25, 75]),
        ("internvl", {"video_end": 0.1}, [1]),
    ],
)
def test_a_part_chooses_its_frames(tmp_path, name, part, expected):
    assert taken(write_video(tmp_path / "v.mp4", range(100)), name, part) == expected


def test_a_clip_keeps_its_times_also_behind_a_marker(tmp_path):
    write_video(tmp_path / "v.mp4", range(100))
    part = {"type": "video", "video_start": 6, "video_end": 9}
    batch = encode(tmp_path, chat([part | {"video": "v.mp4"}, text("?")], "!"), "qwen3_vl")
    prompt = tokenizer("qwen3_vl").decode(batch["input_ids"][0])
    assert "<6.5 seconds>" in prompt and "<8.5 seconds>" in prompt
    assert_same(encode(tmp_path, chat([part, text("?")], "!", videos=["v.mp4"]), "qwen3_vl"), batch)


def test_listed_frames_are_all_taken_at_their_sample_fps(tmp_path):
    (tmp_path / "clip").mkdir()
    for number in range(8):
        Image.fromarray(numbered_picture(number)).save(tmp_path / f"clip/{number}.png")
    assert taken(tmp_path / "clip", part={"sample_fps": 4}) == list(range(8))
    assert taken(tmp_path / "clip", part={"sample_fps": 4, "fps": 2}) == [0, 2, 5, 7]
    batch = encode(tmp_path, chat([{"type": "video", "video": "clip", "sample_fps": 4}], "!"), "qwen2_5_vl")
    assert batch["second_per_grid_ts"].tolist() == [0.5]


@pytest.mark.parametrize("name", ["qwen2_5_vl", "qwen3_vl"])
@pytest.mark.parametrize(
    ("part", "grid"),
    [
        ({"max_pixels": 24 * 16}, [4, 6]),
        ({"min_pixels": 96 * 64, "max_pixels": 96 * 64}, [16, 24]),
        ({"resized_height": 17, "resized_width": 62}, [4, 16]),
    ],
)
def test_a_part_chooses_its_size(tmp_path, name, part, grid):
    write_video(tmp_path / "v.mp4")
    picture(48, 32).save(tmp_path / "a.png")
    parts = [{"type": "video", "video": "v.mp4", **part}, {"type": "image", "image": "a.png", **part}]
    batch = encode(tmp_path, chat(parts, "!"), name, max_pixels=32 * 32)
    assert (batch["video_grid_thw"].tolist(), batch["image_grid_thw"].tolist()) == ([[2, *grid]], [[1, *grid]])


@pytest.mark.parametrize(
    ("part", "message"),
    [
        ({"video_start": 5}, "is 4.0 s long, and has no frame from video_start=5"),
        ({"video_start": 3, "video_end": 2}, "has no frame"),
        ({"nframes": 0}, "nframes=0 is not valid"),
        ({"fps": "fast"}, "fps='fast' is not valid"),
        ({"resized_height": 32}, "Give both"),
    ],
)
def test_a_part_that_cannot_be_honoured_is_a_bad_row(tmp_path, part, message):
    write_video(tmp_path / "v.mp4")
    with pytest.raises(DataError, match=message):
        encode(tmp_path, chat([{"type": "video", "video": "v.mp4", **part}], "!"), "qwen3_vl")


@pytest.mark.parametrize("suffix", ["jpg", "png", "webp", "tiff", "avif"])
def test_an_images_header_gives_its_upright_size(tmp_path, suffix):
    exif = Image.Exif()
    exif[0x0112] = 6
    picture(40, 24).save(path := tmp_path / f"a.{suffix}", exif=exif)
    assert image_size(MediaFile("a", path)) == load_image(MediaFile("a", path)).size == (24, 40)


def load_in_forked_workers(folder):
    data = prepare(write(folder / "x.jsonl", [chat("?", "!", video="v.mp4")] * 2), "qwen3_vl")
    here = data.collator([data.dataset[0]])
    options = {"num_workers": 2, "multiprocessing_context": "fork", "timeout": 60}
    for batch in DataLoader(data.dataset, collate_fn=data.collator, **options):
        assert_same(batch, here)


def test_workers_that_are_forked_after_decoding_do_not_hang(ranks, tmp_path):
    write_video(tmp_path / "v.mp4", size=(320, 240))  # large enough for FFmpeg's scaler to start its threads
    ranks(1, load_in_forked_workers, tmp_path)


def test_a_long_files_index_is_read_once_for_all_processes(tmp_path, monkeypatch):
    """Or every rank of a group would read all of the file, for each of its rows."""
    file = MediaFile("v", write_video(tmp_path / "v.mp4", range(1300), size=(16, 16)))
    first = containers.index_video(file)
    containers._index.cache_clear()
    monkeypatch.delattr(containers, "open_container")
    again = containers.index_video(file)
    assert first.seconds[-1] > 120 and again is not first
    for name, value in vars(first).items():
        assert np.array_equal(getattr(again, name), value)
