"""What is in flight while attention computes, what is alive meanwhile, and what the profiler sees."""

from unittest.mock import patch
from weakref import WeakSet

import pytest
import torch
import torch.distributed as dist
from torch.profiler import ProfilerActivity, profile
from torch.utils._python_dispatch import TorchDispatchMode

from sp_train.comm import heads
from sp_train.comm.groups import Group
from sp_train.kernels import Scores
from sp_train.kernels.meta import Meta
from sp_train.layout.cost import CPU, Workload, rank_layouts
from sp_train.layout.placement import Layout, place
from sp_train.layout.plan import make_plan
from sp_train.layout.ranges import banded
from sp_train.strategies import function, ring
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


class LiveTensors(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.storages, self.peak = WeakSet(), 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        if isinstance(result, torch.Tensor):
            self.storages.add(result.untyped_storage())
            self.peak = max(self.peak, sum(storage.nbytes() for storage in self.storages))
        return result


def hidden_states_per_token(strategy, own=1024):
    """The peak of live tensors, with the kernel that only allocates what flash-attn does."""
    mask = banded([0, 2 * own], [0, 2 * own], None, 0)
    layout = rank_layouts(Workload([(mask, 1.0)], 32, 8, 16, 2, [0, 0], CPU, lean=True), strategy)[0].layout
    with patch.object(function, "select_kernel", return_value=Meta()), LiveTensors() as live:
        out = attention(layout, own, (32, 8, 16), torch.bfloat16, right=0, kept=SavedAttention())
        out.backward(torch.ones_like(out))
    return live.peak / own / (32 * 16 * 2)


@pytest.mark.parametrize("strategy", ["ulysses", "allgather", "ring"])
def test_lean_attention_needs_little_beside_its_inputs_and_their_gradients(ranks, strategy):
    """q, k, v, the output and their gradients are 5 hidden states a token."""
    assert 5 <= max(ranks(2, hidden_states_per_token, strategy)) <= 7.5
