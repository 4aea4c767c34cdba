"""Placement, heads and plans: all work is done once, evenly, and nothing travels for nothing."""

import random
from itertools import product

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from sp_train.layout.heads import split_heads
from sp_train.layout.placement import Layout, place
from sp_train.layout.plan import UNUSED, make_plan
from sp_train.layout.ranges import banded
from tests.layout.test_masks import dense, masks, scores_computed, seeded

TOKENS = 128 * 1024
LENGTHS = {
    "one document": lambda rng, index: TOKENS,
    "log-normal": lambda rng, index: rng.lognormvariate(7, 2),
    "log-normal, short": lambda rng, index: rng.lognormvariate(6, 1.2),
    "Pareto": lambda rng, index: 100 * rng.paretovariate(0.9),
    "one long among short": lambda rng, index: 6000 if index == 20 else rng.randint(20, 200),
}


def causal_packing(kind, seed=0, tokens=TOKENS):
    rng, cu = random.Random(seed), [0]
    while cu[-1] < tokens:
        cu.append(min(cu[-1] + 1 + int(LENGTHS[kind](rng, len(cu))), tokens))
    return banded(cu, cu, None, 0)


def work_of(plan):
    """The scores that a plan's kernel calls compute, for one head."""
    calls = [call for block in plan.blocks for call in block.calls]
    return sum(int(banded(s.cu_q, s.cu_k, s.left, s.right).work.sum()) for s in (call.segments for call in calls))


@pytest.mark.slow
@pytest.mark.parametrize("kind", LENGTHS)
def test_the_busiest_rank_is_within_3_percent_of_the_mean(kind):
    """On every size from 2 to 64. The real plans confirm the sums: all of them at two sizes, the busiest at more."""
    for size in range(2, 65):
        mask, layout = causal_packing(kind, seed=size), Layout(1, size, "ring" if size % 2 else "allgather")
        placement = place(mask.work, layout)
        work = [int(mask.work[rows].sum()) for rows in placement.owned]
        assert sum(work) == mask.work.sum()
        assert max(work) <= 1.03 * sum(work) / size, size
        assert max(placement.counts) <= 1.03 * TOKENS / size, size
        checked = range(size) if size in (2, 7) else [work.index(max(work))] if size in (16, 33, 64) else []
        for rank in checked:
            assert work_of(make_plan(mask, placement, placement, layout, rank)) == work[rank]


def test_one_causal_document_is_placed_head_and_tail_and_a_window_contiguously():
    pieces = torch.arange(8000).chunk(8)
    zigzag = place(banded([0, 8000], [0, 8000], None, 0).work, Layout(1, 4))
    assert all(torch.equal(rows, torch.cat([pieces[r], pieces[7 - r]])) for r, rows in enumerate(zigzag.owned))
    contiguous = place(banded([0, 8000], [0, 8000], 16, 0).work, Layout(1, 4))
    assert torch.equal(torch.cat(contiguous.owned), torch.arange(8000))


@seeded
@given(
    masks(),
    st.integers(1, 2),
    st.integers(1, 4),
    st.sampled_from(["ring", "allgather"]),
    st.randoms(use_true_random=True),
)
def test_plans_compute_each_score_once_and_move_only_keys_that_are_seen(mask_and_keys, degree, shards, fetch, rng):
    (mask, keys), layout = mask_and_keys, Layout(degree, shards, fetch)
    q_places, k_places = place(mask.work, layout), place(torch.tensor([rng.random() for _ in range(keys)]), layout)
    plans = [make_plan(mask, q_places, k_places, layout, shard * degree) for shard in range(shards)]
    total = torch.zeros(len(mask), keys, dtype=torch.int64)
    for plan in plans:
        for block in plan.blocks:
            counts = scores_computed(block.calls, len(plan.shard_queries), len(block.keys))
            used = block.keys != UNUSED
            assert not counts[:, ~used].any()
            total[plan.shard_queries[:, None], block.keys[used]] += counts[:, used]
            assert block is plan.local or counts[:, used].any(0).all()
    assert torch.equal(total, dense(mask, keys).long())

    for steps in zip(*(plan.fetches for plan in plans), strict=True):
        sent = [plan.local.keys[step.send.index] for plan, step in zip(plans, steps, strict=True)]
        for reader, step in enumerate(steps):
            if step.distance:  # a ring holds one other shard's keys
                pieces = [sent[reader - step.distance]]
            elif step.split_sizes:
                pieces = [keys.split(other.split_sizes[0])[reader] for keys, other in zip(sent, steps, strict=True)]
                assert step.split_sizes[1] == list(map(len, pieces))
            else:
                pieces = sent[:reader] + sent[reader + 1 :]
            assert bool(step.distance) == (fetch == "ring")
            assert torch.equal(torch.cat(pieces), step.block.keys[step.block.keys != UNUSED])


@pytest.mark.parametrize(("heads", "kv_heads"), [(28, 4), (9, 3), (32, 8), (3, 1), (1, 1), (40, 40)])
def test_heads_are_split_as_evenly_as_rounding_allows(heads, kv_heads):
    group = heads // kv_heads
    for ranks, chunks in product([1, 2, 3, 8, 64], [1, 2, 5]):
        by_rank = list(zip(*split_heads(heads, kv_heads, ranks, chunks), strict=True))
        assert [head for parts in by_rank for part in parts for head in part.q] == list(range(heads))
        assert max(sum(len(part.q) for part in parts) for parts in by_rank) == -(-heads // ranks)
        for part in (part for parts in by_rank for part in parts if part.q):
            assert list(part.kv) == sorted({head // group for head in part.q})
            handed = [part.kv[index] for index in part.expansion or range(len(part.kv))]
            assert [kv for kv in handed for _ in range(len(part.q) // len(handed))] == [h // group for h in part.q]
