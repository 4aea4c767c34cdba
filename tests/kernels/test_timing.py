"""The choice by measurement, shown on the two CPU kernels."""

import json
import logging
import os
import re
import time
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist

from sp_train.kernels import Scores, select, select_kernel, timing
from sp_train.kernels.torch_cpu import TorchCpu
from tests.kernels.test_select import Accelerated, IgnoresTheWindow

EMPTY = torch.empty(0, 4, 8)


class Slowed(TorchCpu):
    def forward(self, *args):
        time.sleep(0.1)
        return super().forward(*args)


class FailsWhenLong(Accelerated):
    def backward(self, dout, *args):
        assert dout.shape[1] < 8, "no kernel image"
        return super().backward(dout, *args)


@pytest.fixture
def choose(monkeypatch, tmp_path):
    """Chooses among these kernels as a new process would."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setitem(timing.TOKENS, "cpu", 32)

    def choose(*names, **options):
        select._choose.cache_clear()
        monkeypatch.setitem(select.FUSED, "cpu", names)
        return select_kernel(EMPTY, EMPTY, Scores(1.0, **options)).name

    return choose


def test_the_fastest_is_taken_logged_and_kept_on_disk(choose, monkeypatch, tmp_path, caplog):
    monkeypatch.setitem(select.KERNELS, "torch_cpu", Slowed())
    with caplog.at_level(logging.INFO, "sp_train"):
        assert choose("torch_cpu", "reference") == "reference"
    assert re.search(r"reference kernel \(torch_cpu \S+ ms, reference \S+ ms\)", caplog.text)
    (stored,) = tmp_path.glob("sp_train/kernels/*.json")
    assert json.loads(stored.read_text())["torch_cpu"] >= 0.1

    with patch.object(select, "measure", side_effect=[2.0, 1.0, 1.0, 1.0]) as measure:
        assert choose("torch_cpu", "reference") == "reference"
        assert choose("torch_cpu", "reference", deterministic=True) == "torch_cpu"
        assert measure.call_count == 0
        assert choose("torch_cpu", "reference", decoding=True) == "reference"  # another kind of call
        stored.write_text('{"torch_cpu": 0.')
        assert choose("torch_cpu", "reference") == "torch_cpu"  # a tie goes by the order
    assert json.loads(stored.read_text()) == {"torch_cpu": 1.0, "reference": 1.0}


def test_a_cache_that_cannot_be_written_does_no_harm(choose, monkeypatch, tmp_path):
    (tmp_path / "sp_train").write_text("a file in the folder's place")
    assert choose("torch_cpu", "reference", decoding=True) in ("torch_cpu", "reference")


@pytest.mark.parametrize(
    ("faulty", "words"), [(IgnoresTheWindow, "disagrees with"), (FailsWhenLong, "no kernel image")]
)
def test_a_kernel_that_fails_is_left_out_with_a_warning(choose, monkeypatch, caplog, tmp_path, faulty, words):
    monkeypatch.setitem(select.KERNELS, "flash2", faulty())
    assert choose("flash2", "torch_cpu") == "torch_cpu"
    assert [record.levelname for record in caplog.records if words in record.message] == ["WARNING"]
    assert not list(tmp_path.iterdir())  # so the next job tries it, and warns, again


def choose_on_a_node_of_its_own(folder):
    """Each rank has its own disk, and finds another kernel the fastest."""
    rank = dist.get_rank()
    with (
        patch.dict(os.environ, XDG_CACHE_HOME=str(folder / str(rank))),
        patch.dict(select.FUSED, cpu=("torch_cpu", "reference")),
        patch.object(select, "measure", side_effect=[1.0, 2.0] if rank else [2.0, 1.0]),
    ):
        return select_kernel(EMPTY, EMPTY, Scores(1.0)).name


def test_all_ranks_take_the_same_kernel(ranks, tmp_path):
    assert len(set(ranks(2, choose_on_a_node_of_its_own, tmp_path))) == 1
    first, second = (path.read_text() for path in tmp_path.glob("*/sp_train/kernels/*.json"))
    assert first == second
