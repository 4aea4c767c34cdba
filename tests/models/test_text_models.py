"""Loss and gradients of text models, against the unpatched model in one process."""

import copy

import peft
import pytest
import torch

import sp_train
from tests.support.parity import (
    assert_same_step,
    build,
    check_cases,
    model_pair,
    rotating,
    text_batch,
    text_cases,
    text_config,
)

CONFIGS = {
    "llama": {"tie_word_embeddings": True},
    "qwen2": {"use_sliding_window": True, "sliding_window": 6, "max_window_layers": 1},
    "qwen3": {"num_key_value_heads": 1},
    "mistral": {"sliding_window": 9},
}


def every_case(model_type, attention, **settings):
    check_cases(*model_pair(text_config(model_type, **CONFIGS[model_type]), attention, **settings), text_cases())


@pytest.mark.parametrize(("model_type", "attention"), rotating(CONFIGS))
def test_padding_packing_and_windows(ranks, model_type, attention):
    ranks(2, every_case, model_type, attention)


@pytest.mark.parametrize(
    ("attention", "settings"),
    [
        ("sp_auto", {}),
        ("sp_ulysses", {"head_chunks": 2}),
        ("sp_allgather", {"head_degree": 2, "head_chunks": 2}),
        ("sp_ring", {"sequence_degree": 2}),
        ("sp_ring", {"tile_tokens": 7, "tiled_mlp": True}),
    ],
)
def test_four_ranks(ranks, attention, settings):
    ranks(4, every_case, "qwen2", attention, **settings)


def test_one_rank(ranks):
    ranks(1, every_case, "qwen2", "sp_auto")


def after_the_embedding(model_type, attention, overrides):
    sp_train.register_adapter(model_type, sp_train.Adapter())
    check_cases(*model_pair(text_config(model_type, **overrides), attention, tile_tokens=7), text_cases())


@pytest.mark.parametrize(
    ("model_type", "attention", "overrides"),
    [
        ("gpt2", "sp_ring", {"attn_pdrop": 0.0, "embd_pdrop": 0.0, "resid_pdrop": 0.0, "num_key_value_heads": 6}),
        ("granite", "sp_ulysses", {"logits_scaling": 3.0, "embedding_multiplier": 2.0}),
        ("vaultgemma", "sp_allgather", {"final_logit_softcapping": 0.7, "sliding_window": 5}),
    ],
)
def test_sharding_after_the_embedding_with_the_models_own_logit_scaling(ranks, model_type, attention, overrides):
    ranks(4 if model_type == "gpt2" else 2, after_the_embedding, model_type, attention, overrides)


def checkpointed(attention, reentrant, settings):
    model, plain = model_pair(text_config("qwen2", **CONFIGS["qwen2"]), attention, tile_tokens=5, **settings)
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    check_cases(model, plain, {name: text_cases()[name] for name in ("holes", "two tokens", "packed and padded")})

    first, second = text_batch([13, 8]), text_batch([22], seed=1)  # each graph must keep its own plan and results
    loss = model(**first).loss + 2 * model(**second).loss
    assert_same_step(loss, model, plain(**first).loss + 2 * plain(**second).loss, plain)


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize(
    ("attention", "settings"),
    [("sp_ulysses", {}), ("sp_allgather", {"keep_attention": False}), ("sp_ring", {"offload_activations": True})],
)
def test_checkpointing(ranks, attention, reentrant, settings):
    ranks(2, checkpointed, attention, reentrant, settings)


def rotary_scaling(rope):
    config = text_config(max_position_embeddings=16, rope_parameters={"rope_theta": 100.0, **rope})
    model, plain = model_pair(config, "sp_ulysses")
    for length in (12, 26, 40, 12):  # at 26, only the last rank's positions pass the threshold
        batch = text_batch([length])
        assert_same_step(model(**batch).loss, model, plain(**batch).loss, plain, f"length {length}")


@pytest.mark.parametrize(
    "rope",
    [
        {"rope_type": "dynamic", "factor": 4.0},
        {
            "rope_type": "longrope",
            "short_factor": [1.0] * 4,
            "long_factor": [5.0] * 4,
            "original_max_position_embeddings": 16,
        },
    ],
    ids=["dynamic", "longrope"],
)
def test_length_dependent_rotary_scaling(ranks, rope):
    ranks(2, rotary_scaling, rope)


def with_lora(model):
    torch.manual_seed(1)
    config = peft.LoraConfig(
        r=2, lora_alpha=1, target_modules=["q_proj", "up_proj", "lm_head"], init_lora_weights=False
    )
    return peft.get_peft_model(model, config)


def lora(before):
    sp_train.enable(tile_tokens=4)
    model, plain = build(text_config(), "sp_auto"), with_lora(build(text_config()))
    model = sp_train.parallelize(with_lora(model)) if before else with_lora(sp_train.parallelize(model))
    model.gradient_checkpointing_enable()
    check_cases(model, plain, text_cases())


@pytest.mark.parametrize("before", [True, False])
def test_lora_before_or_after_parallelize(ranks, before):
    ranks(2, lora, before)


def copied_and_repeated():
    model, plain = model_pair(text_config(), "sp_ring", tile_tokens=4, tiled_mlp=True)
    assert sp_train.parallelize(model) is model
    assert model.state_dict().keys() == plain.state_dict().keys()
    twin = copy.deepcopy(model)
    torch.nn.init.zeros_(model.model.layers[0].mlp.up_proj.weight)
    torch.nn.init.zeros_(model.lm_head.weight)
    batch = text_batch([17, 9])
    assert_same_step(twin(**batch).loss, twin, plain(**batch).loss, plain)


def test_parallelizing_twice_is_harmless_and_a_deep_copy_is_its_own_model(ranks):
    ranks(2, copied_and_repeated)


def compiled_layers():
    model, plain = model_pair(text_config(), "sp_ulysses")
    for layer in model.model.layers:
        layer.compile(backend="aot_eager", dynamic=True)
    cases = text_cases()
    check_cases(model, plain, {name: cases[name] for name in ("left padding", "packed")})
    model.gradient_checkpointing_enable()
    check_cases(model, plain, {"packed": cases["packed"]})
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] > 0
    torch._dynamo.reset()


@pytest.mark.slow
def test_compiled_layers(ranks):
    ranks(2, compiled_layers)
