"""What is in flight while attention computes, what is alive meanwhile, and what the profiler sees."""

from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist
from torch.profiler import ProfilerActivity, profile

from sp_train.comm import heads
from sp_train.comm.groups import Group
from sp_train.comm.simulated import SimulatedGroup
from sp_train.kernels import Scores
from sp_train.layout.cost import CPU, Workload, rank_layouts
from sp_train.layout.placement import Layout, place
from sp_train.layout.plan import make_plan
from sp_train.layout.ranges import banded
from sp_train.planning.rehearsal.device import meta_accelerator
from sp_train.strategies import ring
from sp_train.strategies.blocks import BlockAttention
from sp_train.strategies.function import SavedAttention, attend


def attention(layout, own=8, shape=(8, 8, 16), dtype=torch.float32, right=None, kept=None):
    group, (q_heads, kv_heads, dim) = Group.of(dist.group.WORLD), shape
    mask = banded([0, own * group.size], [0, own * group.size], None, right)
    placement = place(mask.work, layout)
    plan = make_plan(mask, placement, placement, layout, group.rank)
    inputs = [torch.randn(own, h, dim, dtype=dtype, requires_grad=True) for h in (q_heads, kv_heads, kv_heads)]
    return attend(*inputs, plan, group, Scores(0.25), kept=kept)


def events_of(layout, module, transfer):
    events, start, forward = [], getattr(module, transfer), BlockAttention.forward

    def logged_start(*args):
        events.append("start")
        return start(*args).then(lambda got: (events.append("wait"), got)[1])

    def logged_forward(*args):
        events.append("compute")
        return forward(*args)

    with patch.object(module, transfer, logged_start), patch.object(BlockAttention, "forward", logged_forward):
        out = attention(layout)
    return " ".join(events), sum(x.nbytes for x in out.grad_fn.saved_tensors if x is not None)


def check_overlap():
    events, saved = events_of(Layout(1, 4, "ring"), ring, "start_send_receive")
    assert events == "start compute wait start compute wait start compute wait compute"
    assert saved == 8 * 4 * (4 * 8 * 16 + 8)  # this rank's q, k, v, out and lse, and no fetched key
    assert events_of(Layout(1, 4, "allgather"), ring, "start_all_gather")[0] == "start compute wait compute"
    chunked, lean = (events_of(Layout(4, 1, "ring", 2, overlap), heads, "start_all_to_all")[0] for overlap in (1, 0))
    assert chunked == "start wait start compute start wait compute wait start wait"
    assert lean == "start wait compute start wait start wait compute start wait"


def test_transfers_start_before_the_compute_that_hides_them(ranks):
    ranks(4, check_overlap)


def stages():
    with profile(activities=[ProfilerActivity.CPU]) as profiler:
        attention(Layout(1, 2, "ring"))
    return {event.name for event in profiler.events() if event.name.startswith("sp_train")}


def test_each_stage_has_a_profiler_range(ranks):
    assert ranks(2, stages)[0] == {f"sp_train::{name}" for name in ("plan", "exchange", "kernel", "merge")}


def hidden_states_per_token(strategy, own=1024):
    """The peak of live tensors, with flash attention's scratch."""
    mask = banded([0, 2 * own], [0, 2 * own], None, 0)
    layout = rank_layouts(Workload([(mask, 1.0)], 32, 8, 16, 2, [0, 0], CPU, minimize_memory=True), strategy)[0].layout
    placement = place(mask.work, layout)
    plan, group = make_plan(mask, placement, placement, layout, rank=1), SimulatedGroup(1, [0, 0]).group
    with meta_accelerator("torch_cuda") as meter:
        inputs = [torch.empty(own, h, 16, dtype=torch.bfloat16, device="meta", requires_grad=True) for h in (32, 8, 8)]
        out = attend(*inputs, plan, group, Scores(0.25), kept=SavedAttention())
        out.backward(torch.ones_like(out))
    return meter.peak["meta"] / own / (32 * 16 * 2)


@pytest.mark.parametrize("strategy", ["ulysses", "allgather", "ring"])
def test_lean_attention_needs_little_beside_its_inputs_and_their_gradients(strategy):
    """q, k, v, the output and their gradients are 5 hidden states a token."""
    assert 5 <= hidden_states_per_token(strategy) <= 7.5
