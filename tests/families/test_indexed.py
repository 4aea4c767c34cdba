"""Attention with an indexer, and Llama 4's scaled queries, at lengths past the budget and the scale's step."""

import peft
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import sp_train
from sp_train.kernels import Scores
from sp_train.kernels.indexed import indexed_attention
from tests.families.configs import INDEXED, family_config, with_long_memory
from tests.families.test_engines import train
from tests.generation.checks import check_prompts, eval_pair, prompt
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
from tests.support.training import fresh_engines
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
@pytest.mark.parametrize(("model_type", "attention"), rotating(reversed(INDEXED)))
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


def zero3(model_type):
    fresh_engines()
    sp_train.enable(size=2, tile_tokens=3)
    overrides = NGRAMS if model_type == "qwen4_moe_text" else {}
    model, plain = (with_ngrams(build(family_config(model_type, **overrides), name)) for name in ("sp_auto", "eager"))
    train(sp_train.parallelize(model), plain, 3)


@SLOW
@pytest.mark.parametrize("model_type", ["qwen4_moe_text", "glm_moe_dsa"])
def test_two_groups_under_zero3(ranks, model_type):
    ranks(4, zero3, model_type)


def generation():
    model, plain = eval_pair(family_config("qwen4_text"), "sp_ring", prepare=with_long_memory)
    with pytest.raises(sp_train.UnsupportedModelError, match=r"Compressed.*use_cache=False"):
        model.generate(**prompt([15]), max_new_tokens=2)
    got, wanted = (one.generate(**prompt([15, 11]), max_new_tokens=3, use_cache=False) for one in (model, plain))
    assert torch.equal(got, wanted)


def test_generation_needs_use_cache_off_and_says_so(ranks):
    ranks(2, generation)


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


@pytest.mark.parametrize("options", [{}, {"softcap": 2.0}, {"deterministic": True}])
def test_the_kernel_against_dense_attention(options):
    q, k, v = (torch.randn(9, heads, 4, dtype=torch.float64, requires_grad=True) for heads in (6, 2, 2))
    sinks = torch.randn(6, dtype=torch.float64, requires_grad=True)
    indices = torch.rand(9, 9).argsort(1)[:, :4].masked_fill(torch.arange(4) > torch.arange(9)[:, None], -1)
    seen = (indices[:, :, None] == torch.arange(9)).any(1)
    logits = torch.einsum("qhd,khd->hqk", q, k.repeat_interleave(3, 1)) * 0.5
    logits = 2 * (logits / 2).tanh() if "softcap" in options else logits
    weights = torch.cat([logits.masked_fill(~seen, -torch.inf), sinks[:, None, None].expand(6, 9, 1)], 2).softmax(2)
    wanted = torch.einsum("hqk,khd->qhd", weights[..., :9], v.repeat_interleave(3, 1))
    got = indexed_attention(q, k, v, indices, Scores(0.5, **options), sinks, tile_values=70)
    torch.testing.assert_close(got, wanted)
    torch.testing.assert_close(*(torch.autograd.grad(out.sin().sum(), (q, k, v, sinks)) for out in (got, wanted)))


def test_the_kernels_backward_replays_its_dropout():
    q, k = (torch.randn(5, heads, 3, dtype=torch.float64, requires_grad=True) for heads in (2, 1))
    indices = torch.rand(5, 5).argsort(1)[:, :3]

    def attend(q, k, dropout=0.4):
        return indexed_attention(q, k, None, indices, Scores(1.0, dropout=dropout, seed=3), None, tile_values=20)

    assert torch.autograd.gradcheck(attend, (q, k)) and not torch.allclose(attend(q, k), attend(q, k, 0.0))


LLAMA4 = {"intermediate_size_mlp": 16, "num_local_experts": 3, "no_rope_layers": [1, 0], "attn_scale": 1.0}
LLAMA4 |= {"attention_chunk_size": 8, "floor_scale": 4}


def llama4(attention):
    model, plain = model_pair(text_config("llama4_text", **LLAMA4), attention)
    model.activation_checkpointing_enable()
    check_cases(model, plain, {name: text_cases()[name] for name in ("left padding", "packed", "two tokens")})
    alike = rows(branching()[0], "left")  # equal positions in unequal columns, and so with unequal scales
    assert_same_step(model(**alike).loss, model, plain(**alike).loss, plain)
    check_prompts(model.eval(), plain.eval(), chunks=(6,))


@pytest.mark.parametrize(("world", "attention"), [(2, "sp_ring"), pytest.param(3, "sp_ulysses", marks=SLOW)])
def test_llama4(ranks, world, attention):
    ranks(world, llama4, attention)


NGRAMS = {
    "ple_layer_ids": [1],
    "ple_embed_dim": 8,
    "heads_per_ngram": 2,
    "ngram_vocab_size_base": 50,
    "eos_token_id": 7,
}


def with_ngrams(model):
    for name, weight in with_long_memory(model).named_parameters():
        if ".ple." in name and weight.ndim > 1:  # the convolution starts at zero
            torch.nn.init.normal_(weight, std=0.2, generator=torch.Generator().manual_seed(0))
    return model


def ngrams(attention, checkpointed):
    model, plain = model_pair(family_config("qwen4_moe_text", **NGRAMS), attention, with_ngrams)
    if checkpointed:
        model.activation_checkpointing_enable()
    check_cases(model, plain, text_cases())


@pytest.mark.parametrize(("world", "attention"), [(2, "sp_ring"), pytest.param(3, "sp_ulysses", marks=SLOW)])
def test_qwen4s_ngram_embedding(ranks, world, attention):
    ranks(world, ngrams, attention, world == 3)
