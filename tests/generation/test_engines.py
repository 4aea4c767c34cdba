"""Generation under ZeRO-3, FSDP and the Trainer, on two groups of two ranks."""

import deepspeed
import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard
from transformers import GenerationConfig, Seq2SeqTrainer, Seq2SeqTrainingArguments

import sp_train
from tests.generation.checks import eval_pair, prompt
from tests.generation.test_vision import media_prompt
from tests.media.families import sample, vision_pair
from tests.support.parity import build, text_config
from tests.support.training import arguments, fresh_engines, zero


def under_zero3(model):
    fresh_engines()
    config = {"train_micro_batch_size_per_gpu": 1, "zero_optimization": zero(3)["zero_optimization"]}
    engine = deepspeed.initialize(model=model, config=config)[0]
    assert all(parameter.numel() == 0 for parameter in model.parameters())
    return engine


def unequal_groups(shard):
    """One group has four chunks and two new tokens. The other has fewer tokens than that, and goes on for longer."""
    model, plain = eval_pair(text_config(), "sp_ring", size=2, prefill_chunk=8)
    if shard == "zero3":
        model = under_zero3(model)
    else:
        for module in (*model.model.layers, model):
            fully_shard(module)
    batch, new = (prompt([19, 11]), 2) if dist.get_rank() < 2 else (prompt([2]), 5)
    options = {"max_new_tokens": new, "min_new_tokens": new}
    assert torch.equal(model.generate(**batch, **options), plain.generate(**batch, **options))


def test_groups_that_finish_at_different_times_under_zero3(ranks):
    ranks(4, unequal_groups, "zero3")


def test_groups_that_finish_at_different_times_under_fsdp(ranks):
    ranks(4, unequal_groups, "fsdp")


def one_group_has_a_video():
    model, plain = (m.eval() for m in vision_pair("qwen3_vl", size=2, prefill_chunk=16))
    batch = media_prompt("qwen3_vl") if dist.get_rank() < 2 else {"input_ids": sample("qwen3_vl", 5)["input_ids"]}
    engine = under_zero3(model)
    assert torch.equal(engine.generate(**batch, max_new_tokens=2), plain.generate(**batch, max_new_tokens=2))
    with pytest.raises(sp_train.SequenceParallelError, match="num_return_sequences"):
        engine.generate(**batch, max_new_tokens=2, do_sample=True, num_return_sequences=2)


def test_one_group_has_a_video_and_the_other_none_under_zero3(ranks):
    ranks(4, one_group_has_a_video)


def predicting(folder):
    fresh_engines()
    sp_train.enable(size=2)
    batch = prompt([9, 3, 6, 7])
    rows = [{"input_ids": ids, "attention_mask": mask} for ids, mask in zip(*batch.values(), strict=True)]
    config = GenerationConfig(max_new_tokens=3, min_new_tokens=3, max_length=12, pad_token_id=0, eos_token_id=2)
    args = Seq2SeqTrainingArguments(**arguments(folder, predict_with_generate=True, generation_config=config))
    predictions = Seq2SeqTrainer(build(text_config(), "sp_auto"), args).predict(rows).predictions
    assert predictions.tolist() == build(text_config()).generate(**batch, generation_config=config).tolist()


def test_seq2seq_trainer_predicts_with_generate(ranks, tmp_path):
    ranks(4, predicting, tmp_path)
