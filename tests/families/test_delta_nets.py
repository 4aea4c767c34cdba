"""Gated delta-net hybrids, against the unpatched model in one process."""

import copy
import dataclasses
import sys
from itertools import pairwise
from types import MethodType
from unittest import mock

import peft
import pytest
import torch
from transformers import AutoModelForCausalLM

import sp_train
from sp_train.models.context import Prefill, ShardedMask, activate
from sp_train.models.forward import begin
from sp_train.models.sharding import sharding_of
from tests.families.configs import HYBRIDS, family_config, with_long_memory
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


def every_case(model_type, attention):
    check_cases(*pair(attention, model_type), text_cases())


@pytest.mark.parametrize(("model_type", "attention"), rotating(HYBRIDS))
def test_padding_and_packing(ranks, model_type, attention):
    ranks(2, every_case, model_type, attention)


def head_counts(key_heads, value_heads, settings):
    model, plain = pair(
        "sp_ring", settings=settings, linear_num_key_heads=key_heads, linear_num_value_heads=value_heads
    )
    check_cases(model, plain, some_cases("one row", "holes", "two tokens", "packed and padded"))


@pytest.mark.parametrize(
    ("key_heads", "value_heads", "settings"), [(2, 10, {"head_degree": 2}), (1, 2, {}), (3, 3, {"head_degree": 2})]
)
def test_heads_that_four_ranks_cannot_share_evenly(ranks, key_heads, value_heads, settings):
    ranks(4, head_counts, key_heads, value_heads, settings)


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


@pytest.mark.parametrize(("reentrant", "lean"), [(False, True), (True, True), (False, False)])
def test_checkpointing(ranks, reentrant, lean):
    ranks(2, checkpointed, reentrant, lean)


def lora_and_compile():
    def with_lora(model):
        torch.manual_seed(1)
        config = peft.LoraConfig(r=2, target_modules=["in_proj_qkv", "q_proj"], init_lora_weights=False)
        return peft.get_peft_model(model, config)

    model, plain = map(with_lora, pair("sp_ulysses"))
    model.base_model.model.model.layers[0].compile(backend="eager", dynamic=True)
    check_cases(model, plain, some_cases("packed"))
    torch._dynamo.reset()


def test_lora_and_a_compiled_layer(ranks):
    ranks(2, lora_and_compile)


def packing_kernel():
    """In the place of flash-linear-attention, which needs an accelerator: a rule that takes `cu_seqlens`."""
    model, plain = pair("sp_ring")
    source, calls = sys.modules[type(model).__module__], []
    own = source.torch_chunk_gated_delta_rule

    def fast(q, k, v, g, beta, cu_seqlens=None, **options):
        if cu_seqlens is None:
            return own(q, k, v, g=g, beta=beta, **options)
        calls.append((tuple(v.shape[:3]), cu_seqlens.tolist()))
        parts = ([x[:, start:end] for x in (q, k, v, g, beta)] for start, end in pairwise(cu_seqlens))
        return torch.cat([own(*part, **options)[0] for part in parts], 1), None

    with mock.patch.object(source, "torch_chunk_gated_delta_rule", fast):
        check_cases(model, plain, some_cases("packed"))
    return calls


def test_the_models_own_kernel_gets_all_documents_at_once_and_a_share_of_the_heads(ranks):
    assert ranks(2, packing_kernel) == [[((1, 62, 3), [0, 19, 20, 22, 55, 62])] * 2] * 2


def carried_state():
    model, plain = pair("sp_ring", layer_types=["linear_attention"] * 3)
    batch, outputs = text_batch([23, 12], side="left"), []
    del batch["labels"]
    mode = Prefill(lambda context, *_: ShardedMask(context, None), carried={})
    with torch.no_grad():
        for start, end in pairwise([0, 9, 20, 21, 23]):
            chunk = {name: value[:, start:end] for name, value in batch.items()}
            context = dataclasses.replace(begin(sharding_of(model), model, chunk), mode=mode)
            with activate(context):
                outputs.append(model(**chunk).logits)
        real = batch["attention_mask"].bool()
        torch.testing.assert_close(torch.cat(outputs, 1)[real], plain(**batch, use_cache=False).logits[real])


def test_states_carry_from_call_to_call(ranks):
    ranks(4, carried_state)


def loaded(folder):
    """`from_pretrained` switches hub kernels on, and then each `train()` and `eval()` sets the mixers' forward anew."""
    sp_train.enable()
    plain, model = (AutoModelForCausalLM.from_pretrained(folder, attn_implementation=a) for a in ("sdpa", "sp_ring"))
    assert model.use_kernels
    check_cases(sp_train.parallelize(model).train(), plain.train(), some_cases("one row", "packed"))

    calls = []

    def from_the_hub(self, q, k, v, **options):
        calls.append(v.shape[1:3])
        return type(self).forward(self, q, k, v, **options)

    rule = model.model.layers[0].linear_attn._kernel_funcs["chunk_gated_delta_rule"]
    rule.forward = MethodType(from_the_hub, rule)
    model(**text_batch([30]))
    return calls


def test_hub_kernels_leave_a_mixer_sharded_and_serve_it(ranks, tmp_path):
    with_long_memory(build(family_config("qwen3_5_text"))).save_pretrained(tmp_path)
    assert ranks(2, loaded, tmp_path) == [[(30, 3)]] * 2
