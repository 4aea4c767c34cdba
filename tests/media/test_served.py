"""What is trained is what is served: the saved processor, through stock transformers, gives training's batch."""

import logging
from dataclasses import replace
from unittest import mock

import pytest
import transformers as hf

from sp_train.data import DataOptions
from sp_train.data.media.files import Finder
from sp_train.data.media.reader import MediaReader
from sp_train.data.media.served import served_processor
from sp_train.data.media.videos import open_videos
from sp_train.data.rows.references import Medium
from tests.data.helpers import SMOLVLM2, assert_same, chat, encode, picture, processor, text
from tests.support.processors import HEARING_FAMILIES, VIDEO_FAMILIES, decoding_with_pyav, tiny_processor
from tests.support.videos import write_video


def assert_served_as_trained(folder, name, part, call=None, **options):
    served_processor(processor(name), DataOptions(**options)).save_pretrained(folder / "saved")
    row = chat([part, text("What?")], [text("That.")])
    trained = encode(folder, row, name, **options)
    served = hf.AutoProcessor.from_pretrained(folder / "saved").apply_chat_template(
        row["messages"], tokenize=True, return_dict=True, return_tensors="pt", processor_kwargs=call
    )
    assert_same(trained, {**served, "labels": trained["labels"]})
    return trained


@pytest.fixture(autouse=True)
def pyav():
    with decoding_with_pyav():
        yield


@pytest.fixture(scope="module")
def video(tmp_path_factory):
    path = write_video(tmp_path_factory.mktemp("served") / "v.mp4", range(205), size=(96, 64))
    return {"type": "video", "path": str(path)}


@pytest.mark.parametrize("name", ["qwen2_vl", *VIDEO_FAMILIES, "muse_glimmer", *HEARING_FAMILIES])
@pytest.mark.parametrize(
    "options",
    [{}, {"fps": 0.25, "max_pixels": 24 * 16}, {"fps": 2, "max_frames": 7, "max_pixels": 72 * 48}],
    ids=["defaults", "by rate", "capped"],
)
def test_a_video(tmp_path, video, name, options):
    call = None
    if "max_frames" in options:  # as the notes at the start of the run say
        call = {"num_frames": 7, "fps": None} if name in ("internvl", "gemma4", "gemma4_unified") else None
        call = {"fps": 6 / 20.5} if "omni" in name else call
    batch = assert_served_as_trained(tmp_path, name, video, call, **options)
    if "qwen" in name and options:
        steps, rows, columns = batch["video_grid_thw"][0].tolist()
        assert steps <= 4 and options["max_pixels"] / 4 < rows * columns * 4 * 4 <= options["max_pixels"]


@pytest.mark.parametrize("name", ["qwen2_5_vl", "qwen3_vl"])
def test_video_kwargs(tmp_path, video, name):
    settings = {"num_frames": 6, "size": {"shortest_edge": 64, "longest_edge": 3000}}
    assert assert_served_as_trained(tmp_path, name, video, video_kwargs=settings)["video_grid_thw"][0, 0] == 3


@pytest.mark.slow
def test_the_published_smolvlm2(tmp_path, video):
    assert assert_served_as_trained(tmp_path, SMOLVLM2, video, fps=2, max_frames=3)["pixel_values"].shape[1] == 3


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("qwen2_5_vl", {"max_pixels": 500}),
        ("qwen3_vl", {"image_kwargs": {"size": {"shortest_edge": 2000, "longest_edge": 3000}}}),
        ("qwen2_5_omni", {"max_pixels": 500}),
        ("gemma4", {"max_pixels": 1200}),
        ("muse_glimmer", {"max_pixels": 500}),
        ("smolvlm", {"max_pixels": 256}),
        ("smolvlm", {"image_kwargs": {"do_image_splitting": False}}),
        ("internvl", {"max_pixels": 512}),
        ("internvl", {"image_kwargs": {"crop_to_patches": False}}),
        ("gemma3", {"image_kwargs": {"do_pan_and_scan": True, "pan_and_scan_min_crop_size": 16}}),
    ],
)
def test_an_image(tmp_path, name, options):
    picture(96, 32).save(tmp_path / "a.png")
    part = {"type": "image", "path": str(tmp_path / "a.png")}
    batch = assert_served_as_trained(tmp_path, name, part, **options)
    unchanged = encode(tmp_path, chat([part, text("What?")], "That."), name)
    assert batch["input_ids"].shape != unchanged["input_ids"].shape


def test_what_a_processor_cannot_carry_is_said(caplog):
    with caplog.at_level(logging.WARNING):
        for name in ("qwen2_5_vl", "qwen3_vl"):
            served_processor(processor(name), DataOptions(max_pixels=256))
        assert not caplog.text
        served_processor(processor("internvl"), DataOptions(fps=2))
        served_processor(processor("gemma3"), DataOptions(max_pixels=256))
    assert "longer than 32 seconds as it is trained, pass num_frames=64" in caplog.text
    assert "Gemma3Processor takes no video" in caplog.text
    assert "--max-pixels has no effect on images" in caplog.text


def real_sized(family):
    sized = tiny_processor(family)
    patch = 14 if family == "qwen2_5_vl" else 16
    sized.image_processor = hf.Qwen2VLImageProcessor(patch_size=patch)
    sized.video_processor = type(sized.video_processor)()
    return sized


def test_an_image_is_resized_once_and_stays_within_the_budget(tmp_path):
    picture(1920, 1080).save(tmp_path / "a.bmp")
    vision = MediaReader(real_sized("qwen2_5_vl"), DataOptions(max_pixels=1003520)).vision
    (item,) = vision.measure(Medium("image", "a.bmp"), Finder((tmp_path,)), "train")
    assert (item.tensors["image_grid_thw"][0, 1:] * 14).tolist() == [728, 1316]


@pytest.mark.parametrize(("family", "grid"), [("qwen2_5_vl", [600, 24, 42]), ("qwen3_vl", [600, 20, 36])])
@pytest.mark.slow
def test_a_long_video_gets_its_stated_budget_and_is_measured_without_pixels(tmp_path, family, grid):
    write_video(tmp_path / "v.mp4", range(1200), rate=1, size=(16, 16), preset="ultrafast")
    vision = MediaReader(real_sized(family), DataOptions(max_frames=1200, max_pixels=448 * 448)).vision
    (video,) = open_videos(Medium("video", "v.mp4"), Finder((tmp_path,)), 1)
    with mock.patch("sp_train.data.media.vision.open_videos", return_value=[replace(video, size=(1920, 1080))]):
        (item,) = vision.measure(Medium("video", "v.mp4"), Finder((tmp_path,)), "train")
    assert item.tensors["video_grid_thw"].tolist() == [grid]
    assert item.tensors["pixel_values_videos"].is_meta
