"""Experts, mixers and the check under real ZeRO engines: two groups of two ranks, against one process."""

from unittest import mock

import pytest
import torch
from transformers import AutoModelForCausalLM
from transformers.integrations.deepspeed import HfDeepSpeedConfig

import sp_train
from tests.families.configs import QWEN_EXPERTS, family_config, with_long_memory
from tests.support.parity import build, packed, text_batch, text_config
from tests.support.training import assert_same_training, fresh_engines, whole_weights, zero

pytestmark = pytest.mark.slow

RATE = 0.1


def settings(stage):
    return zero(stage, train_micro_batch_size_per_gpu=1, gradient_accumulation_steps=1, gradient_clipping=0.0)


def train(model, plain, stage):
    import deepspeed

    start = whole_weights(plain)
    model.activation_checkpointing_enable()
    optimizer = torch.optim.SGD(model.parameters(), lr=RATE)
    engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=settings(stage))
    optimizer = torch.optim.SGD(plain.parameters(), lr=RATE)
    # With one token, a rank reaches two of the experts. The groups also differ in their numbers of documents.
    for lengths in ([[2], [17, 4]], [[9, 3, 5], [3]]):
        rows = [text_batch(documents, seed=len(documents)) for documents in lengths]
        own = rows[torch.distributed.get_rank() // 2]
        documents = [
            {key: value[row][real][None] for key, value in own.items()}
            for row, real in enumerate(own["attention_mask"].bool())
        ]
        engine.backward(engine(**packed(documents)).loss)
        engine.step()
        for batch in rows:
            (plain(**batch).loss / 2).backward()
        optimizer.step()
        plain.zero_grad()
    assert_same_training(whole_weights(model), whole_weights(plain), start)


def experts(model_type, implementation, stage):
    fresh_engines()
    sp_train.enable(size=2)
    config = family_config(model_type, output_router_logits=True)
    model, plain = with_long_memory(build(config, "sp_auto")), with_long_memory(build(config))
    for one in (model, plain):
        one.set_experts_implementation(implementation)
    train(sp_train.parallelize(model), plain, stage)


@pytest.mark.parametrize(
    ("model_type", "implementation", "stage"),
    [
        ("mixtral", "eager", 2),
        ("gpt_oss", "eager", 3),
        ("mixtral", "grouped_mm", 3),
        ("qwen3_next", "grouped_mm", 2),
    ],
)
def test_a_ranks_tokens_miss_an_expert(ranks, model_type, implementation, stage):
    ranks(4, experts, model_type, implementation, stage)


def hybrid(model_type):
    fresh_engines()
    sp_train.enable(size=2)
    config = family_config(model_type)
    model, plain = with_long_memory(build(config, "sp_auto")), with_long_memory(build(config))
    train(sp_train.parallelize(model), plain, 3)


@pytest.mark.parametrize("model_type", ["nemotron_h", "falcon_h1", "kimi_linear", "lfm2"])
def test_mixers_under_zero3(ranks, model_type):
    ranks(4, hybrid, model_type)


def replicated():
    fresh_engines()
    sp_train.enable(size=2)
    config = family_config("lfm2")
    with mock.patch.dict("sp_train.models.adapters._registered"):
        sp_train.register_adapter("lfm2", sp_train.Adapter(mixers={"Lfm2ShortConv": sp_train.replicate_mixer}))
        train(sp_train.parallelize(build(config, "sp_auto")), build(config), 3)


def test_a_replicated_mixer_under_zero3(ranks):
    ranks(4, replicated)


def checked_while_partitioning(folder):
    import deepspeed

    fresh_engines()
    sp_train.enable(size=2)
    plain = AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager").train()
    loading = HfDeepSpeedConfig(settings(3))
    model = AutoModelForCausalLM.from_pretrained(folder, attn_implementation="sp_auto").train()
    with deepspeed.zero.Init(config_dict_or_path=settings(3)):
        sp_train.parallelize(model)
        assert hasattr(torch.nn.Linear(2, 2).weight, "ds_id")  # partitioning is on again
    assert all(hasattr(parameter, "ds_id") for parameter in model.parameters())
    del loading
    train(model, plain, 3)


def test_the_check_under_zero3_initialisation(ranks, tmp_path):
    build(text_config("olmoe", **QWEN_EXPERTS, hidden_size=48)).save_pretrained(tmp_path)
    ranks(4, checked_while_partitioning, tmp_path)
