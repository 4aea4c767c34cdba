import argparse
import functools
import json
import os
import struct
import zlib
from types import SimpleNamespace

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from sp_train.data import DataError, DataOptions, add_data_arguments, data_options, limits
from sp_train.data.check import check_row
from sp_train.data.encode import SampleEncoder
from sp_train.data.formats import json_file
from sp_train.data.records import Place, Row
from tests.data.helpers import batches, chat, picture, png, prepare, processor, text, write, write_video

GOOD = chat("a", "b")
BAD = [
    (chat("?", "!", image="gone.png"), "image 'gone.png' is missing"),
    (chat("?", "!", image="x" * 5000), "is missing"),
    (chat("?", "!", image="a\0.png"), "is missing"),
    (chat("?", "!", image="page.png"), "image 'page.png' is broken"),
    (chat("?", "!", image="half.jpg"), "image 'half.jpg' is broken"),
    (chat("?", "!", image="."), "is broken"),
    (chat("?", "!", image="huge.png"), "limit of 150,000,000 pixels"),
    (chat("?", "!", image="vast.png"), "limit of 150,000,000 pixels"),
    (chat("?", "!", image="sliver.png"), "processor refuses the image of 300 x 1"),
    (chat("?", "!", image="data:image/png;base64,A"), "data URL is broken"),
    (chat("?", "!", image="s3://bucket/a.png"), "s3 URL"),
    (chat("?", "!", image=3), "3 is not the path"),
    (chat("?", "!", video="page.png.mp4"), "video 'page.png.mp4' is broken"),
    (chat("?", "!", video="half.mp4"), "video 'half.mp4' is broken: it ends after"),
    (chat("?", "!", video=["a.png", "gone.png"]), "frame 'gone.png' is missing"),
    (chat("<image><image>", "!", image="a.png"), "2 <image> marker(s) do not match the 1 image(s)"),
    (chat("<image>", "!", images=["a.png", "b.png"]), "1 <image> marker(s) do not match the 2 image(s)"),
    (chat("<video>", "!"), "1 <video> marker(s) do not match the 0 video(s)"),
    (chat([{"type": "image", "index": 1}], "!", image="a.png"), "index 1, but the row lists 1"),
    (chat([{"type": "image", "index": -1}], "!", image="a.png"), "index -1"),
    (chat([{"type": "file"}], "!"), "type 'file'"),
    (chat("?"), "no answer"),
    (chat("?", " \n"), "no answer"),
    (chat("?", None), "no answer"),
    (chat("?", [text("")]), "no answer"),
    ({"instruction": "?"}, "no answer"),
    ({"messages": []}, "no answer"),
    ({"messages": [{"role": "narrator", "content": "x"}]}, "unknown role 'narrator'"),
    ({"messages": ["hello"]}, "turn 1 must be a JSON object"),
    ({"messages": "hello"}, "must be a list of turns"),
    ({"mesages": []}, "['mesages']"),
    ({"text": ""}, "`text` is empty"),
    ({"text": "x", "image": "a.png"}, "cannot hold images"),
    (json.dumps(chat("\ud83d", "!")), "half of a character"),
    ('{"messages": [{"role": "user"', "bad JSON"),
    ('{"text": "a", "text": "b"}', "comes twice"),
    ("null", "must be a JSON object"),
    ('{"text": "a", "x": ' + "[" * 70 + "]" * 70 + "}", "limit of 64 levels"),
    ("[" * 100_000, "limit of 64 levels"),
]


def png_that_claims(side):
    data = bytearray(png(picture()))
    data[16:24] = struct.pack(">II", side, side)
    data[29:33] = struct.pack(">I", zlib.crc32(data[12:29]))
    return data


def test_every_bad_row_is_named_or_skipped_and_counted(folder):
    for name in ("page.png", "page.png.mp4"):
        (folder / name).write_text("<html>Not found</html>")
    picture(64, 64).save(folder / "half.jpg")
    write_video(folder / "half.mp4", movflags="faststart")
    for name in ("half.jpg", "half.mp4"):
        os.truncate(folder / name, (folder / name).stat().st_size - 300)
    (folder / "huge.png").write_bytes(png_that_claims(13_000))
    (folder / "vast.png").write_bytes(png_that_claims(100_000))
    picture(300, 1).save(folder / "sliver.png")

    for row, cause in BAD:
        with pytest.raises(DataError) as raised:
            prepare(write(folder / "x.jsonl", [GOOD, "", row, GOOD]), "qwen2_5_vl")
        assert str(raised.value).startswith(f"{folder / 'x.jsonl'}, row 2 (line 3): ")
        assert cause in str(raised.value)
    rows = [line for row, _ in BAD for line in (GOOD, row)]
    data = prepare(write(folder / "x.jsonl", rows), "qwen2_5_vl", skip_bad_rows=True)
    assert len(data.dataset) == data.summary.samples == data.summary.bad == len(BAD)


KEYS = ["role", "content", "type", "text", "image", "images", "video", "index", "path", "fps", "frames", "base64"]
KEYS += ["system", "tools", "tool_calls", "function", "name", "history", "instruction", "prompt", "messages", "bytes"]
KEYS += ["start", "options", "context", "answer", "a", "b"]
KEYS += ["reasoning", "loss", "function_call", "chat_template_kwargs", "segments", "chosen", "question", "arguments"]
WORDS = [
    "tool",
    "tool_call",
    "<think>a</think>",
    "",
    "a.png",
    "<image>",
    "user",
    "assistant",
    "image",
    "video",
    "[",
    "~\0",
    "data:,\ud800",
    "\ufdd10\ufdd1",
    "\ufdd0",
]
JUNK = st.recursive(
    st.sampled_from([*WORDS, None, True, 0, -1, 1e308, 1e-320, float("nan")]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(KEYS), inner, max_size=2),
    max_leaves=3,
)


@functools.cache
def encoder(name):
    return SampleEncoder(processor(name), DataOptions())


@settings(max_examples=300, deadline=None, derandomize=True, database=None, suppress_health_check=list(HealthCheck))
@given(st.lists(st.tuples(st.integers(0, 5), st.sampled_from(KEYS), JUNK), min_size=1, max_size=2))
def test_any_value_anywhere_gives_a_sample_or_a_message(folder, changes):
    parts = [{"type": "image", "path": "a.png"}, {"type": "video", "video": ["a.png"]}, text("?")]
    row = chat(parts, "!")
    objects = [row, *parts, *row["messages"]]
    for where, key, value in changes:
        objects[where][key] = value
    source = SimpleNamespace(name="x", folders=(folder,))
    try:
        verdict = check_row(Row(source, Place(1), lambda: row), encoder("smolvlm"))
    except DataError as error:
        verdict = SimpleNamespace(fault=str(error))
    assert verdict.fault.startswith("x, row 1: ") if verdict.fault else verdict.samples[0].labelled > 0


def test_a_missing_file_in_the_last_row_is_found_before_anything_is_decoded(folder, monkeypatch):
    monkeypatch.delattr("sp_train.data.media.vision.load_image")
    rows = [*[chat("?", "!", image="a.png")] * 99, chat("?", "!", image="gone.png")]
    with pytest.raises(DataError, match=r"row 100: image 'gone\.png' is missing"):
        prepare(write(folder / "x.jsonl", rows), "llava")


def test_a_text_model_refuses_images(folder):
    with pytest.raises(DataError, match="row 1: the row has images, but the model takes only text"):
        prepare(write(folder / "x.jsonl", [chat("?", "!", image="a.png")]), "llama")


@pytest.mark.parametrize("chunk", [7, 2**16])
def test_an_array_is_split_wherever_a_read_ends(folder, monkeypatch, chunk):
    monkeypatch.setattr(json_file, "_CHUNK", chunk)
    tricky = json.dumps({"text": 'a ]} \\ " [{ é', "score": float("nan")}, ensure_ascii=False)
    rows = [tricky, "null", '"a, b"', '{"text": "a", "text": "b"}', tricky]
    (folder / "x.json").write_text("[\n" + ",\n".join(rows) + "\n]")
    data = prepare(folder / "x.json", "qwen2", skip_bad_rows=True)
    assert [(row.place.row, row.load()["text"]) for (row,) in data.dataset] == [(n, 'a ]} \\ " [{ é') for n in (1, 5)]
    assert data.summary.bad == 3


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b'[{"text": "a"}, {"text": "b', "row 2 .*cut short"),
        (b'[{"text": "a"},', "cut short"),
        (b'[{"text": "a"},\n{"text": "C:\\data"}]', r"row 2 \(line 2\): bad JSON.*Invalid \\escape"),
        (b"", "has no rows"),
        (b"[]", "has no rows"),
        (b'[{"a": ' + b"[" * 200_000, "recursion depth"),
        (b"question,answer\na,b\n", "no rows but bad ones"),
    ],
    ids=range(7),
)
def test_a_file_that_cannot_be_read_is_never_skipped(folder, content, message):
    (folder / "x.json").write_bytes(content)
    with pytest.raises(DataError, match=message):
        prepare(folder / "x.json", "qwen2", skip_bad_rows=True)


def test_a_legacy_encoding_is_not_guessed(folder):
    (folder / "x.jsonl").write_text('{"text": "tea"}\n{"text": "café"}\n', encoding="cp1252")
    with pytest.raises(DataError, match="row 2: byte 0xe9 is not valid UTF-8"):
        prepare(folder / "x.jsonl", "qwen2")


def test_limits_on_size(folder, monkeypatch):
    monkeypatch.setattr(limits, "MAX_ROW_CHARACTERS", 1000)
    monkeypatch.setattr(limits, "MAX_TEXT_CHARACTERS", 100)
    rows = [GOOD, {"text": "x" * 200_000}, {"text": "x" * 101}, {"text": "x" * 100}]
    with pytest.raises(DataError, match=r"row 1: .*limit of 100\n"):
        prepare(write(folder / "x.jsonl", rows[2:]), "qwen2")
    with pytest.raises(DataError, match=r"row 2: .*limit of 1,000 characters\n"):
        prepare(write(folder / "x.jsonl", rows), "qwen2")
    assert [row.load() for (row,) in prepare(folder / "x.jsonl", "qwen2", skip_bad_rows=True).dataset] == rows[::3]
    (folder / "x.json").write_text(json.dumps(rows))
    with pytest.raises(DataError, match=r"row 2 .*limit of 1,000 characters"):
        prepare(folder / "x.json", "qwen2")


def test_what_changes_after_the_check(folder, monkeypatch):
    path = write(folder / "x.jsonl", [GOOD, chat("?", "!", image="a.png")])
    strict, lenient = prepare(path, "llava"), prepare(path, "llava", skip_bad_rows=True)
    with monkeypatch.context() as patch:  # a file with the same size and times is not hashed again
        patch.delattr("sp_train.data.fingerprint._file_digest")
        strict.collator([strict.dataset[1]])
    (folder / "a.png").write_bytes((folder / "a.png").read_bytes())  # only other contents count as a change
    strict.collator([strict.dataset[1]])
    picture(seed=9).save(folder / "a.png")
    with pytest.raises(DataError, match=r"row 2: 'a\.png' changed while in use"):
        lenient.collator([lenient.dataset[1]])
    (folder / "a.png").unlink()
    with pytest.raises(DataError, match=r"row 2: image 'a\.png' is missing"):
        strict.collator([strict.dataset[1]])
    labels = lenient.collator(list(lenient.dataset))["labels"]
    assert (labels != -100).any(dim=1).tolist() == [True, False]
    write(path, [chat("other", "rows")])
    with pytest.raises(DataError, match="changed or removed while in use"):
        lenient.collator([lenient.dataset[0]])


def test_a_stream_checks_its_start_early_and_the_rest_as_it_goes(folder):
    with pytest.raises(DataError, match="row 2: no answer"):
        prepare(write(folder / "x.jsonl", [GOOD, chat("?")]), "qwen2", streaming=True)
    path = write(folder / "x.jsonl", [*[GOOD] * 70, chat("?")])
    data = prepare(path, "qwen2", streaming=True)
    with pytest.raises(DataError, match="row 71: no answer"):
        list(data.dataset)
    assert len(batches(path, "qwen2", streaming=True, skip_bad_rows=True)) == 70


def test_a_missing_file_suggests_its_neighbour(folder):
    write(folder / "train.jsonl", [GOOD])
    with pytest.raises(DataError, match=r"does not exist\. Did you mean .*train\.jsonl"):
        prepare(folder / "trian.jsonl", "qwen2")


@pytest.mark.parametrize(
    "option", [{"max_length": 0}, {"pack": True}, {"fps": float("nan")}, {"too_long": "trim"}, {"streaming": "no"}]
)
def test_a_bad_option_is_named(option):
    with pytest.raises(DataError, match=next(iter(option)) + "=.* is not valid"):
        DataOptions(**option)


def test_flags_override_only_what_they_name():
    parser = argparse.ArgumentParser()
    add_data_arguments(parser)
    args = parser.parse_args(["--pack", "64", "--no-streaming", "--image-kwargs", '{"do_resize": false}'])
    recipe = DataOptions(pack=32, fps=2, streaming=True)
    assert data_options(args, recipe) == DataOptions(pack=64, fps=2, image_kwargs={"do_resize": False})
