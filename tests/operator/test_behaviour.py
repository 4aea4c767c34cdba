"""What parity cannot show: precision, dropout, traffic and planning."""

import logging
from dataclasses import replace
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist
from torch.utils.checkpoint import checkpoint

import sp_train
from sp_train.batch import presharded
from sp_train.comm.groups import current_group
from sp_train.operator import function, shards
from tests.operator.cases import NAMES, Case, computed, even, expected
from tests.operator.parity import check_case
from tests.support.traffic import count_traffic

LAYOUTS = [{"strategy": name} for name in ("ulysses", "allgather", "ring")] + [{"strategy": "ring", "head_degree": 2}]


def check_heads(heads):
    sp_train.enable()
    check_case(even(dist.get_world_size(), 3, heads=heads, options={"causal": True}), strategies=["ulysses"])


@pytest.mark.parametrize(
    ("world", "heads"), [pytest.param(8, (28, 4), marks=pytest.mark.slow), (2, (9, 3)), (4, (3, 1))]
)
def test_ulysses_takes_any_heads(ranks, world, heads):
    ranks(world, check_heads, heads)


def check_bf16():
    sp_train.enable()
    case = even(dist.get_world_size(), 32, heads=(4, 2), dims=(64, 64), options={"causal": True})
    right, rows = expected(case, torch.bfloat16), case.columns(0, dist.get_rank())[2]
    results = [computed(case, torch.bfloat16, **layout) for layout in LAYOUTS]

    sp_train.enable(size=1)
    inputs, douts = case.tensors(torch.bfloat16)
    out = sp_train.attention(*(x.requires_grad_() for x in inputs[:3]), causal=True)
    grads = torch.autograd.grad(out, inputs[:3], torch.cat(douts, dim=1))
    for name, alone in zip(NAMES, (out[:, rows], *grads), strict=False):
        for layout, result in zip(LAYOUTS, results, strict=True):
            assert (result[name] - right[name]).norm() <= 2 * (alone - right[name]).norm(), (name, layout)


@pytest.mark.slow
def test_bf16_error_is_at_most_twice_that_of_one_process(ranks):
    ranks(8, check_bf16)


def check_dropout(layout, kv_sharded):
    """With equal scores and one-hot values, the output is the dropout mask."""
    sp_train.enable()
    world, rank, local, joint = dist.get_world_size(), dist.get_rank(), 16, 5
    keys = world * local + joint
    q, k = torch.zeros(1, joint + local, 4, 2, dtype=torch.float64), torch.zeros(1, keys, 4, 2, dtype=torch.float64)
    v = torch.eye(keys, dtype=torch.float64)[None, :, None].repeat(1, 1, 4, 1).requires_grad_()
    mine = slice(joint + rank * local, joint + (rank + 1) * local) if kv_sharded else slice(joint, None)

    def run(v):
        shared = q[:, :joint], k[:, :joint], v[:, :joint]
        options = {"joint": shared, "dropout": 0.25, "kv_sharded": kv_sharded, **layout}
        return sp_train.attention(q[:, joint:], k[:, mine], v[:, mine], **options)

    out = checkpoint(run, v, use_reentrant=False)
    kept = out.detach()[0] * keys * 0.75
    torch.testing.assert_close(kept, (kept > 0.5).double())
    everyone = sp_train.ops.gather_sequence(kept[None], dim=0).round()
    assert all(torch.equal(other[:joint], everyone[0, :joint]) for other in everyone)
    masks = torch.cat([everyone[0, :joint], *everyone[:, joint:]])  # [queries, heads, keys]
    assert abs(masks.mean() - 0.75) < 0.02
    # Ranks that repeated each other would show equal tiles.
    tiles = masks[joint:, :, joint:].reshape(world, local, 4, world, local).permute(0, 2, 3, 1, 4).flatten(0, 2)
    assert len(tiles.flatten(1).unique(dim=0)) == len(tiles)

    dout = torch.randn(world, *out.shape[1:], dtype=torch.float64)
    (dv,) = torch.autograd.grad(out, v, dout[rank : rank + 1])
    dist.all_reduce(dv)
    torch.testing.assert_close(dv[0], torch.einsum("rqhk,rqhd->khd", everyone, dout) / (keys * 0.75))
    assert not torch.equal(run(v), out)


@pytest.mark.parametrize(("layout", "kv_sharded"), [*((layout, True) for layout in LAYOUTS), ({}, False)], ids=str)
def test_dropout_is_independent_and_reused_in_backward(ranks, layout, kv_sharded):
    ranks(4, check_dropout, layout, kv_sharded)


def check_dropout_gradients():
    """Under a fixed seed the operator is a smooth function, so its gradient must predict a small step."""
    sp_train.enable()
    case = Case([5, 3], [5, 3], joint=(2, 2), sinks=True, options={"causal": True, "dropout": 0.3})
    (inputs, douts), (steps, _) = case.tensors(torch.float64), replace(case, seed=1).tensors(torch.float64)

    def loss(tensors, strategy):
        torch.manual_seed(dist.get_rank())
        return (case.call(dist.get_rank(), *tensors, strategy=strategy) * douts[dist.get_rank()]).sum()

    for strategy in ("ulysses", "ring"):
        grads = torch.autograd.grad(loss([x.requires_grad_() for x in inputs], strategy), inputs)
        ahead, behind = (loss([x + h * s for x, s in zip(inputs, steps, strict=True)], strategy) for h in (1e-6, -1e-6))
        slopes = torch.stack([sum((g * s).sum() for g, s in zip(grads, steps, strict=True)), (ahead - behind) / 2e-6])
        slopes = sp_train.ops.gather_sequence(slopes.detach()[None], dim=0).sum(0)
        torch.testing.assert_close(*slopes, rtol=1e-6, atol=1e-6)


def test_dropout_has_the_right_gradients(ranks):
    ranks(2, check_dropout_gradients)


def traffic_of(case, **options):
    inputs, _ = case.tensors(torch.float32)
    with count_traffic() as forward:
        out = case.call(dist.get_rank(), *(x.requires_grad_() for x in inputs), **options)
    with count_traffic() as backward:
        out.sum().backward()
    assert not backward.metadata
    return forward, backward


def check_counts():
    def counts(case, **options):
        forward, backward = traffic_of(case, **options)
        return len(forward.metadata), len(forward.data), len(backward.data)

    sp_train.enable()
    case, padded = even(4, 8, heads=(8, 8)), even(4, 8, heads=(8, 8), keep=torch.arange(32)[None] < 29)
    assert counts(case, strategy="ulysses") == (1, 2, 2)
    assert counts(case, strategy="ulysses", equal_lengths=True) == (0, 2, 2)
    assert counts(padded, strategy="ulysses") == (2, 2, 2)
    assert counts(padded, strategy="ulysses", equal_lengths=True) == (1, 2, 2)
    assert counts(replace(case, joint=(3, 3), sinks=True), strategy="ulysses") == (1, 2, 2)
    assert counts(case, strategy="allgather") == (1, 1, 2)
    assert counts(case, strategy="ring") == (1, 3, 6)
    whole_keys = Case([8, 3, 0, 1], [9], joint=(2, 2), keep=torch.arange(11)[None] < 9, options={"kv_sharded": False})
    assert counts(whole_keys) == (0, 0, 0)
    assert counts(whole_keys, causal=True) == (1, 0, 0)
    sp_train.enable(head_chunks=2)
    assert counts(case, strategy="ulysses") == (1, 4, 4)
    sp_train.enable(sequence_degree=2)
    assert counts(case, strategy="ring") == (1, 3, 4)


def test_collective_counts(ranks):
    ranks(4, check_counts)


def check_bytes():
    sp_train.enable()
    rank, case, key = dist.get_rank(), even(4, 8), 2 * 2 * 16 * 4  # bytes of one token's k and v
    for strategy in ("allgather", "ring"):

        def keys_received(case, strategy=strategy, **options):
            return traffic_of(case, strategy=strategy, **options)[0].received / key

        assert keys_received(case) == keys_received(replace(case, joint=(5, 5))) == 24
        assert keys_received(case, causal=True) == 8 * rank
        assert keys_received(case, causal=True, window=(3, None)) == 3 * (rank > 0)
        assert keys_received(case, cu_seqlens=[0, 8, 16, 32]) == 8 * (rank > 1)
        assert keys_received(replace(case, keep=torch.arange(32)[None] < 10)) == [2, 8, 0, 0][rank]
    halved = replace(case, keep=torch.arange(32)[None] % 2 == 0)
    assert 2 * traffic_of(halved, strategy="ulysses")[0].sent == traffic_of(case, strategy="ulysses")[0].sent


def test_unseen_padded_and_joint_keys_are_not_sent(ranks):
    ranks(4, check_bytes)


def check_planning():
    sp_train.enable()
    shards.plan_shards.cache_clear()
    presharded._announced.clear()
    case, logger = even(2, 8, keep=torch.arange(16)[None] > 2), logging.getLogger("sp_train")
    with (
        patch.object(presharded, "make_plan", wraps=presharded.make_plan) as plans,
        patch.object(logger, "info") as log,
    ):
        with torch.inference_mode():
            case.call(dist.get_rank(), *case.tensors(torch.float32)[0], cu_seqlens=torch.tensor([0, 5, 16]))
        for _ in range(3):
            traffic_of(case, cu_seqlens=torch.tensor([0, 5, 16]))
    assert plans.call_count == 1
    messages = [call.args[0] % call.args[1:] for call in log.call_args_list]
    assert sum("the next best prediction is" in message for message in messages) == (dist.get_rank() == 0)


def test_layers_share_one_plan_whose_choice_is_logged(ranks):
    ranks(2, check_planning)


def check_groups_and_autocast():
    sp_train.enable(size=2, deterministic=True)
    case = even(4, 3, options={"causal": True})
    check_case(replace(case, options={**case.options, "group": dist.group.WORLD}))
    q, k, v = torch.randn(3, 1, 4, 2, 8, requires_grad=True)
    with patch.object(function, "attend", wraps=function.attend) as spy, torch.autocast("cpu", torch.bfloat16):
        out = sp_train.attention(q, k, v.bfloat16())
    assert (out.dtype, spy.call_args.args[4], spy.call_args.args[5].deterministic) == (
        torch.bfloat16,
        current_group(),
        True,
    )


def test_groups_settings_and_autocast(ranks):
    ranks(4, check_groups_and_autocast)
