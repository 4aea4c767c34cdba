"""Latent attention sends its latent where that is fewer bytes, and is exact either way."""

from functools import partial

import peft
import pytest
import torch

import sp_train
from sp_train.models.hooks.latent import expands_affinely
from tests.families.configs import family_config
from tests.families.test_engines import train
from tests.support.parity import build, check_cases, model_pair, text_batch, text_cases
from tests.support.traffic import count_traffic
from tests.support.training import fresh_engines

LATENT, EXPANDED = 8 + 4, 6 * (8 + 4 + 6)  # numbers for each token


def with_lora(model, **options):
    model = peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules=["kv_b_proj", "q_b_proj"], **options))
    for name, parameter in model.named_parameters():
        if "lora_B" in name:
            torch.nn.init.normal_(parameter, std=0.1)
    return model


def parity(attention, prepare, settings):
    model, plain = model_pair(family_config("deepseek_v3"), attention, prepare or (lambda model: model), **settings)
    cases = {name: text_cases()[name] for name in ("left padding", "packed", "two tokens")}
    check_cases(model, plain, cases)
    model.activation_checkpointing_enable()
    check_cases(model, plain, cases, "checkpointed")


@pytest.mark.parametrize(
    ("world", "attention", "prepare", "settings"),
    [
        (2, "sp_ring", partial(with_lora, lora_bias=True), {"head_chunks": 2}),
        (3, "sp_ulysses", None, {"tiled_layers": True, "tile_tokens": 3, "head_chunks": 1}),
        (2, "sp_allgather", partial(with_lora, use_dora=True), {}),
        pytest.param(4, "sp_ring", None, {"head_degree": 2}, marks=pytest.mark.slow),
        pytest.param(4, "sp_ulysses", None, {"head_chunks": 2}, marks=pytest.mark.slow),  # some chunks are empty
    ],
)
def test_parity(ranks, world, attention, prepare, settings):
    ranks(world, parity, attention, prepare, settings)


def bytes_received(overrides, chunks, watched):
    model, plain = model_pair(family_config("deepseek_v3", **overrides), "sp_ring", head_chunks=chunks)
    for layer in model.model.layers if watched else ():
        layer.self_attn.kv_b_proj.register_forward_hook(lambda *_: None)
    batch = text_batch([64])
    check_cases(model, plain, {"row": (batch, [batch])})
    with count_traffic() as traffic, torch.no_grad():
        model(**batch)
    return sum(call.received for call in traffic.data if call.name == "batch_isend_irecv")


def test_the_fewer_bytes_travel(ranks):
    def received(chunks=1, watched=False, **overrides):
        return sum(ranks(2, bytes_received, overrides, chunks, watched))

    expanded = received(watched=True)
    assert received() * EXPANDED == expanded * LATENT > 0
    assert received(chunks=3) * EXPANDED == expanded * 3 * LATENT
    assert received(chunks=3, kv_lora_rank=40) == expanded


def test_only_a_known_linear_map_is_held_back():
    def attention(prepare):
        return next(
            part for part in prepare(build(family_config("deepseek_v3"))).modules() if hasattr(part, "kv_b_proj")
        )

    assert expands_affinely(attention(with_lora))
    assert expands_affinely(attention(partial(with_lora, lora_dropout=0.1)).eval())
    assert not expands_affinely(attention(partial(with_lora, lora_dropout=0.1)))
    assert not expands_affinely(
        attention(partial(peft.get_peft_model, peft_config=peft.PeanutConfig(target_modules=["kv_b_proj"])))
    )


def under_zero(stage, tiled, frozen):
    fresh_engines()
    sp_train.enable(size=2, tiled_layers=tiled, tile_tokens=3)
    model, plain = build(family_config("deepseek_v3"), "sp_auto"), build(family_config("deepseek_v3"))
    for one in (model, plain):
        one.model.layers[1].self_attn.kv_b_proj.requires_grad_(not frozen)
    train(sp_train.parallelize(model), plain, stage)


@pytest.mark.slow
@pytest.mark.parametrize(("stage", "tiled", "frozen"), [(2, True, False), (3, False, True), (3, True, False)])
def test_two_groups_under_zero(ranks, stage, tiled, frozen):
    ranks(4, under_zero, stage, tiled, frozen)
