"""Bad input gets an error that names the cause, on every rank, and the group can carry on afterwards."""

import json
import os
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist
from transformers import Trainer, TrainingArguments

import sp_train
from sp_train import BatchMismatchError, SequenceParallelError, UnsupportedModelError
from sp_train.batch.unpadded import unpad
from sp_train.models.hooks.masks import read_ranges
from sp_train.settings import parse_settings, read_config
from tests.support.parity import assert_same_step, build, model_pair, text_batch, text_config
from tests.support.training import arguments, fresh_engines, zero


def bad_batches():
    model, plain = model_pair(text_config(), "sp_auto")
    batch, odd = text_batch([12, 7]), dist.get_rank()
    swapped = batch["input_ids"][:, [1, 0, *range(2, 12)]]
    for changed, name in (
        (batch | {"input_ids": swapped}, "input_ids"),
        (batch | {"labels": batch["labels"].where(batch["labels"] % 2 == 0, -100)}, "labels"),
        (text_batch([13, 7]), "attention_mask"),
        ({"input_ids": batch["input_ids"]}, "ranks 0 and 1 differ"),
    ):
        with pytest.raises(BatchMismatchError, match=name):
            model(**changed if odd else batch)

    for more, message in (
        ({"attention_mask": torch.ones(2, 1, 12, 12)}, "attention_mask must be a padding mask"),
        ({"position_ids": torch.arange(5)[None]}, "position_ids has shape"),
        ({"cu_seq_lens_q": torch.tensor([0, 5, 11])}, "cu_seq_lens_q must rise"),
        ({"labels": batch["labels"][:, 1:]}, "labels has shape"),
        ({"labels": batch["labels"].index_fill(1, torch.tensor(11), 97)}, "label 97"),
        ({"input_ids": batch["input_ids"].index_fill(1, torch.tensor(11), 97)}, "token id 97"),
        ({"output_attentions": True}, "output_attentions"),
        ({"labels": None, "use_cache": True}, "model.generate"),
    ):
        with pytest.raises(SequenceParallelError, match=message):
            model(**batch | more)
    assert_same_step(model(**batch).loss, model, plain(**batch).loss, plain)


def test_bad_batches(ranks):
    ranks(2, bad_batches)


def bad_models():
    sp_train.enable()
    with pytest.raises(SequenceParallelError, match="was not parallelized"):
        build(text_config(), "sp_ring")(**text_batch([8]))
    with pytest.raises(SequenceParallelError, match='attn_implementation="sp_auto"'):
        sp_train.parallelize(build(text_config(), "sdpa"))
    hybrid = text_config("jamba", num_experts=1, attn_layer_period=2, attn_layer_offset=1, use_mamba_kernels=False)
    with pytest.raises(UnsupportedModelError, match=r"layers\.0\.mamba"):
        sp_train.parallelize(build(hybrid, "sp_auto"))


def test_bad_models(ranks):
    ranks(2, bad_models)


@pytest.mark.parametrize(
    "mask",
    [
        lambda row, head, query, key: (key <= query) & ((key > query - 8) | (key < 2)),  # a window, and sink tokens
        lambda row, head, query, key: (key <= query) & ((query - key) % 2 == 0),
        lambda row, head, query, key: key < query,
    ],
)
def test_a_mask_that_ranges_do_not_describe_is_refused(mask):
    with pytest.raises(UnsupportedModelError, match="unbroken range"):
        read_ranges(mask, unpad(text_batch([300])), torch.device("cpu"))


def bad_settings(folder):
    for config, options, message in (
        (None, {"size": 3}, "size=3 does not divide the 4 ranks.*1, 2 or 4"),
        (folder / "zero.json", {}, r"section of .*zero\.json"),
        (None, {"size": 4, "head_degree": 3}, "head_degree=3 does not divide"),
        (None, {"size": 2, "head_degree": 2, "sequence_degree": 2}, "is not size=2"),
        (None, {"size": 2 if dist.get_rank() else 4}, "ranks 0 and 1 differ in size"),
        (None, {"sise": 2} if dist.get_rank() == 3 else {}, "Did you mean 'size'"),
        ({"sequence_parallel_size": 2}, {}, "sequence_parallel_size"),
        ({"train_batch_size": 4, "train_micro_batch_size_per_gpu": 3}, {"size": 2}, "a multiple of 6"),
    ):
        with pytest.raises(SequenceParallelError, match=message):
            sp_train.enable(config, **options)
    with patch.dict(os.environ, PARALLELISM_CONFIG_CP_SIZE="2"), pytest.raises(SequenceParallelError, match="cp_size"):
        sp_train.enable()

    fresh_engines()
    config = zero(3, train_batch_size=8, sp_train={"size": 2})  # right for a plain run, which this is not
    sp_train.enable(config)
    with pytest.raises(SequenceParallelError, match=r"train_batch_size=8 cannot hold.*Set it to 4"):
        TrainingArguments(**arguments(folder, deepspeed=config))

    fresh_engines()
    with pytest.raises(SequenceParallelError, match="use_cpu=True"):
        Trainer(build(text_config(), "sp_auto"), TrainingArguments(**arguments(folder, use_cpu=False)))
    fresh_engines()


def test_bad_settings(ranks, tmp_path):
    (tmp_path / "zero.json").write_text('{"sp_train": {"size": 3}}')
    ranks(4, bad_settings, tmp_path)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('{"sp_train": {"head_chunk": 2}}', "Did you mean 'head_chunks'"),
        ('{"sp-train": {"size": 2}}', "Did you mean 'sp_train'"),
        ('{"size": 2}', "Move 'size' into the section"),
        ('{"sp_train": 2}', "must be a section"),
        ('{"sp_train": {"size": "2"}}', "valid integer"),
        ('{"sp_train": {"size": true}}', "valid integer"),
        ('{"sp_train": {"size": 0}}', "greater than 0"),
        ('{"sp_train": {"keep_logits": "no"}}', "valid boolean"),
        ('{"sp_train": {"kernel": "flash"}}', "Did you mean 'flash"),
        ('{"sp_train": {"size": 2, "size": 4}}', "appears twice"),
        ('{"sp_train": {"size": 2,}}', "line 1"),
        ("[]", "one JSON object"),
    ],
)
def test_bad_json(tmp_path, content, message):
    (tmp_path / "config.json").write_text(content)
    with pytest.raises(SequenceParallelError, match=message):
        parse_settings(read_config(tmp_path / "config.json"), {})


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_keywords_override_a_json_in_any_encoding(tmp_path, encoding):
    content = json.dumps({"sp_train": {"size": 2, "timeout": 60}}, indent=2)
    (tmp_path / "config.json").write_text(content, encoding=encoding, newline="\r\n")
    settings = parse_settings(read_config(tmp_path / "config.json"), {"size": 4})
    assert (settings.size, settings.timeout) == (4, 60)


def uneven_extras():
    import peft

    model, _ = model_pair(text_config(), "sp_auto")
    hook = model.lm_head.register_forward_hook(lambda *_: None)
    if dist.get_rank():
        hook.remove()
    with pytest.raises(BatchMismatchError, match="hooks on the output layer"):
        model(**text_batch([12]))
    hook.remove()

    lora = peft.LoraConfig(target_modules=["q_proj"], alora_invocation_tokens=[5], task_type="CAUSAL_LM")
    with pytest.raises(UnsupportedModelError, match="alora_invocation_tokens"):
        peft.get_peft_model(model, lora)(**text_batch([12]))


def test_a_hook_on_one_rank_and_activated_lora(ranks):
    ranks(2, uneven_extras)
