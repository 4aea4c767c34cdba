"""Hybrids with delta rules, Mamba-2 and short convolutions, against the unpatched model in one process."""

import copy
import sys
from functools import partial
from unittest import mock

import peft
import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

import sp_train
from sp_train.batch import lookback
from sp_train.models.parallelize import refuse_unsharded_parts
from sp_train.models.parts import find_parts
from tests.families.configs import HYBRIDS, family_config, slow, with_long_memory
from tests.generation.checks import check_greedy, prompts
from tests.support.parity import (
    assert_same_step,
    build,
    check_cases,
    model_pair,
    rotating,
    text_batch,
    text_cases,
)


def some_cases(*names):
    return {name: case for name, case in text_cases().items() if name in names}


def pair(attention, model_type="qwen3_5_text", settings=None, **overrides):
    return model_pair(family_config(model_type, **overrides), attention, with_long_memory, **settings or {})


def some(model_type, attention, *names):
    check_cases(*pair(attention, model_type), some_cases(*names))


@pytest.mark.parametrize(("model_type", "attention"), rotating(HYBRIDS))
def test_padding_and_packing(ranks, model_type, attention):
    ranks(2, some, model_type, attention, "holes", "packed and padded")


def with_lora(model, targets):
    torch.manual_seed(1)
    return peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules=targets, init_lora_weights=False))


def checkpointed_and_with_lora(model_type, attention):
    model, plain = pair(attention, model_type)
    model.activation_checkpointing_enable()
    check_cases(model, plain, some_cases("one row", "left padding", "holes", "two tokens", "packed by cu_seq_lens_q"))
    targets = ["in_proj", "in_proj_qkv", "in_proj_qkvz", "q_proj"]
    check_cases(with_lora(model, targets), with_lora(plain, targets), some_cases("right padding", "packed"))


@pytest.mark.slow
@pytest.mark.parametrize(("model_type", "attention"), rotating(["qwen3_5_text", "nemotron_h", "kimi_linear", "lfm2"]))
def test_three_ranks_with_checkpointing_and_lora(ranks, model_type, attention):
    """One family for each mechanism. tests/hybrids/test_trees.py draws all of them."""
    ranks(3, checkpointed_and_with_lora, model_type, attention)


def head_counts(model_type, overrides, settings):
    model, plain = pair("sp_ring", model_type, settings, **overrides)
    check_cases(model, plain, some_cases("one row", "holes", "two tokens", "packed and padded"))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model_type", "overrides", "settings"),
    [
        ("qwen3_5_text", {"linear_num_key_heads": 2, "linear_num_value_heads": 10}, {"head_degree": 2}),
        ("kimi_linear", {"linear_num_heads": 2}, {}),  # each head is cut in two
        ("nemotron_h", {"mamba_num_heads": 3, "n_groups": 3}, {"head_degree": 2}),  # one rank gets none
    ],
)
def test_heads_that_four_ranks_cannot_share_evenly(ranks, model_type, overrides, settings):
    ranks(4, head_counts, model_type, overrides, settings)


def checkpointed(reentrant, lean):
    config = family_config("qwen3_next")
    sp_train.enable()
    model, plain = with_long_memory(build(config, "sp_allgather")), with_long_memory(build(config))
    with mock.patch.dict("sp_train.models.adapters._registered"):
        if not lean:
            sp_train.register_adapter("qwen3_next", sp_train.Adapter())
        model = copy.deepcopy(sp_train.parallelize(model))
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    check_cases(model, plain, some_cases("holes", "packed"))
    first, second = text_batch([13, 8]), text_batch([22], seed=1)
    loss = model(**first).loss + 2 * model(**second).loss
    assert_same_step(loss, model, plain(**first).loss + 2 * plain(**second).loss, plain)


@pytest.mark.parametrize(("reentrant", "lean"), [(True, True), slow(False, False)])
def test_checkpointing(ranks, reentrant, lean):
    ranks(2, checkpointed, reentrant, lean)


def lora_and_compile():
    model, plain = (with_lora(one, ["in_proj_qkv", "q_proj"]) for one in pair("sp_ulysses"))
    model.base_model.model.model.layers[0].compile(backend="eager", dynamic=True)
    check_cases(model, plain, some_cases("packed"))
    torch._dynamo.reset()


@pytest.mark.slow
def test_lora_and_a_compiled_layer(ranks):
    ranks(2, lora_and_compile)


def short_documents():
    model, plain = pair("sp_ring", "qwen3_5_text")
    source, lengths = sys.modules[type(model).__module__], [2, 3, 8, 9] * 100
    rows, own = text_batch(lengths), source.torch_chunk_gated_delta_rule
    real = rows["attention_mask"].bool()
    batch = {key: rows[key][real][None] for key in ("input_ids", "labels")}
    batch["position_ids"] = torch.cat([torch.arange(length) for length in lengths])[None]
    with (
        mock.patch.object(source, "torch_chunk_gated_delta_rule", wraps=own) as rule,
        mock.patch.object(lookback, "plan_route", wraps=lookback.plan_route) as plan_route,
    ):
        model(**text_batch([2]))  # the first call after a patch also tries the layers
        rule.reset_mock(), plan_route.reset_mock()
        loss = model(**batch).loss
    with mock.patch.object(source, "torch_chunk_gated_delta_rule", partial(own, chunk_size=9)):
        assert_same_step(loss, model, plain(**rows).loss, plain)
    batches = [(*call.args[0].shape[:2], call.kwargs["chunk_size"]) for call in rule.call_args_list[1:4]]
    return rule.call_count, batches, plan_route.call_count


@pytest.mark.slow
def test_four_hundred_documents_take_a_few_calls_and_one_route(ranks):
    # In each of two layers, the first call learns that there is no fast kernel.
    assert ranks(2, short_documents) == [(8, [(100, 2, 2), (100, 3, 3), (200, 9, 9)], 1)] * 2


def biased(model_type, overrides):
    model, plain = pair("sp_ulysses", model_type, **overrides)
    check_cases(model, plain, some_cases("left padding", "holes", "packed"))
    check_greedy(model.eval(), plain.eval(), prompts()["left padding"], chunks=(6,))


@pytest.mark.parametrize(
    ("model_type", "overrides"), [("lfm2", {"conv_bias": True}), slow("granitemoehybrid", {"mamba_proj_bias": True})]
)
def test_a_bias_carries_the_padding_on_the_left_into_the_state(ranks, model_type, overrides):
    ranks(2, biased, model_type, overrides)


def cache_of_two_kinds():
    model, plain = (one.eval() for one in pair("sp_ring", "falcon_h1"))
    batch = prompts()["left padding"]
    with pytest.raises(sp_train.UnsupportedModelError, match=r"LinearAttentionAndFullAttentionLayer.*use_cache=False"):
        model.generate(**batch, max_new_tokens=2)
    check_greedy(model, plain, batch, use_cache=False, max_new_tokens=2, min_new_tokens=2)


def test_falcon_h1_generates_without_a_cache_only(ranks):
    ranks(2, cache_of_two_kinds)


@pytest.mark.parametrize(
    ("model_type", "named"), [("jamba", "JambaMambaMixer"), ("zamba", "ZambaMambaMixer"), ("zaya", "conv_qk_depthwise")]
)
def test_any_other_scan_or_convolution_is_refused_whatever_the_adapter(model_type, named):
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type))
    with pytest.raises(sp_train.UnsupportedModelError, match=rf"{named}.* mixes tokens outside attention"):
        refuse_unsharded_parts(find_parts(model), sp_train.Adapter(lean=True))
