"""Types whose towers the check has found, through the command: on two groups, under ZeRO-3, with accumulation."""

from contextlib import ExitStack
from functools import partial

import pytest
import torch
import transformers as hf

from sp_train.compat.copies import ties_by_position
from sp_train.finetune.parts import freeze_batch_statistics
from tests.data.helpers import chat, picture, text, write
from tests.finetune.jobs import finetune, succeed
from tests.finetune.lesson import SGD, SGD_RATE, assert_same_updates, batches_of, logged, parameters
from tests.media.stock import stock_model, stock_pair
from tests.media.test_any_video_model import OTHERS, WHOLE_TOWERS, as_served
from tests.media.test_loading import noise
from tests.media.tiers import in_turn
from tests.support.videos import write_audio, write_video

TYPES = ["moss_transcribe_diarize", "muse_spark", "nemotron_h_omni", "kimi_k25", "llava_next_video", "video_llama_3"]
TYPES += ["ernie4_5_vl_moe", "minicpm_ocr", "molmo2", "perception_lm"]
UNTIL_THE_END = ExitStack()


def break_ties_by_position(kind):
    """A tiny indexer scores many keys alike, and `topk` would choose by the shapes. Passing `kind` imports its code."""
    UNTIL_THE_END.enter_context(ties_by_position())


def rows_for(processor, folder):
    """The groups get rows 0 and 2, and 1 and 3. So each meets the other's media with text, or with other media."""
    parts = []
    if getattr(processor, "feature_extractor", None):
        clips = [write_audio(folder / f"{seconds}.wav", seconds) for seconds in (4.1, 0.733)]
        parts += [{"type": "audio", "path": str(clip)} for clip in clips]
    if hasattr(processor, "video_processor"):
        picture(90, 60, seed=1).save(folder / "a.png")
        video = write_video(folder / "v.mp4", range(60), size=(96, 64), draw=noise)
        parts += [{"type": "video", "path": str(video)}, {"type": "image", "path": str(folder / "a.png")}]
    asked = [[parts[0]], [], [parts[1]], [parts[-2]]]
    return [chat([*media, text("What?")], [text("That" + "!" * number)]) for number, media in enumerate(asked)]


@pytest.mark.parametrize("bf16", [False, True], ids=["fp32", "bf16"])
@pytest.mark.parametrize("model_type", in_turn(TYPES, 1, also=set(OTHERS) - set(WHOLE_TOWERS)))
def test_a_step_is_that_of_stock_transformers(ranks, tmp_path, model_type, bf16):
    kind, config, processor = stock_pair(model_type)
    with ties_by_position():
        (built := stock_model(kind, config, "eager")).save_pretrained(folder := tmp_path / "model")
    processor.save_pretrained(folder)
    data, output = write(tmp_path / "rows.jsonl", rows := rows_for(processor, tmp_path)), tmp_path / "out"
    flags = ["--size", 2, "--deepspeed", "zero3", "--gradient-accumulation-steps", 2, "--no-freeze-vision", *SGD]
    flags += ["--bf16", str(bf16).lower()]
    hooks = [partial(break_ties_by_position, kind)]
    succeed(4, "--model", folder, "--data", data, "--output", output, *flags, hooks=hooks)

    dtype = torch.bfloat16 if bf16 else torch.float32
    plain, stock = kind.from_pretrained(folder, dtype=dtype), hf.AutoProcessor.from_pretrained(output)
    freeze_batch_statistics(plain)
    for name, weight in built.named_parameters():  # a fixed table, which only ZeRO-3's loader leaves frozen
        plain.get_parameter(name).requires_grad_(weight.requires_grad)
    batches = [as_served(model_type, stock, *pair) for pair in zip(rows, batches_of(data, folder, 1), strict=True)]
    for batch in batches:
        batch |= {key: x.to(dtype) for key, x in batch.items() if torch.is_tensor(x) and x.is_floating_point()}
    counts = [int((batch["labels"] != -100).sum()) for batch in batches]
    with ties_by_position():
        losses = [plain.train()(**batch).loss * count for batch, count in zip(batches, counts, strict=True)]
    (loss := sum(losses) / sum(counts)).backward()
    norm = torch.stack([x.grad.float().norm() for x in plain.parameters() if x.grad is not None]).norm()
    assert logged(output) == [pytest.approx(loss.item(), rel=1e-2 if bf16 else 1e-5)]
    assert logged(output, "grad_norm") == [pytest.approx(float(norm), rel=5e-2 if bf16 else 1e-4)]
    saved = kind.from_pretrained(output, dtype=torch.float32)
    if not bf16:  # whose saved weights are rounded by more than the update
        start = parameters(plain)
        torch.optim.SGD(plain.parameters(), SGD_RATE).step()
        assert_same_updates(parameters(saved), parameters(plain), start)
    for name, statistics in plain.named_buffers():
        assert "running" not in name or torch.equal(saved.get_buffer(name), statistics)


@pytest.mark.slow
@pytest.mark.parametrize("engine", ["zero2", "zero3"])
def test_groups_with_unlike_media_are_refused_where_the_tower_takes_no_dummy(ranks, tmp_path, engine):
    kind, config, processor = stock_pair("ovis2_5")
    stock_model(kind, config, "eager").save_pretrained(folder := tmp_path / "model")
    processor.save_pretrained(folder)
    data = write(tmp_path / "rows.jsonl", rows_for(processor, tmp_path)[:2])
    flags = ["--model", folder, "--data", data, "--deepspeed", engine, "--no-freeze-vision", *SGD]
    ended = finetune(2, *flags, "--size", 1, "--output", tmp_path / "apart")
    assert ended.codes == [1, 1] and "Set size to the job's 2 ranks" in ended.log, ended.log
    succeed(2, *flags, "--size", 2, "--output", tmp_path / "together")
