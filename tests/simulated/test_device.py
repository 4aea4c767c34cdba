"""The simulated device enforces the rules that the other tests of this tier rely on."""

import threading

import pytest
import torch
import torch.distributed as dist

pytestmark = pytest.mark.simulated


def rules():
    from torch_npu.operators import waits

    x = torch.arange(4.0).to("npu", non_blocking=True).requires_grad_()
    assert torch.empty(3, device="npu").isnan().all()
    with pytest.raises(RuntimeError, match=r"(one|same) device"):
        x + torch.ones(4)
    with pytest.raises(RuntimeError, match="No backend type associated with device type cpu"):
        dist.all_reduce(torch.ones(1))

    threads = []
    x.register_hook(lambda _: threads.append(threading.get_ident()))
    waits.clear()
    (x * x).sum().backward()
    dist.all_reduce(x.grad)
    assert waits == [] and threads != [threading.get_ident()]

    x[[0, 2]], torch.tensor([1], device="npu"), x.sum().item(), x.nonzero()
    assert [why for why, _ in waits][-3:] == ["blocking upload", "_local_scalar_dense", "nonzero"] and len(waits) > 3
    return x.grad.tolist()


def test_its_rules(on_device):
    assert on_device(2, rules) == [[0, 4, 8, 12]] * 2
