"""The calls that the fast kernels get. They need an accelerator, so stand-ins enforce their contracts and limits."""

import sys
from itertools import pairwise
from types import MethodType
from unittest import mock

import pytest
import torch
from transformers import AutoModelForCausalLM

import sp_train
from sp_train.models.mixers import limits
from tests.families.configs import family_config, slow, with_long_memory
from tests.hybrids.models import hybrid_pair
from tests.support.parity import assert_same_step, build, check_cases, packed, plain_loss, text_batch, text_cases
from tests.support.trees import branching, rows


def like_fla(source, calls):
    """One row with `cu_seqlens`, and a state for each segment."""
    own = source.torch_chunk_gated_delta_rule

    def rule(q, k, v, g, beta, initial_state, cu_seqlens=None, cu_seqlens_cpu=None, **options):
        edges = [0, q.shape[1]] if cu_seqlens is None else cu_seqlens_cpu.tolist()
        assert len(q) == 1 and edges[-1] == q.shape[1] and "chunk_size" not in options
        states = [None] * (len(edges) - 1) if initial_state is None else initial_state.split(1)
        calls.append((v.shape[2], sorted(end - start for start, end in pairwise(edges))))
        results = [
            own(*(x[:, start:end] for x in (q, k, v, g, beta)), initial_state=state, **options)
            for (start, end), state in zip(pairwise(edges), states, strict=True)
        ]
        outputs, ends = zip(*results, strict=True)
        return torch.cat(outputs, 1), torch.cat(ends) if options["output_final_state"] else None

    return {"torch_chunk_gated_delta_rule": rule}


def like_mamba_ssm(source, calls):
    """`seq_idx` restarts the state within a row, but a row has one first state and one last."""
    own = source.mamba2_chunk_scan

    def scan(x, dt, a, b, c, chunk_size, seq_idx=None, **options):
        assert x.numel() <= limits.LARGEST_OFFSET and chunk_size == 8
        assert len(x) * -(-x.shape[1] // chunk_size) * b.shape[2] <= limits.LONGEST_GRID_AXIS
        lengths = [x.shape[1]] * len(x) if seq_idx is None else seq_idx[0].bincount().tolist()
        calls.append((x.shape[2], sorted(lengths)))
        if seq_idx is None:
            return own(x, dt, a, b, c, chunk_size, **options)
        assert seq_idx.dtype == torch.int32 and options["initial_states"] is None and len(x) == 1
        parts = zip(*(one.split(lengths, 1) for one in (x, dt, b, c)), strict=True)
        return torch.cat([own(x, dt, a, b, c, chunk_size, **options) for x, dt, b, c in parts], 1)

    # The fused kernel would see only one rank's tokens.
    return {"mamba2_chunk_scan": scan, "mamba2_split_conv1d_scan_combined": mock.Mock(side_effect=AssertionError)}


def like_causal_conv1d(source, lengths):
    own = source.causal_conv1d_fn

    def convolve(x, *args, **kwargs):
        assert x.numel() <= limits.LARGEST_OFFSET
        lengths.append(x.shape[2])
        return own(x, *args, **kwargs)

    return {"causal_conv1d_fn": convolve}


def on_fast_kernels(variant, documents):
    """The calls of the first mixer's recurrence, each with its heads and segments, and of all convolutions."""
    model, plain = hybrid_pair(variant)
    source, calls, convolutions = sys.modules[type(model).__module__], [], []
    samples = [rows([ids]) for ids in documents]
    recurrence = like_fla if variant == "qwen3_5_text" else like_mamba_ssm
    with mock.patch.multiple(source, **recurrence(source, calls), **like_causal_conv1d(source, convolutions)):
        model(**text_batch([2]))  # the first call after a patch also tries the layers
        calls.clear(), convolutions.clear()
        loss = model(**packed(samples)).loss
    assert_same_step(loss, model, plain_loss(plain, samples), plain)
    return calls[: len(calls) // model.config.layer_types.count("linear_attention")], convolutions


def unrelated(*lengths):
    return [text_batch([length], seed=length)["input_ids"][0] for length in lengths]


@pytest.mark.parametrize("variant", ["qwen3_5_text", "granitemoehybrid"])
def test_all_documents_take_one_call_on_a_share_of_the_heads(ranks, variant):
    for calls, _ in ranks(2, on_fast_kernels, variant, unrelated(19, 1, 2, 33, 7)):
        assert calls == [(3, [1, 2, 7, 19, 33])]


def test_a_tree_takes_one_call_of_the_delta_rule_for_each_level(ranks):
    (calls, _), _ = ranks(2, on_fast_kernels, "qwen3_5_text", branching()[0])
    assert calls == [(3, [24]), (3, [17]), (3, [1, 3, 5, 7])]


def test_mambas_branches_are_rows_of_a_batch(ranks):
    (calls, _), _ = ranks(2, on_fast_kernels, "granitemoehybrid", branching(forks=(9, 8, 9), deeper=())[0])
    assert calls == [(3, [24]), (3, [9, 9, 9])]


def past_the_limits(variant, name, value):
    documents = [*unrelated(150, 3, 9), *branching(prefix=70)[0]]
    with mock.patch.object(limits, name, value):
        return on_fast_kernels(variant, documents)


@pytest.mark.parametrize(
    ("variant", "name", "value"),
    [
        ("granitemoehybrid", "LARGEST_OFFSET", 2000),
        slow("granitemoehybrid", "LONGEST_GRID_AXIS", 6),
        slow("qwen3_5_text", "LARGEST_OFFSET", 2000),
    ],
)
def test_calls_are_split_below_the_kernels_limits(ranks, variant, name, value):
    for calls, convolutions in ranks(2, past_the_limits, variant, name, value):
        assert max(sum(lengths) for _, lengths in calls) <= 64
        assert len(convolutions) > 2 or name == "LONGEST_GRID_AXIS"


@pytest.mark.parametrize(
    ("tokens", "heads", "groups"), [(2**21, 16, 1), (399_000, 21, 21)], ids=["2M tokens on 8 ranks", "size 6"]
)
def test_the_real_limits_at_lengths_that_reach_them(tokens, heads, groups):
    keys, values = (torch.empty(tokens, *size, device="meta") for size in ((groups, 128), (heads, 64)))
    chunks = limits.most_chunks([keys, values], keys, values, 128)
    assert tokens / 8 < chunks * 128 < tokens and chunks * 128 * heads * 64 < 2**31 and chunks * groups <= 65535


def from_the_hub(folder):
    """`from_pretrained` switches hub kernels on, and then each `train()` and `eval()` sets the mixers' forward anew."""
    sp_train.enable()
    plain, model = (AutoModelForCausalLM.from_pretrained(folder, attn_implementation=a) for a in ("sdpa", "sp_ring"))
    assert model.use_kernels
    sp_train.parallelize(model).train()
    served = []

    def kernel(self, *args, **kwargs):
        served.append(self.kernel_layer_name)
        return type(self).forward(self, *args, **kwargs)

    for function in model.model.layers[0].linear_attn._kernel_funcs.values():
        function.forward = MethodType(kernel, function)
    check_cases(model, plain.train(), {"one row": text_cases()["one row"]})
    return served


def test_hub_kernels_leave_a_mixer_sharded_and_serve_it(ranks, tmp_path):
    with_long_memory(build(family_config("qwen3_5_text"))).save_pretrained(tmp_path)
    served = ["causal_conv1d_forward", "causal_conv1d_fn", "chunk_gated_delta_rule"]
    assert ranks(2, from_the_hub, tmp_path) == [served] * 2
