"""The choice of kernel, and the check at its first use."""

import logging
from dataclasses import replace
from functools import partial

import pytest
import torch
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts
from torch.utils.flop_counter import FlopCounterMode

from sp_train import SequenceParallelError
from sp_train.kernels import KERNEL_NAMES, Scores, select, select_kernel
from sp_train.kernels.reference import Reference

EMPTY = torch.empty(0, 4, 16)


class Accelerated(Reference):
    """A sound kernel that the first-use check applies to."""

    name, forwards = "flash2", 0

    def forward(self, *args):
        self.forwards += 1
        return super().forward(*args)


class IgnoresTheScale(Accelerated):
    def forward(self, q, k, v, segments, scores):
        return super().forward(q, k, v, segments, replace(scores, scale=q.shape[2] ** -0.5))


class IgnoresTheWindow(Accelerated):
    def forward(self, q, k, v, segments, scores):
        return super().forward(q, k, v, replace(segments, left=None), scores)


class IgnoresTheCap(Accelerated):
    def forward(self, *args):
        return super().forward(*args[:-1], replace(args[-1], softcap=None))


class GivesLseHeadMajor(Accelerated):
    def forward(self, *args):
        out, lse = super().forward(*args)
        return out, lse.T.reshape(lse.shape)


class IgnoresTheMergedLse(Accelerated):
    def backward(self, dout, q, k, v, out, lse, *mask):
        return super().backward(dout, q, k, v, *self.forward(q, k, v, *mask), *mask)


class DrawsAnewInBackward(Accelerated):
    def backward(self, *args):
        return super().backward(*args[:-1], replace(args[-1], seed=1))


class GivesNan(Accelerated):
    def backward(self, *args):
        dq, dk, dv = super().backward(*args)
        return dq, dk * torch.nan, dv


def test_the_names():
    assert KERNEL_NAMES == (
        "flash2",
        "flash3",
        "flash4",
        "cudnn",
        "torch_cuda",
        "efficient",
        "matmul",
        "torch_cpu",
        "ascend",
        "reference",
    )


def test_each_choice_is_logged_once_and_the_slow_one_warns(caplog):
    select._choose.cache_clear()
    select._warn_of_reference.cache_clear()
    with caplog.at_level(logging.INFO, "sp_train"):
        names = [select_kernel(EMPTY, EMPTY, Scores(1.0, softcap=cap)).name for cap in (None, 2.0, None, 3.0)]
    assert names == ["torch_cpu", "reference"] * 2
    assert [record.levelname for record in caplog.records] == ["INFO", "WARNING", "INFO"]
    assert "torch_cpu has no soft-capping" in caplog.text


@pytest.mark.parametrize(
    ("name", "reason"),
    [("flash2", "needs CUDA"), ("ascend", "needs NPU"), ("torch_cpu", "dropout"), ("flash5", "Did you mean 'flash")],
)
def test_a_named_kernel_that_cannot_serve_says_why(name, reason):
    with pytest.raises(SequenceParallelError, match=reason):
        select_kernel(EMPTY, EMPTY, Scores(1.0, dropout=0.1), name)


@pytest.mark.parametrize("faulty", Accelerated.__subclasses__())
def test_a_wrong_kernel_stops_the_job_every_time(monkeypatch, faulty):
    monkeypatch.setitem(select.KERNELS, "flash2", faulty())
    for _ in range(2):
        with pytest.raises(SequenceParallelError, match="flash2 kernel disagrees with the reference"):
            select_kernel(EMPTY.bfloat16(), EMPTY.bfloat16(), Scores(1.0, softcap=30.0, dropout=0.1), "flash2")


def test_a_kernel_that_fails_is_named_with_the_way_out(monkeypatch):
    monkeypatch.setitem(select.KERNELS, "flash2", Accelerated(tile=0))
    with pytest.raises(SequenceParallelError, match=r'flash2 kernel fails on a tiny input \(ValueError.*Set "kernel"'):
        select_kernel(EMPTY, EMPTY, Scores(1.0), "flash2")


@pytest.mark.parametrize("mode", ["reentrant", "plain", "selective"])
def test_the_check_runs_once_and_leaves_no_trace(monkeypatch, mode):
    monkeypatch.setitem(select.KERNELS, "flash2", kernel := Accelerated())
    options = {"use_reentrant": mode == "reentrant"}
    if mode == "selective":
        options["context_fn"] = partial(create_selective_checkpoint_contexts, [torch.ops.aten.bmm.default])

    def step(name):
        def layer(x):
            select_kernel(x, x, Scores(1.0, dropout=0.1), name)
            return torch.dropout(x @ x.mT, 0.5, train=True).sin()

        torch.manual_seed(0)
        x = torch.randn(3, 4, 16, requires_grad=True)
        with FlopCounterMode(display=False) as flops, torch.autocast("cpu"):
            checkpoint(layer, x, **options).sum().backward()
        return x.grad, torch.get_rng_state(), flops.get_total_flops()

    torch.testing.assert_close(step("flash2"), step("reference"), rtol=0, atol=0)
    checked = kernel.forwards
    step("flash2")
    assert kernel.forwards == checked > 0
