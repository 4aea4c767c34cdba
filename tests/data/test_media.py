import functools
import http.server
import threading

import numpy as np
import pytest
import torch
from PIL import Image

from sp_train.data import DataError
from sp_train.data.media.files import Finder
from sp_train.data.media.images import load_image
from tests.data.helpers import (
    SMOLVLM,
    assert_same,
    chat,
    encode,
    picture,
    prepare,
    text,
    write,
)


def saved_and_loaded(folder, image, name="x.png", **options):
    image.save(folder / name, **options)
    return np.array(load_image(Finder((folder,)).find(name, "image")))


def test_image_modes(folder):
    grey = np.arange(240, dtype=np.uint8).reshape(12, 20)
    as_rgb = np.stack([grey] * 3, axis=-1)
    assert (saved_and_loaded(folder, Image.fromarray(grey)) == as_rgb).all()
    assert (saved_and_loaded(folder, Image.fromarray(grey.astype(np.uint16) * 257)) == as_rgb).all()
    assert (saved_and_loaded(folder, Image.fromarray(grey.astype(np.float32) / 255), "x.tiff") == as_rgb).all()
    palette = Image.frombytes("P", (2, 1), bytes([0, 1]))
    palette.putpalette([200, 0, 0, 0, 0, 90])
    assert saved_and_loaded(folder, palette).tolist() == [[[200, 0, 0], [0, 0, 90]]]
    assert saved_and_loaded(folder, palette, transparency=1).tolist() == [[[200, 0, 0], [255, 255, 255]]]
    rgba = Image.fromarray(np.array([[[0, 0, 0, 0], [0, 0, 0, 255], [255, 0, 0, 51]]], dtype=np.uint8))
    assert saved_and_loaded(folder, rgba).tolist() == [[[255, 255, 255], [0, 0, 0], [255, 204, 204]]]


def test_exif_rotation_holds_in_the_check_and_in_the_batch(folder):
    exif = Image.Exif()
    exif[0x0112] = 6  # stored a quarter turn anticlockwise
    Image.open(folder / "a.png").rotate(90, expand=True).save(folder / "turned.png", exif=exif)
    upright, turned = (encode(folder, chat("?", "!", image=name), "smolvlm") for name in ("a.png", "turned.png"))
    assert_same(turned, upright)
    assert prepare(folder / "one.jsonl", "smolvlm").summary.tokens == upright["input_ids"].numel()


def test_an_image_three_pixels_high_keeps_its_colours(folder):
    Image.new("RGB", (30, 3), "red").save(folder / "thin.png")
    pixels = encode(folder, chat("?", "!", image="thin.png"), "gemma3")["pixel_values"]
    assert torch.equal(pixels, torch.tensor([1.0, -1.0, -1.0])[None, :, None, None].expand(1, 3, 16, 16))


@pytest.mark.parametrize(
    ("name", "max_pixels"),
    [("qwen2_5_vl", 256), ("internvl", 256), pytest.param(SMOLVLM, 512 * 512, marks=pytest.mark.slow)],
)
def test_the_pixel_budget_bounds_what_the_model_gets(folder, name, max_pixels):
    pixels = encode(folder, chat("?", "!", image="b.png"), name, max_pixels=max_pixels)["pixel_values"]
    copies = 2 if name == "qwen2_5_vl" else 1  # it repeats an image in time
    assert 0 < pixels.numel() <= 3 * copies * max_pixels


def test_a_misspelt_image_setting(folder):
    with pytest.raises(DataError, match="Did you mean 'do_image_splitting'"):
        encode(folder, chat("?", "!"), "smolvlm", image_kwargs={"do_image_spliting": False})


@pytest.mark.parametrize("name", ["qwen3_vl", "gemma3"])
def test_lists_and_folders_of_frames(folder, name):
    (folder / "clip").mkdir()
    paths = [f"clip/frame_{number}.png" for number in (1, 2, 9, 10)]
    for seed, path in enumerate(paths):
        picture(seed=seed).save(folder / path)
    expected = encode(folder, chat("<video>What?", "That.", videos=[paths]), name)
    for row in (
        chat("<image>\nWhat?", "That.", video=paths),
        chat("What?", "That.", video="clip"),
        chat([{"type": "video", "video": paths}, text("What?")], "That."),
    ):
        assert_same(encode(folder, row, name), expected)
    assert encode(folder, row, name, max_frames=1)["input_ids"].numel() < expected["input_ids"].numel()
    if name == "gemma3":  # it has no video input, and sees frames as images
        assert_same(encode(folder, chat("What?", "That.", images=paths), name), expected)
        halved = chat([{"type": "video", "video": paths, "fps": 2}, text("What?")], "That.")
        assert_same(encode(folder, halved, name), encode(folder, chat("What?", "That.", images=paths[::3]), name))


def test_remote_media_are_fetched_only_when_allowed(folder):
    requests = []

    class Handler(http.server.SimpleHTTPRequestHandler):
        def log_request(self, *args):
            requests.append(self.path)

    with http.server.HTTPServer(("127.0.0.1", 0), functools.partial(Handler, directory=folder)) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            url = f"http://127.0.0.1:{server.server_port}"
            row = chat("?", "!", image=f"{url}/a.png")
            with pytest.raises(DataError, match=r"row 1: .*--allow-remote"):
                encode(folder, row, "llava")
            playlist = ["#EXTM3U", "#EXT-X-TARGETDURATION:1", "#EXTINF:1,", f"{url}/v.ts", "#EXT-X-ENDLIST"]
            write(folder / "v.m3u8", playlist)
            with pytest.raises(DataError, match="broken"):
                encode(folder, chat("?", "!", video="v.m3u8"), "llava")
            assert requests == []

            local = encode(folder, chat("?", "!", image="a.png"), "llava")
            assert_same(encode(folder, row, "llava", allow_remote=True), local)
            with pytest.raises(DataError, match=r"row 1: .*404"):
                encode(folder, chat("?", "!", image=f"{url}/gone.png"), "llava", allow_remote=True)
        finally:
            server.shutdown()
