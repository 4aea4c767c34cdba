"""Masks of several terms, prefix trees and Gemma's images: exact on real ranks, and few calls at full size."""

from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist

from sp_train.comm.groups import Group
from sp_train.kernels import Scores
from sp_train.layout.cost import ACCELERATOR, Workload, rank_layouts
from sp_train.layout.mask import Mask
from sp_train.layout.placement import Layout, place
from sp_train.layout.plan import make_plan
from sp_train.layout.ranges import Ranges, banded
from sp_train.strategies import decoding
from sp_train.strategies.decoding import decode, plan_decoding
from sp_train.strategies.function import attend
from tests.layout.test_masks import dense
from tests.layout.test_plans import work_of
from tests.support.dense import dense_attention

LAYOUTS = [Layout(8, 1), Layout(1, 8, "allgather"), Layout(1, 8, "ring"), Layout(2, 4, "ring")]


def branches(prefix, lengths):
    """A shared prefix, and branches that each see it whole and themselves causally."""
    cu = torch.tensor([0, prefix, *lengths]).cumsum(0)
    token = torch.arange(int(cu[-1]))
    return Mask((banded(cu, cu, None, 0), Ranges(token * 0, (token >= prefix) * prefix)))


def pages(count, image, text, window=None):
    """Gemma3's mask on `count` times some text and an image, and the mask of as much text alone."""
    tokens = count * (text + image) + text
    causal, token = banded([0, tokens], [0, tokens], window, 0), torch.arange(tokens)
    in_page = token % (text + image)
    return Ranges(causal.lo, torch.where(in_page < text, causal.hi, token - in_page + text + image)), causal


def calls_of(plan):
    return [call for block in plan.blocks for call in block.calls]


@pytest.mark.parametrize("window", [None, 1023])
@pytest.mark.parametrize("layout", LAYOUTS, ids=str)
def test_480_images_take_at_most_twice_the_calls_of_text(layout, window):
    images, text = pages(480, 256, 7, window)
    placement = place(text.work, layout)
    for rank in (0, 3, 7):
        plan, text_plan = (make_plan(mask, placement, placement, layout, rank) for mask in (images, text))
        assert work_of(plan) == images.work[plan.shard_queries].sum()
        assert len(calls_of(plan)) <= 2 * len(calls_of(text_plan))
        rows, text_rows = (sum(len(c.queries) + len(c.keys) for c in calls_of(each)) for each in (plan, text_plan))
        assert rows <= 2.1 * text_rows


def test_a_shared_prefix_is_one_call_for_all_branches_and_travels_once():
    mask, layout = branches(4096, [100] * 256), Layout(1, 4, "allgather")
    placement = place(mask.work, layout)
    for rank in range(4):
        plan = make_plan(mask, placement, placement, layout, rank)
        (fetch,) = plan.fetches
        assert len(fetch.block.keys.unique()) == len(fetch.block.keys)
        assert sum(call.segments.max_k > 100 and call.segments.right is None for call in plan.local.calls) <= 1
        assert work_of(plan) == mask.work[plan.shard_queries].sum()
    (ring,) = rank_layouts(Workload([(mask, 1.0)], 32, 8, 128, 2, [0] * 4, ACCELERATOR), "ring")
    assert ring.imbalance < 1.05


def match_dense_attention():
    group, scores = Group.of(dist.group.WORLD), Scores(0.4)
    for mask in (branches(21, [9, 1, 14, 5]), pages(4, 9, 3)[0], pages(4, 9, 3, window=10)[0]):
        tokens = len(mask)
        q, k, v, dout = (torch.randn(tokens, heads, 8, dtype=torch.float64) for heads in (4, 2, 2, 4))
        inputs = [x.requires_grad_() for x in (q, k, v)]
        out = dense_attention(*inputs, dense(mask, tokens), scores.scale)[0]
        expected = out, *torch.autograd.grad(out, inputs, dout)
        for layout in (Layout(2, 1), Layout(1, 2, "ring"), Layout(1, 2, "allgather", 2)):
            placement = place(mask.work, layout)
            own, plan = placement.owned[group.rank], make_plan(mask, placement, placement, layout, group.rank)
            local = [x[own] for x in inputs]
            got = attend(*local, plan, group, scores)
            torch.testing.assert_close((got, *torch.autograd.grad(got, local, dout[own])), [x[own] for x in expected])
        shuffled = own.roll(-5)  # two blocks, as when keys have come after the prompt
        with patch.object(decoding, "FEW_KEYS", 0):
            decoded = decode(q, k[shuffled], v[shuffled], plan_decoding(mask, shuffled), group, scores)
        torch.testing.assert_close(decoded, out.detach())


def test_every_strategy_and_decoding_match_dense_attention(ranks):
    ranks(2, match_dense_attention)
