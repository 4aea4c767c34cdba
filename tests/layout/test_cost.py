"""The cost model picks what an engineer would, for the reason that one would give."""

from dataclasses import replace

import pytest
import torch

from sp_train.layout.cost import ACCELERATOR, Workload, explain, rank_layouts
from sp_train.layout.placement import Placement
from sp_train.layout.ranges import banded

TOKENS = 128 * 1024


def workload(heads, kv_heads, ranks=8, window=None, tokens=TOKENS, per_node=8, contiguous=False):
    mask, nodes = banded([0, tokens], [0, tokens], window, 0), [rank // per_node for rank in range(ranks)]
    fixed = (Placement(torch.arange(tokens).chunk(ranks)),) * 2 if contiguous else None
    return Workload([(mask, 1.0)], heads, kv_heads, 128, 2, nodes, ACCELERATOR, fixed)


def best(*args, **kwargs):
    return rank_layouts(workload(*args, **kwargs))[0]


def test_many_kv_heads_in_one_node_favour_ulysses():
    assert best(32, 32, tokens=8192).layout.head_degree == 8


def test_heads_that_do_not_divide_cost_their_rounding():
    (ulysses,) = rank_layouts(workload(28, 4), "ulysses")
    assert ulysses.imbalance == pytest.approx(4 / 3.5)
    assert best(28, 4).layout.head_degree in (1, 2, 4)
    assert best(28, 4).imbalance < 1.01


def test_few_heads_are_not_split_over_many_ranks():
    assert best(2, 1).layout.head_degree <= 2


def test_ulysses_stays_inside_a_node():
    layout = best(32, 8, ranks=32, tokens=4 * TOKENS).layout
    assert 1 < layout.head_degree <= 8
    one_card = replace(ACCELERATOR, uplink_bandwidth=ACCELERATOR.network_bandwidth)
    shorter = (replace(workload(32, 8, tokens=32768, per_node=ranks), hardware=one_card) for ranks in (8, 4))
    assert [rank_layouts(each)[0].layout.head_degree for each in shorter] == [8, 4]


def test_a_narrow_window_sends_only_its_edge():
    choice = best(32, 8, window=512)
    assert choice.layout.head_degree == 1
    assert choice.bytes == pytest.approx(3 * 512 * 8 * 2 * 128 * 2, rel=0.15)


def test_contiguous_causal_shards_are_seen_to_be_unbalanced():
    (placed,), (contiguous,) = (rank_layouts(workload(28, 4, contiguous=flag), "ring") for flag in (False, True))
    assert placed.imbalance == pytest.approx(1, abs=0.01)
    assert contiguous.imbalance == pytest.approx(15 / 8, abs=0.01)
    assert best(28, 4, contiguous=True).layout.head_degree == 8


@pytest.mark.parametrize(
    ("strategy", "head_degree", "layouts"),
    [
        ("ulysses", None, {"ulysses 8"}),
        ("ring", None, {"ring 8"}),
        ("allgather", None, {"allgather 8"}),
        ("ring", 2, {"ulysses 2 x ring 4"}),
        ("auto", 4, {"ulysses 4 x ring 2", "ulysses 4 x allgather 2"}),
    ],
)
def test_arguments_narrow_the_choice(strategy, head_degree, layouts):
    estimates = rank_layouts(workload(32, 8), strategy, head_degree, head_chunks=2)
    assert {str(estimate.layout) for estimate in estimates} == layouts
    assert {estimate.layout.head_chunks for estimate in estimates} == {2}


def test_the_reason_names_the_choice_and_the_runner_up():
    estimates = rank_layouts(workload(28, 4))
    assert all(word in explain(estimates) for word in (str(estimates[0].layout), str(estimates[1].layout), "imbalance"))


def test_the_fastest_wins_and_fewer_bytes_break_a_near_tie():
    estimates = rank_layouts(workload(32, 8, tokens=32 * TOKENS))
    fastest = min(estimate.seconds for estimate in estimates)
    tied = [estimate for estimate in estimates if estimate.seconds <= 1.01 * fastest]
    assert 1 < len(tied) < len(estimates)
    assert estimates[: len(tied)] == sorted(tied, key=lambda estimate: estimate.bytes)
    assert str(estimates[0].layout) == "ulysses 8"


def test_memory_decides_only_where_it_is_short_and_buffers_are_large():
    def choice(ranks, **options):
        layout = rank_layouts(replace(workload(32, 8, ranks, tokens=998_500), checkpointed=True, **options))[0].layout
        return str(layout), layout.head_chunks

    assert choice(32) == ("ulysses 8 x ring 4", 1)
    assert choice(32, minimize_memory=True) == ("ulysses 8 x ring 4", 2)
    assert choice(8, minimize_memory=True) == ("ulysses 8", 4)


def test_auto_all_gathers_no_more_than_a_shard_of_keys():
    def gathering(**mask):
        layouts = [estimate.layout for estimate in rank_layouts(workload(32, 8, **mask))]
        return {layout.sequence_degree for layout in layouts if layout.fetch == "allgather"}

    assert (gathering(), gathering(window=512)) == ({1, 2}, {1, 2, 4, 8})
