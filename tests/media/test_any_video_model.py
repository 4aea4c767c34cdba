"""Each type that takes video or audio, from a real file through its real processor, against stock transformers."""

import copy
from unittest import mock

import pytest
import torch

import sp_train
from sp_train.batch.media import RENAMED, PixelShare
from sp_train.compat.copies import ties_by_position
from sp_train.data import DataError, prepare_data
from sp_train.finetune.parts import freeze_batch_statistics
from sp_train.models.media.lockstep import tower_owner
from sp_train.models.parts import find_parts
from sp_train.models.sharding import sharding_of
from sp_train.trainers.collator import read_data
from sp_train.trainers.reading import with_pixels
from sp_train.verify.step import StepResult, compare, nudged_copy
from tests.data.helpers import chat, picture, text, write
from tests.media.stock import stock_model, stock_pair
from tests.media.test_loading import noise, train_plain, trainer_for
from tests.media.tiers import in_turn
from tests.support.parity import assert_same_step, text_batch
from tests.support.processors import decoding_with_pyav, tiny_model, tiny_processor, with_published_template
from tests.support.training import whole_weights
from tests.support.videos import decoded_whole, write_audio, write_video

LISTED = ["qwen2_5_vl", "qwen3_vl", "qwen3_5", "smolvlm", "internvl", "gemma4", "gemma4_unified", "muse_glimmer"]
LISTED += ["qwen2_5_omni", "qwen3_omni_moe"]
OTHERS = ["cohere_compass", "cosmos3_edge", "cosmos3_omni", "ernie4_5_vl_moe", "exaone4_5", "glm46v", "glm4v_moe"]
OTHERS += ["glm_ocr", "glmga", "hy_v4_vl", "hyperclovax_vision_v2", "kimi_k25", "lfm3_vl"]
OTHERS += ["llava_next_video", "llava_onevision", "llava_onevision1_5", "minicpm_ocr", "minicpmv4_6", "minicpmv4_7"]
OTHERS += ["molmo2", "muse_spark", "nemotron_h_omni", "qwen2_vl", "qwen3_vl_moe", "qwen3_5_moe"]
OTHERS += ["qwen4", "qwen4_exp", "qwen4_moe", "video_llama_3", "video_llava"]
OTHERS += ["glm5_next", "ovis2_5", "perception_lm"]
HEARING = ["moss_transcribe_diarize", "muse_spark", "nemotron_h_omni", "phi4_multimodal"]
IMAGES_ONLY = ["cohere2_vision", "deepseek_vl", "deepseek_vl_hybrid", "fast_vlm", "granite_docling"]
IMAGES_ONLY += ["hunyuan_vl", "janus", "lfm2_vl", "lighton_ocr", "llava_next", "mistral3", "mistral_large4"]
IMAGES_ONLY += ["paddleocr_vl", "qianfan_ocr", "unlimited_ocr", "vipllava"]
PADDED = ["lighton_ocr", "mistral3", "mistral_large4", "unlimited_ocr"]
WHOLE_TOWERS = ["ovis2_5", "phi4_multimodal"]


def models_of(model_type):
    """The sharded model, the plain one and their processor."""
    if model_type in LISTED:
        processor = with_published_template(model_type, tiny_processor(model_type))
        model, plain = (tiny_model(model_type, processor) for _ in range(2))
        model.set_attn_implementation("sp_auto")
        return model, plain, processor
    kind, config, processor = stock_pair(model_type)
    return stock_model(kind, config, "sp_auto"), stock_model(kind, config, "eager"), processor


def trains_as_it_is_served(model_type, *data):
    sp_train.enable()
    models = models_of(model_type)
    with ties_by_position():
        compare_training(model_type, *models, *data)


def compare_training(model_type, model, plain, processor, path, rows, folder):
    freeze_batch_statistics(model)
    data = read_data(path, processor, fps=1, max_frames=64)
    data.processor.save_pretrained(saved := folder / f"processor-{torch.distributed.get_rank()}")
    stock = type(processor).from_pretrained(saved)
    if model_type == "phi4_multimodal":  # whose class does not load one
        stock.chat_template = processor.chat_template
    for row, item in zip(rows, data.dataset, strict=True):
        trainer = trainer_for(model, folder, [item], data.collator, per_device_train_batch_size=1)
        (batch,) = map(with_pixels, trainer.get_train_dataloader())

        served = as_served(model_type, stock, row, batch)
        if model_type not in WHOLE_TOWERS:
            pieces = sharding_of(model).adapter.media.pieces(tower_owner(find_parts(plain)), served)
            assert_divided(batch, pieces, model_type in PADDED)

        start = whole_weights(plain)
        trainer.train()
        wanted, nudged = (train_plain(each, [served]) for each in (copy.deepcopy(plain), nudged_copy(plain)))
        assert distance(start, wanted) > 1000
        # As in `sp-train verify`: exact, or no further off than the weights' last bit takes the plain model.
        assert distance(whole_weights(model), wanted) <= max(1, 2 * distance(nudged, wanted))
        model.load_state_dict(start, strict=False)


def as_served(model_type, stock, row, batch):
    """What the saved processor makes of the row, which has the ids of our `batch`, with that one's labels."""
    with decoding_with_pyav(), mock.patch("transformers.processing_utils.load_audio", load_audio):
        asked = {"return_mm_token_type_ids": True} if model_type == "cosmos3_edge" else {}
        served = stock.apply_chat_template(
            row["messages"], tokenize=True, return_dict=True, return_tensors="pt", processor_kwargs=asked
        )
    assert batch["input_ids"].tolist() == served["input_ids"].tolist()
    served = {RENAMED.get(key, key): served[key] for key in served if key != "video_metadata"}
    return served | {"labels": batch["labels"]}


def assert_divided(batch, pieces, is_padded):
    share = next(value for value in batch.values() if isinstance(value, PixelShare))
    assert 0 < len(share.pieces) < len(share.division.outlines), [piece.pixels.shape for piece in pieces]
    if not is_padded and pieces[0].modality != "audio":  # stock transformers pads those to the largest
        assert [piece.outline for piece in pieces] == list(share.division.outlines)
        for index, piece in share.pieces.items():
            torch.testing.assert_close(piece.pixels, pieces[index].pixels, rtol=0, atol=1e-6)


def load_audio(path, sampling_rate, **_):
    """transformers' own needs librosa or torchcodec."""
    return decoded_whole(path, sampling_rate)


def distance(got, wanted):
    """As a multiple of what exact allows."""
    return compare(StepResult(0, got), StepResult(0, wanted)).worst


@pytest.mark.parametrize("model_type", ["glm4v", *in_turn([*LISTED, *OTHERS], 2)])
def test_a_video_file_trains_as_stock_transformers_serves_it(ranks, tmp_path, model_type):
    video = write_video(tmp_path / "v.mp4", range(80), size=(96, 64), draw=noise)
    picture(90, 60, seed=1).save(tmp_path / "a.png")
    picture(56, 112, seed=2).save(tmp_path / "b.png")
    images = [{"type": "image", "path": str(tmp_path / name)} for name in ("a.png", "b.png")]
    rows = [
        chat([{"type": "video", "path": str(video)}, text("What?")], [text("Noise.")]),
        chat([*images, text("Which?")], [text("Both.")]),
    ]
    ranks(2, trains_as_it_is_served, model_type, write(tmp_path / "rows.jsonl", rows), rows, tmp_path)


@pytest.mark.parametrize("model_type", in_turn(IMAGES_ONLY, 1))
def test_image_files_train_as_stock_transformers_serves_them(ranks, tmp_path, model_type):
    sizes = {"a.png": (90, 60), "b.png": (56, 112)}
    for seed, (name, size) in enumerate(sizes.items()):
        picture(*size, seed=seed).save(tmp_path / name)
    images = [{"type": "image", "path": str(tmp_path / name)} for name in sizes]
    rows = [chat([*images, text("Which?")], [text("Both.")])]
    ranks(2, trains_as_it_is_served, model_type, write(tmp_path / "rows.jsonl", rows), rows, tmp_path)


@pytest.mark.parametrize("model_type", in_turn(HEARING, 1))
def test_audio_files_train_on_a_tower_that_is_found_by_trial(ranks, tmp_path, model_type):
    clips = [write_audio(tmp_path / f"{seconds}.wav", seconds) for seconds in (1.28, 0.733, 4.1)]
    rows = [chat([*({"type": "audio", "path": str(clip)} for clip in clips), text("Which?")], [text("All.")])]
    ranks(2, trains_as_it_is_served, model_type, write(tmp_path / "rows.jsonl", rows), rows, tmp_path)


def trains_the_same_experts_on_every_rank():
    sp_train.enable()
    model, plain, processor = models_of("ernie4_5_vl_moe")
    sp_train.parallelize(model)
    for media in ([{"type": "image", "image": picture(56, 56, seed=1)}], []):
        row = chat([*media, text("What is this? " * 12)], [text("Noise.")])  # one rank gets only text
        batch = processor.apply_chat_template(row["messages"], tokenize=True, return_dict=True, return_tensors="pt")
        reached = []
        for each in (model, plain):
            each.zero_grad()
            each.train()(**batch, labels=batch["input_ids"], use_cache=False).loss.backward()
            reached.append({name for name, x in each.get_decoder().named_parameters() if x.grad is not None})
        assert reached[0] == reached[1]
        assert any("vision_moe" in name for name in reached[0]) == bool(media)


@pytest.mark.slow
def test_experts_for_pictures_get_a_gradient_on_all_ranks_or_on_none(ranks):
    ranks(2, trains_the_same_experts_on_every_rank)


@pytest.mark.parametrize(
    ("model_type", "cause"),
    [("idefics2", "does not report its image tokens"), ("got_ocr2", "writes its own prompt around an image")],
)
def test_a_processor_that_cannot_be_taken_apart_is_refused(tmp_path, model_type, cause):
    picture(90, 60, seed=1).save(tmp_path / "a.png")
    path = write(tmp_path / "rows.jsonl", [chat([{"type": "image", "path": "a.png"}, text("What?")], [text("That.")])])
    with pytest.raises(DataError, match=f"{cause}.*a Trainer of your own"):
        prepare_data(str(path), stock_pair(model_type)[2])


def embeds_text_by_shares(model_type):
    sp_train.enable(tiled_layers=True, tile_tokens=8)
    model, plain, _ = models_of(model_type)
    with ties_by_position():
        sp_train.parallelize(model)
    embed, batch = model.get_input_embeddings(), text_batch([41])
    with mock.patch("torch.nn.functional.embedding", wraps=torch.nn.functional.embedding) as lookup:
        loss = model(**batch).loss
    assert_same_step(loss, model, plain(**batch).loss, plain)
    return sum(call.args[0].numel() for call in lookup.call_args_list if call.args[1] is embed.weight)


@pytest.mark.slow
@pytest.mark.parametrize("model_type", WHOLE_TOWERS)
def test_text_alone_is_sharded_before_the_embedding_beside_a_whole_tower(ranks, model_type):
    assert sum(ranks(2, embeds_text_by_shares, model_type)) == 41
