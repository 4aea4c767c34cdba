"""Ranges say what a dense mask says, and kernel calls compute exactly its scores, each once."""

from itertools import accumulate

import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from sp_train.layout.calls import kernel_calls, single_query_calls
from sp_train.layout.mask import Mask
from sp_train.layout.ranges import Ranges, banded, search
from sp_train.strategies.decoding import plan_decoding
from tests.support.dense import visible

seeded = settings(derandomize=True, deadline=None, database=None, max_examples=100, suppress_health_check=["too_slow"])
bounds = st.none() | st.integers(0, 9)
samples = st.lists(st.tuples(st.integers(0, 12), st.integers(0, 12)), min_size=1, max_size=4)


def dense(mask, keys):
    key = torch.arange(keys)
    return sum((key >= term.lo[:, None]) & (key < term.hi[:, None]) for term in Mask.of(mask).terms) > 0


def borders(lengths):
    return [list(accumulate(side, initial=0)) for side in zip(*lengths, strict=True)]


@st.composite
def masks(draw):
    """`(mask, keys)`: packed bands, or any one to three ranges at all, with edges that mostly rest or step by one."""
    if draw(st.booleans()):
        cu_q, cu_k = borders(draw(samples))
        return banded(cu_q, cu_k, draw(bounds), draw(bounds)), cu_k[-1]
    step = st.sampled_from([0, 0, 1, 1, 1, -3, 4])
    terms = draw(st.sampled_from([1, 1, 2, 3]))
    steps = torch.tensor(draw(st.lists(st.tuples(*[step] * 2 * terms), min_size=1, max_size=30)))
    edges = (steps.cumsum(0) + 3 * torch.arange(2 * terms)).clamp(0, 30).cummax(1).values
    return Mask(tuple(Ranges(*pair.unbind(1)) for pair in edges.split(2, dim=1))), 30


def scores_computed(calls, queries, keys):
    """`[queries, keys]`: how often each score is computed. Also holds each call to the kernels' contract."""
    counts = torch.zeros(queries, keys, dtype=torch.int64)
    for call in calls:
        seen, segments = visible(call.segments), call.segments
        assert seen.any(1).all()
        assert all(rows.stop > rows.start and columns.stop > columns.start for rows, columns in segments.spans())
        assert min(segments.left or 0, segments.right or 0) >= 0
        assert len(call.keys.index.unique()) == len(call.keys)
        assert len(call.queries.index.unique()) == len(call.queries)
        assert call.merges or not counts[call.queries.index].any()
        counts[call.queries.index[:, None], call.keys.index] += seen
    return counts


@seeded
@given(samples, bounds, bounds)
def test_banded_aligns_each_sample_bottom_right(lengths, left, right):
    blocks = []
    for queries, keys in lengths:
        block = torch.ones(queries, keys, dtype=torch.bool)
        block = block if right is None else block.tril(keys - queries + right)
        blocks.append(block if left is None else block.triu(keys - queries - left))
    cu_q, cu_k = borders(lengths)
    assert torch.equal(dense(banded(cu_q, cu_k, left, right), cu_k[-1]), torch.block_diag(*blocks))


@seeded
@given(masks(), st.randoms(use_true_random=True), st.sampled_from([1.0, 0.8, 0.3]), st.booleans())
def test_calls_cover_exactly_the_mask(mask_and_keys, rng, share, shuffled):
    mask, keys = mask_and_keys
    held = [[row for row in range(rows) if rng.random() < share] for rows in (len(mask), keys)]
    q, k = (torch.tensor(rng.sample(rows, len(rows)) if shuffled else rows, dtype=torch.int64) for rows in held)
    assert torch.equal(scores_computed(kernel_calls(mask, q, k), len(q), len(k)), dense(mask, keys)[q][:, k].long())


@seeded
@given(masks(), st.randoms(use_true_random=True))
def test_calls_for_decoding_cover_exactly_the_mask(mask_and_keys, rng):
    mask, keys = mask_and_keys
    held = torch.tensor(rng.sample(range(keys), keys // 2), dtype=torch.int64)
    for k in (held, held.sort().values):
        assert torch.equal(
            scores_computed(single_query_calls(mask, k), len(mask), len(k)), dense(mask, keys)[:, k].long()
        )


def test_a_long_prompt_is_read_in_place_and_only_the_new_keys_are_copied():
    rows, length = torch.arange(3) << 32, 2000
    prompt, new = (rows[:, None] + torch.arange(length)).flatten(), (rows + length + torch.arange(4)[:, None]).flatten()
    first, second = plan_decoding(Ranges(rows, rows + length + 4), torch.cat([prompt, new]))
    assert [call.keys.is_all(3 * length) for call in first.calls] == [True]
    assert [(len(call.keys), call.segments.max_q) for call in second.calls] == [(12, 1)]


def test_packed_causal_documents_are_one_call():
    cu, everything = [0, 1, 9, 10, 40], torch.arange(40)
    (call,) = kernel_calls(banded(cu, cu, None, 0), everything, everything)
    assert (call.segments.cu_q, call.segments.left, call.segments.right) == (tuple(cu), None, 0)
    assert call.queries.is_all(40)
    assert call.keys.is_all(40)


@seeded
@given(masks())
def test_union_is_the_keys_that_any_query_sees(mask_and_keys):
    mask, keys = mask_and_keys
    assert torch.equal(mask.union().flatten(), dense(mask, keys).any(0).nonzero().flatten())


@seeded
@given(st.lists(st.lists(st.integers(0, 5000), min_size=5, max_size=5).map(sorted), min_size=1, max_size=20))
def test_search_finds_each_range_in_few_questions(rows):
    floor, lo, own, last, top = torch.tensor(rows).unbind(1)
    asked = []

    def sees(keys):
        assert ((floor <= keys) & (keys <= top)).all()
        asked.append(keys)
        return (lo <= keys) & (keys <= last)

    found = search(sees, own, floor, top + 1)
    assert [edge.tolist() for edge in found] == [lo.tolist(), (last + 1).tolist()]
    assert len(asked) <= 2 * (5 + (5000).bit_length())  # five guesses, then bisection


def test_a_window_is_found_without_bisection():
    own, calls = torch.arange(20_000), []

    def sees(keys):
        calls.append(keys)
        return (keys <= own) & (keys > own - 777)

    lo, hi = search(sees, own, torch.zeros_like(own), torch.full_like(own, len(own)))
    assert torch.equal(lo, (own - 776).clamp(min=0)) and torch.equal(hi, own + 1)
    assert len(calls) == 7
