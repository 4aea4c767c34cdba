"""Attention with an indexer, and Llama 4's scaled queries, at lengths past the budget and the scale's step."""

import peft
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from tests.families.configs import INDEXED, family_config, with_long_memory
from tests.generation.checks import check_prompts
from tests.hybrids.models import config_of, hybrid_pair, with_ngrams
from tests.support.parity import (
    assert_same_step,
    check_cases,
    model_pair,
    rotating,
    text_batch,
    text_cases,
    text_config,
)
from tests.support.trees import branching, rows

SLOW = pytest.mark.slow


def parity(model_type, attention, names, checkpointed):
    model, plain = model_pair(family_config(model_type), attention, with_long_memory, tile_tokens=5)
    if checkpointed:
        model.activation_checkpointing_enable()
    check_cases(model, plain, {name: text_cases()[name] for name in names}, model_type)


@pytest.mark.parametrize(("model_type", "attention"), rotating(INDEXED))
def test_two_ranks(ranks, model_type, attention):
    ranks(2, parity, model_type, attention, ["left padding", "holes", "packed and padded"], False)


@SLOW
@pytest.mark.parametrize(("model_type", "attention"), rotating(["qwen4_text", "glm_moe_dsa"]))
def test_three_ranks_with_checkpointing(ranks, model_type, attention):
    ranks(3, parity, model_type, attention, ["one row", "packed", "two tokens"], True)


def with_lora(model):
    targets = ["kv_b_proj", "q_b_proj", "o_proj"]
    model = peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules=targets, lora_bias=True))
    for name, parameter in model.named_parameters():
        if "lora_B" in name:
            torch.nn.init.normal_(parameter, std=0.1)
    return model


def lora():
    check_cases(*model_pair(family_config("deepseek_v32"), "sp_ring", with_lora), {"packed": text_cases()["packed"]})


def test_lora_on_the_latents_expansion(ranks):
    ranks(2, lora)


class Counter(TorchDispatchMode):
    """The largest tensor that is made, and the multiplications of attention's own batched products."""

    largest = products = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        self.largest = max([self.largest, *(x.numel() for x in tree_leaves(result) if isinstance(x, torch.Tensor))])
        if func is torch.ops.aten.bmm.default and args[0].shape[1] == 6:  # the attention heads; the indexer has 2
            self.products += result.numel() * args[0].shape[2]
        return result


def counted(tokens):
    config = family_config("deepseek_v32", num_hidden_layers=1, index_n_heads=2, index_head_dim=4, index_topk=16)
    model, _ = model_pair(config, "sp_auto")
    with Counter() as counter:
        model(**text_batch([tokens])).loss.backward()
    return counter.largest, counter.products


@SLOW
def test_at_32k_tokens_nothing_is_tokens_by_tokens_and_attention_grows_with_the_budget(ranks):
    (_, short), (largest, long) = (ranks(2, counted, tokens)[0] for tokens in (2**11, 2**15))
    assert largest <= 2**22 < (2**15) ** 2 / 100
    assert long == 16 * short > 0


LLAMA4 = {"intermediate_size_mlp": 16, "num_local_experts": 3, "no_rope_layers": [1, 0], "attn_scale": 1.0}
LLAMA4 |= {"attention_chunk_size": 8, "floor_scale": 4}


def llama4():
    model, plain = model_pair(text_config("llama4_text", **LLAMA4), "sp_ring")
    model.activation_checkpointing_enable()
    check_cases(model, plain, {name: text_cases()[name] for name in ("left padding", "packed", "two tokens")})
    alike = rows(branching()[0], "left")  # equal positions in unequal columns, and so with unequal scales
    assert_same_step(model(**alike).loss, model, plain(**alike).loss, plain)
    check_prompts(model.eval(), plain.eval(), chunks=(6,))


def test_llama4(ranks):
    ranks(2, llama4)


def ngrams():
    check_cases(*hybrid_pair("n-grams"), text_cases())


def test_qwen4s_ngram_embedding(ranks):
    ranks(2, ngrams)


def with_an_idle_rank(config):
    model, plain = model_pair(config, "sp_ulysses", with_ngrams)
    model.activation_checkpointing_enable()
    check_cases(model, plain, {name: text_cases()[name] for name in ("two tokens", "holes")})


@SLOW
@pytest.mark.parametrize(
    "config", [text_config("llama4_text", **LLAMA4), config_of("n-grams")], ids=["llama4", "ngrams"]
)
def test_three_ranks_of_which_one_may_have_no_token(ranks, config):
    ranks(3, with_an_idle_rank, config)
