"""Keys take the way that sends the least between nodes, and every way gives dense attention's results."""

from dataclasses import replace

import pytest
import torch
import torch.distributed as dist

from sp_train.comm.groups import Group
from sp_train.kernels import Scores
from sp_train.layout.cost import ACCELERATOR, Workload, rank_layouts
from sp_train.layout.placement import Layout, Placement, place
from sp_train.layout.plan import make_plan
from sp_train.layout.ranges import banded
from sp_train.layout.routes import Route
from sp_train.strategies.function import attend
from sp_train.verify.threads import simulate
from tests.layout.test_masks import dense
from tests.support.dense import dense_attention
from tests.support.traffic import count_traffic

TWO_NODES, FOUR_BY_EIGHT = (0, 0, 1, 1), [rank // 8 for rank in range(32)]


def match_dense(group, layout, nodes, counts, right):
    """On shards of these lengths, in any order. Returns the route."""
    tokens, generator = sum(counts), torch.Generator().manual_seed(0)
    mask = banded([0, tokens], [0, tokens], None, right)
    placement = Placement(torch.randperm(tokens, generator=generator).split(counts))
    q, k, v, dout = (torch.randn(tokens, h, 8, dtype=torch.float64, generator=generator) for h in (4, 2, 2, 4))
    inputs = [x.requires_grad_() for x in (q, k, v)]
    out = dense_attention(*inputs, dense(mask, tokens), 0.4)[0]
    expected = out, *torch.autograd.grad(out, inputs, dout)

    own, plan = placement.owned[group.rank], make_plan(mask, placement, placement, layout, group.rank, nodes)
    local = [x[own] for x in inputs]
    got = attend(*local, plan, group, Scores(0.4))
    torch.testing.assert_close((got, *torch.autograd.grad(got, local, dout[own])), [x[own] for x in expected])
    return plan.route


def take_each_route():
    group, used = Group.of(dist.group.WORLD), []
    for layout, nodes, counts, right in [
        (Layout(1, 4, "ring"), TWO_NODES, [9, 8, 7, 10], 0),
        (Layout(1, 4, "ring", 2, overlap=False), (0, 0, 0, 0), [9, 0, 7, 10], 0),
        (Layout(1, 4, "allgather", 2), TWO_NODES, [9, 8, 9, 8], None),
        (Layout(1, 4, "allgather"), (0, 0, 0, 0), [9, 0, 7, 10], 0),
    ]:
        with count_traffic() as traffic:
            route = match_dense(group, layout, nodes, counts, right)
        used.append((route, {call.name.removesuffix("_single").removesuffix("_tensor") for call in traffic.calls}))
    return used


def test_each_route_is_exact_and_uses_its_own_collective(ranks):
    assert ranks(4, take_each_route)[0] == [
        (Route.NEIGHBOURS, {"batch_isend_irecv"}),
        (Route.DIRECT, {"batch_isend_irecv"}),
        (Route.ALL_GATHER, {"all_gather", "reduce_scatter"}),
        (Route.ALL_TO_ALL, {"all_to_all"}),
    ]


@pytest.mark.parametrize(
    ("layout", "route"), [(Layout(2, 4, "allgather", 2), Route.NEIGHBOURS), (Layout(1, 8), Route.ALL_GATHER)], ids=str
)
def test_the_threads_of_verify_take_the_same_routes(layout, route):
    nodes, counts = [rank // 4 for rank in range(8)], [4, 3, 0, 4, 4, 2, 4, 4]
    assert set(simulate(8, lambda group: match_dense(group, layout, nodes, counts, None))) == {route}


class CountingGroup:
    """Stands in for one rank's process group, and counts the numbers that it sends to other nodes."""

    def __init__(self, rank):
        self.rank, self.leaving = rank, 0

    def _send(self, peer, numbers):
        self.leaving += numbers * (FOUR_BY_EIGHT[peer % 32] != FOUR_BY_EIGHT[self.rank])
        return self

    def all_to_all_single(self, result, rows, receive, send, _):
        for peer, count in enumerate(send):
            self._send(peer, count * rows.shape[1:].numel())
        return self

    def all_gather_single(self, result, rows, _):  # as a ring
        return self._send(self.rank + 1, 31 * rows.numel())

    def wait(self):
        pass

    alltoall_base, _allgather_base = all_to_all_single, all_gather_single


def blocks_leaving_a_node(layout, window, nodes=FOUR_BY_EIGHT):
    """In one forward pass, in units of one rank's K and V."""
    own, leaving = 8, 0
    mask = banded([0, 32 * own], [0, 32 * own], window, 0)
    placement = place(mask.work, layout)
    q, k, v = (torch.zeros(own, 8, 1) for _ in range(3))
    for rank in range(8, 16):  # a node in the middle
        wire = CountingGroup(rank)
        plan = make_plan(mask, placement, placement, layout, rank, nodes)
        attend(q, k, v, plan, Group(wire, rank, tuple(FOUR_BY_EIGHT)), Scores(1.0))
        leaving += wire.leaving / (k.numel() + v.numel())
    return leaving


@pytest.mark.parametrize("fetch", ["ring", "allgather"])
@pytest.mark.parametrize("degree", [1, 2, 8])
def test_on_4_by_8_ranks_no_more_leaves_a_node_than_in_a_neighbour_ring(degree, fetch):
    assert blocks_leaving_a_node(Layout(degree, 32 // degree, fetch), None) <= 31


def test_sending_straight_to_each_reader_would_be_four_times_that_but_suits_a_window():
    assert blocks_leaving_a_node(Layout(1, 32, "ring"), None, nodes=None) > 4 * 31
    assert blocks_leaving_a_node(Layout(1, 32, "ring"), window=2) == 2 / 8


def test_the_cost_model_knows_that_a_nodes_ranks_share_its_links():
    mask = banded([0, 2**16], [0, 2**16], None, 0)

    def seconds(strategy, uplink):
        hardware = replace(ACCELERATOR, uplink_bandwidth=uplink * ACCELERATOR.network_bandwidth)
        return rank_layouts(Workload([(mask, 1.0)], 32, 32, 128, 2, FOUR_BY_EIGHT, hardware), strategy)[0].seconds

    assert seconds("ulysses", uplink=1) > 2 * seconds("ulysses", uplink=8)
    assert seconds("ring", uplink=1) == seconds("ring", uplink=8)  # it uses one link anyway
