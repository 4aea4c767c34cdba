"""Greedy generation of text models, against the unpatched model in one process."""

import pytest

from tests.families.configs import family_config, with_long_memory
from tests.generation.checks import check_greedy, check_prompts, eval_pair, prompt, prompts
from tests.support.npu import emulated_npu, fetch_wheel
from tests.support.parity import text_config

WINDOWED = {"use_sliding_window": True, "sliding_window": 6, "max_window_layers": 1}


def greedy(model_type, attention, overrides, **settings):
    check_prompts(*eval_pair(text_config(model_type, **overrides), attention, **settings))


@pytest.mark.parametrize(
    ("world", "attention", "settings"),
    [
        (1, "sp_auto", {}),
        (2, "sp_ulysses", {}),
        (2, "sp_allgather", {}),
        (3, "sp_ring", {}),
        (4, "sp_ring", {"head_degree": 2, "head_chunks": 2}),
    ],
)
def test_every_layout_with_full_and_sliding_layers(ranks, world, attention, settings):
    ranks(world, greedy, "qwen2", attention, WINDOWED, **settings)


EXPERTS = {"num_local_experts": 3, "num_experts_per_tok": 2}
CHUNKED = EXPERTS | {"attention_chunk_size": 6, "attn_temperature_tuning": False, "intermediate_size_mlp": 8}
LATENT = {"num_key_value_heads": 6, "head_dim": 4, "first_k_dense_replace": 2, "q_lora_rank": 8, "kv_lora_rank": 8}
LATENT |= {"qk_rope_head_dim": 4, "qk_nope_head_dim": 6, "v_head_dim": 5}


def long_rotary(threshold):
    rope = {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [5.0] * 4}
    lengths = {"original_max_position_embeddings": threshold}
    return {"hidden_size": 48, "max_position_embeddings": 64, "rope_parameters": rope | lengths, **lengths}


FAMILIES = {
    "rotary scaling by the whole prompt's length": ("llama", long_rotary(16)),
    "learned positions, the general way": ("gpt2", {"num_key_value_heads": 6}),
    "soft-capping": ("gemma2", {"sliding_window": 5, "attn_logit_softcapping": 0.3, "query_pre_attn_scalar": 1}),
    "sinks": ("gpt_oss", EXPERTS | {"sliding_window": 5}),
    "chunked attention": ("llama4_text", CHUNKED),
    "latent attention": ("deepseek_v3", LATENT),
    "a cache that is made anew midway": ("phi3", long_rotary(22)),
}


def family(name):
    model_type, overrides = FAMILIES[name]
    model, plain = eval_pair(text_config(model_type, **overrides), "sp_ring")
    check_greedy(model, plain, prompt([4, 19]), (None, 9))


@pytest.mark.parametrize("name", FAMILIES)
def test_families(ranks, name):
    ranks(2, family, name)


def hybrid(model_type, attention, overrides, names):
    model, plain = eval_pair(family_config(model_type, **overrides), attention, prepare=with_long_memory)
    for name in names:
        check_greedy(model, plain, prompts()[name], (None, 5), name)


@pytest.mark.parametrize(
    ("world", "model_type", "attention", "overrides", "names"),
    [
        (2, "qwen3_5_text", "sp_ring", {}, ["left padding", "holes", "one token"]),
        (4, "qwen3_next", "sp_ulysses", {"linear_num_key_heads": 1, "linear_num_value_heads": 2}, ["left padding"]),
    ],
)
def test_delta_net_hybrids(ranks, world, model_type, attention, overrides, names):
    ranks(world, hybrid, model_type, attention, overrides, names)


def on_the_emulator():
    model, plain = eval_pair(text_config("qwen2", **WINDOWED), "sp_ring", kernel="ascend", decode_by_rows=False)
    with emulated_npu() as npu:
        check_greedy(model, plain, prompt([1, 19]), (8,))
        npu.calls.clear()
        model.generate(**prompt([1]), max_new_tokens=1)
        in_prefill = npu.calls.count("npu_attention_update")
        model.generate(**prompt([1]), max_new_tokens=2)
    assert npu.calls.count("npu_attention_update") - 2 * in_prefill == 2  # the step's merge, in each layer


@pytest.mark.ascend
def test_ascend_kernel(ranks):
    fetch_wheel()
    ranks(2, on_the_emulator)
