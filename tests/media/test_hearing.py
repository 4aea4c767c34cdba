"""Audio files and sound tracks under `finetune`, against one straight decode and the saved processor."""

import base64
import gc
import json
import multiprocessing
import tempfile

import numpy as np
import pytest
import torch
import transformers as hf
from safetensors.torch import load_file, save_file
from transformers.video_utils import load_video

from sp_train.batch.media import PixelShare
from sp_train.data import DataError, DataOptions
from sp_train.data.media import audio, waveforms
from sp_train.data.media.files import MediaFile
from sp_train.data.media.frames import decode
from sp_train.data.media.reader import MediaReader
from sp_train.data.media.served import served_processor
from sp_train.data.media.waveforms import decode_sound, index_sound
from sp_train.trainers.reading import with_pixels
from tests.data.helpers import assert_same, chat, encode, picture, prepare, processor, text, tokenizer, write
from tests.finetune.jobs import succeed
from tests.finetune.lesson import SGD, assert_same_updates, batches_of, parameters, plain_sgd
from tests.finetune.test_refusals import complaint
from tests.media.test_loading import divided, same_as_one_process
from tests.media.test_videos import opened
from tests.media.tiers import daily
from tests.support.processors import HEARING_FAMILIES, save_tiny_model, tiny_model, tiny_processor
from tests.support.videos import decoded_whole, write_audio, write_flash_and_beep, write_video

STEREO = {"rate": 44100, "layout": "stereo"}
SMALL = {"max_pixels": 24 * 16}


@pytest.fixture(scope="module")
def media(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sounds")
    write_audio(folder / "long.wav", 67.513, "pcm_f32le")
    write_audio(folder / "short.wav", 2.5051)
    write_audio(folder / "song.flac", 33, "flac", **STEREO)
    write_video(folder / "talk.mkv", range(60), sound="flac")
    write_video(folder / "silent.mp4", range(20))
    picture().save(folder / "a.png")
    return folder


@pytest.mark.parametrize(
    ("name", "codec", "settings"),
    [
        ("a.wav", "pcm_s16le", STEREO),
        ("a.wav", "pcm_u8", {"rate": 8000}),
        ("a.wav", "pcm_s24le", {"rate": 48000, "layout": "5.1"}),
        ("a.flac", "flac", {"rate": 22050}),
        ("a.mka", "flac", STEREO),  # whose stamps are rounded to milliseconds
        ("a.mp3", "libmp3lame", STEREO),
        ("a.m4a", "aac", STEREO | {"aac_pns": "0", "aac_coder": "fast"}),  # a decoder draws that noise itself
        ("a.ts", "mp2", STEREO),
        ("a.ogg", "libopus", {"rate": 48000}),
        ("a.webm", "libopus", {"rate": 48000}),
    ],
)
def test_any_stretch_is_that_of_a_straight_decode(tmp_path, monkeypatch, name, codec, settings):
    path = write_audio(tmp_path / name, 12.3, codec, **settings)
    whole, waveform = decoded_whole(path), index_sound(MediaFile(name, path))
    assert waveform.length_at(16000) - len(whole) in (0, 1)
    starts, numbered = [], waveforms._numbered
    monkeypatch.setattr(waveforms, "_numbered", lambda *args: starts.append(args[1]) or numbered(*args))
    for start, stop in [(0, 5000), (100_003, 131_000), (170_000, len(whole))]:
        np.testing.assert_allclose(decode_sound(waveform, 16000, start, stop), whole[start:stop], atol=1e-5)
    assert starts[-1] > 8 * waveform.rate


@pytest.mark.parametrize(("name", "codec"), [("v.mp4", "aac"), ("v.mkv", "flac")])
@pytest.mark.parametrize(
    "tracks",
    [{"heard": [(2, 8)]}, {"heard": [(-2, 8)]}, {"heard": [(0, 1), (4, 8)]}, {"seen_from": 2}],
    ids=["late", "early", "gap", "late picture"],
)
def test_sound_and_picture_go_by_the_containers_clock(tmp_path, name, codec, tracks):
    path = write_flash_and_beep(tmp_path / name, codec=codec, **tracks)
    waveform = index_sound(MediaFile(name, path))
    for start in (0, 4.5):  # the whole, and a clip that is reached by a seek
        video = opened(path, with_sound=True, video_start=start)
        frames = decode(map(video.frame, video.numbers))
        flash = next(number for number, frame in zip(video.numbers, frames, strict=True) if frame.mean() > 128)
        samples = decode_sound(waveform, 16000, int(start * 16000), 7 * 16000)
        assert flash / video.fps == pytest.approx(5)
        assert start + np.argmax(abs(samples) > 0.2) / 16000 == pytest.approx(5, abs=0.07)  # AAC's delay is 64 ms


def collects_in_a_fork(path):
    gc.disable()
    try:
        decode_sound(index_sound(MediaFile("a", path)), 16000, 0, 8000)
        worker = multiprocessing.get_context("fork").Process(target=gc.collect)
        worker.start()
        worker.join(20)
        worker.kill()
        return worker.exitcode
    finally:
        gc.enable()


def test_a_forked_worker_does_not_wait_for_its_parents_resampler(ranks, media):
    assert ranks(1, collects_in_a_fork, media / "song.flac") == [0]


def served(name, row, options, **inputs):
    with tempfile.TemporaryDirectory() as folder:
        served_processor(processor(name), DataOptions(**options)).save_pretrained(folder)
        saved = hf.AutoProcessor.from_pretrained(folder)
    return saved(text=[saved.apply_chat_template(row["messages"])], return_tensors="pt", **inputs)


def assert_heard_as_served(trained, wanted):
    """Training may pad a spectrogram less than the processor does."""
    mask = next(key for key in trained if key in ("feature_attention_mask", "input_features_mask"))
    frames, axis = int(trained[mask].sum()), 2 if mask.startswith("feature") else 1
    assert torch.equal(trained.pop(mask).sum(1), wanted.pop(mask).sum(1))
    features = (batch.pop("input_features").narrow(axis, 0, frames) for batch in (trained, wanted))
    torch.testing.assert_close(*features, rtol=0, atol=1e-6)
    assert_same(trained, {**wanted, "labels": trained["labels"]})


@pytest.mark.parametrize("name", HEARING_FAMILIES)
@pytest.mark.parametrize(("file", "end"), [("short.wav", None), ("long.wav", None), ("long.wav", 60.02)])
def test_a_clip_of_any_length_is_what_the_saved_processor_makes_of_it(media, tmp_path, name, file, end):
    row = chat([{"type": "audio", "audio": str(media / file), "audio_end": end}, text("What?")], [text("That.")])
    trained = encode(tmp_path, row, name)
    samples = decoded_whole(media / file)[: end and round(end * 16000)]
    assert_heard_as_served(trained, served(name, row, {}, audio=[samples]))


@pytest.mark.parametrize("name", HEARING_FAMILIES)
@pytest.mark.parametrize("by_blocks", [True, False])
@pytest.mark.parametrize("end", [None, 60.02])
def test_the_parts_of_a_clip_add_up_to_what_the_saved_processor_makes(media, name, by_blocks, end):
    """Blocks are found by trial. A processor that fails it is run on the whole clip."""
    reader = MediaReader(processor(name), DataOptions()).audio
    assert reader._blocks is not None
    if not by_blocks:
        reader._blocks = None
    item = reader.measure(MediaFile("long", media / "long.wav"), None, end)
    row = chat([{"type": "audio"}], [text("That.")])
    wanted = served(name, row, {}, audio=[decoded_whole(media / "long.wav")[: end and round(end * 16000)]])
    mask = next(key for key in item.tensors if key.endswith("mask"))
    count, token = int(wanted[mask].sum()), processor(name).audio_token
    assert item.tensors[mask].sum() == count
    assert item.text.count(token) == (wanted["input_ids"] == tokenizer(name).convert_tokens_to_ids(token)).sum()
    parts = [item.recording.frames_from(start, min(700, count - start)) for start in range(0, count, 700)]
    frames = torch.cat([part[audio.FRAMES] for part in reader.read(parts)])
    whole = wanted["input_features"].movedim(2 if "omni" in name else 1, 1)[0, :count]
    torch.testing.assert_close(frames, whole, rtol=0, atol=1e-6)


@pytest.mark.parametrize("name", HEARING_FAMILIES)
def test_a_sound_track(media, tmp_path, name):
    path, options = str(media / "talk.mkv"), SMALL | {"use_audio_in_video": True}
    parts = [{"type": "video", "video": path}, text("What?")]
    trained = encode(tmp_path, chat(parts, "That."), name, **options)
    listed = chat("<video><audio>What?", "That.", videos=[path], audios=[path])  # as LLaMA-Factory has it
    assert_same(encode(tmp_path, listed, name, **options), trained)

    frames, metadata = load_video(path, backend="pyav", sample_indices_fn=lambda metadata: np.arange(60))
    metadata.total_num_frames = 60
    inputs = {"videos": [frames], "video_metadata": [metadata], "audio": [decoded_whole(path)]}
    if "omni" in name:
        assert trained.pop("use_audio_in_video")
        inputs |= {"load_audio_from_video": True, "audio_from_video_indices": [0]}
    else:
        parts.insert(1, {"type": "audio"})
    assert_heard_as_served(trained, served(name, chat(parts, [text("That.")]), options, **inputs))
    assert "input_features" not in encode(tmp_path, chat(parts[:1], "That."), name, **SMALL)


def test_the_usual_forms_give_the_same_sample(media, tmp_path):
    import datasets

    path, name = str(media / "short.wav"), "qwen3_omni_moe"
    content = (media / "short.wav").read_bytes()
    data = base64.b64encode(content).decode()
    clean = encode(tmp_path, chat([{"type": "audio", "audio": path}, text("What?")], "That."), name)
    parts = [
        {"type": "input_audio", "input_audio": {"data": data, "format": "wav"}},
        {"type": "audio_url", "audio_url": {"url": f"data:audio/wav;base64,{data}"}},
        {"type": "audio", "path": path},
        {"audio": path},
    ]
    rows = [chat([part, text("What?")], "That.") for part in parts]
    rows += [chat("<audio>What?", "That.", audios=[path]), chat("What?", "That.", audio=path)]
    rows += [{"query": "<audio>\nWhat?", "response": "That.", "audio_path": path}]
    for row in rows:
        assert_same(encode(tmp_path, row, name), clean)
    table = datasets.Dataset.from_list([chat("What?", "That.", audio={"bytes": content, "path": "gone.wav"})])
    table.cast_column("audio", datasets.Audio(decode=False)).to_parquet(tmp_path / "a.parquet")
    data = prepare(tmp_path / "a.parquet", name)
    assert_same(data.collator(list(data.dataset)), clean)
    html = encode(tmp_path, chat("What does <audio> do?", "It plays."), name)
    assert "What does <audio> do?" in tokenizer(name).decode(html["input_ids"][0])


def test_bad_audio_is_named(media, tmp_path):
    (tmp_path / "cut.flac").write_bytes((media / "song.flac").read_bytes()[:100_000])
    (tmp_path / "notes.mp3").write_text("no sound here")
    talk, silent, short = (str(media / name) for name in ("talk.mkv", "silent.mp4", "short.wav"))
    tracks = SMALL | {"use_audio_in_video": True}
    cases = [
        (chat("?", "!", audio="cut.flac"), "gemma4", {}, "'cut.flac' is broken"),
        (chat("?", "!", audio="notes.mp3"), "gemma4", {}, "'notes.mp3' is broken"),
        (chat("?", "!", audio=silent), "gemma4", {}, "has no sound"),
        (chat([{"audio": short, "audio_start": 3}], "!"), "gemma4", {}, "2.51 s long, and has less than 0.1 s"),
        (chat("?", "!", videos=[talk, silent]), "qwen2_5_omni", tracks, "some have none"),
        (chat("?", "!", audio=short), "qwen3_vl", {}, "the model's processor takes none"),
        (chat("?", "!", audio=short), "llama", {}, "has audio, but the model takes only text"),
        (chat("?", "!"), "qwen3_vl", tracks, "needs a model that takes audio"),
    ]
    for row, name, options, message in cases:
        with pytest.raises(DataError, match=message):
            encode(tmp_path, row, name, **options)


@pytest.mark.parametrize("family", daily(HEARING_FAMILIES, "qwen3_omni_moe"))
def test_divided_reading_gives_the_spectrograms_and_weights_of_one_process(ranks, media, family, tmp_path):
    rows = [
        chat("<audio><image>What?", "That.", audios=["song.flac"], images=["a.png"]),
        chat("<video>Who?", "They.", videos=["talk.mkv"]),
        chat("Nothing?", "No."),
        chat("<audio>, then <audio>", "Twice.", audios=["short.wav", "short.wav"]),
    ]
    path = write(media / f"{family}.jsonl", rows)
    ranks(2, same_as_one_process, family, path, tmp_path, use_audio_in_video=True, **SMALL)


def seconds_decoded(path, folder):
    trainer, _, _ = divided("qwen3_omni_moe", path, folder, threads=1)  # the check decodes the file
    decoded, numbered = [], waveforms._numbered

    def counted(*args):
        for start, frame in numbered(*args):
            decoded.append(frame.samples / frame.sample_rate)
            yield start, frame

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(waveforms, "_numbered", counted)
        patch.delattr(audio, "index_sound")
        (batch,) = map(with_pixels, trainer.get_train_dataloader())
    assert isinstance(batch["input_features"], PixelShare)
    return sum(decoded)


def test_each_rank_decodes_only_its_part_of_a_long_clip(ranks, tmp_path):
    write_audio(tmp_path / "talk.flac", 600, "flac", rate=8000)
    path = write(tmp_path / "data.jsonl", [chat("What?", "That.", audio="talk.flac")])
    assert all(300 <= seconds < 360 for seconds in ranks(2, seconds_decoded, path, tmp_path))


@pytest.mark.slow
@pytest.mark.parametrize("family", ["qwen2_5_omni", "gemma4"])
def test_finetune(ranks, media, tmp_path, family):
    model = save_tiny_model(family, tmp_path / "model")
    plain = tiny_model(family)
    if "omni" in family:  # as it is published: the thinker's weights and config are parts of a whole
        file = f"{model}/model.safetensors"
        save_file({f"thinker.{name.removeprefix('thinker.')}": x for name, x in load_file(file).items()}, file)
        hf.Qwen2_5OmniConfig(thinker_config=plain.config.to_dict()).save_pretrained(model)
    rows = [chat("Who?", "They.", video="talk.mkv"), chat("What?", "A song.", audio="song.flac"), chat("So?", "So.")]
    data, output = write(media / f"tune-{family}.jsonl", rows), tmp_path / "out"
    flags = ["--use-audio-in-video", "--max-pixels", SMALL["max_pixels"], "--deepspeed", "zero3", *SGD]
    succeed(2, "--model", model, "--data", data, "--output", output, *flags)
    start = parameters(plain)
    plain_sgd(plain, batches_of(data, model, 1, use_audio_in_video=True, **SMALL))
    assert_same_updates(parameters(hf.AutoModelForImageTextToText.from_pretrained(output)), parameters(plain), start)
    assert type(hf.AutoProcessor.from_pretrained(output)) is type(tiny_processor(family))


def test_a_gemma4_without_an_audio_tower_is_refused_before_weights_load(fresh_ranks, media, tmp_path):
    save_tiny_model("gemma4", tmp_path)
    (tmp_path / "model.safetensors").unlink()
    config = json.loads((tmp_path / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | {"audio_config": None}))
    data = write(tmp_path / "data.jsonl", [chat("What?", "That.", audio=str(media / "short.wav"))])
    for code, printed in fresh_ranks(2, complaint, tmp_path, ["--model", ".", "--data", str(data), "--output", "out"]):
        assert code == 1 and "has no tower for audio" in printed
