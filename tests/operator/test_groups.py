"""What the ranks of a group know of each other: their nodes, and whether they were handed the same thing."""

import os
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist
from torch.utils._python_dispatch import TorchDispatchMode

import sp_train
from sp_train.comm import agreement, launch
from sp_train.comm.groups import Group, current_group
from tests.support.traffic import count_traffic


class Operations(TorchDispatchMode):
    """Notes how many values were read back one by one, and the largest tensor that was made."""

    reads = largest = 0

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **kwargs or {})
        self.reads += operation is torch.ops.aten._local_scalar_dense.default
        if isinstance(result, torch.Tensor) and not operation.is_view:
            self.largest = max(self.largest, result.numel())
        return result


def check_agreement():
    sp_train.enable()
    group, rank = current_group(), dist.get_rank()
    ids = torch.arange(300_000)[None]
    entries = {"input_ids": ids, "attention_mask": ids > 0, "more": {"scale": 0.5, "grids": [ids[:, :3]]}}
    entries["pixel_values"] = torch.ones(1, 1176, dtype=torch.uint8).expand(2_000_000, -1)
    entries["features"] = torch.ones(1, 4096, dtype=torch.bfloat16).expand(1_000_000, -1)
    entries["dense mask"] = torch.ones(1, dtype=torch.bool).expand(1, 1, 65536, 65536)
    with count_traffic() as traffic, Operations() as operations:
        assert agreement.disagreement(entries, group) is None
    assert (len(traffic), operations.reads, operations.largest) == (1, 0, ids.numel())

    for changed in [
        {"input_ids": ids.index_fill(1, torch.tensor([123_457]), 7)},
        {"attention_mask": (ids > 0) & (ids != 200_001)},
        {"more": {"scale": 0.25, "grids": [ids[:, :3]]}},
        {"pixel_values": torch.zeros(1, 1176, dtype=torch.uint8).expand(2_000_000, -1)},
        {"features": torch.zeros(1, 4096, dtype=torch.bfloat16).expand(1_000_000, -1)},
        {"labels": ids},  # which rank 0 lacks
    ]:
        difference = agreement.disagreement(entries | (changed if rank else {}), group)
        assert difference == f"ranks 0 and 1 differ in {next(iter(changed))}"


def test_agreement_sees_one_token_but_samples_pixels_and_waits_once(ranks):
    ranks(2, check_agreement)


def check_nodes():
    rank = dist.get_rank()
    strided, _ = dist.new_subgroups_by_enumeration([[0, 2], [1, 3]])
    neighbours, _ = dist.new_subgroups(2)
    with count_traffic() as alone:
        assert len(sp_train.ops.slice_sequence(torch.ones(6), 0, group=strided)) == 3
    with patch.dict(os.environ, GROUP_RANK=str(rank // 2)):
        assert (Group.of(strided).nodes, Group.of(neighbours).nodes) == ((0, 1), (0, 0))
    with count_traffic() as again:
        assert Group.of(strided) == Group(strided, rank // 2, (0, 1))
    assert len(alone) == len(again) == 0

    # The first all-to-all on a communicator connects every pair of its ranks.
    with count_traffic() as traffic:
        sp_train.enable(size=2, timeout=777)
        assert agreement.disagreement({"input_ids": torch.arange(4)}, Group.of(dist.group.WORLD)) is None
    assert len(traffic) and not any(call.name.startswith("all_to_all") for call in traffic.calls)


def test_a_foreign_group_learns_its_nodes_once_and_nothing_connects_all_pairs(ranks):
    ranks(4, check_nodes)


@pytest.mark.parametrize(
    ("kind", "timeout", "given", "wanted"),
    [
        ("cuda", 60, {}, {}),
        ("npu", 9000.0, {}, {"HCCL_EXEC_TIMEOUT": "9000", "HCCL_CONNECT_TIMEOUT": "7200"}),
        ("npu", 5, {"HCCL_EXEC_TIMEOUT": "0"}, {"HCCL_EXEC_TIMEOUT": "0", "HCCL_CONNECT_TIMEOUT": "120"}),
        ("cpu", 60, {}, {}),
    ],
)
def test_the_back_ends_own_settings_are_made_unless_the_user_has(monkeypatch, kind, timeout, given, wanted):
    monkeypatch.setattr(launch, "device_type", lambda: kind)
    monkeypatch.setattr(dist, "is_initialized", lambda: True)
    with patch.dict(os.environ, given, clear=True):
        launch.join(timeout)
        assert dict(os.environ) == wanted
