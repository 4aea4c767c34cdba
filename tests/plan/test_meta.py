"""The `meta` device of a rehearsal, against the same code on the CPU."""

import pytest
import torch

from sp_train.planning.meters import LiveTensors
from sp_train.planning.rehearsal.device import NeedsValuesError, meta_accelerator


def bookkeeping(device):
    ids = torch.tensor([[5, 0, 7, 0, 9]], device=device)
    counted = torch.zeros_like(ids)
    counted[:, 1:] += (ids != 0).cumsum(1)[:, :-1]
    counted[ids == 9] = -1
    rows = torch.nn.functional.embedding(ids, torch.empty(10, 4, dtype=torch.bfloat16, device=device))[ids > 0]
    halves = (torch.linspace(0, 4, 5, device=device) / 2).int()
    return counted.tolist(), ids.flatten().nonzero().cpu().tolist(), int(ids.max()), halves.tolist(), rows.shape


def test_what_follows_from_the_hosts_values_can_be_read_back():
    with meta_accelerator():
        found = bookkeeping("meta")
    assert found == bookkeeping("cpu")


@pytest.mark.parametrize("read", [lambda x: int(x.sum()), torch.nonzero, torch.Tensor.tolist, lambda x: x[x > 0]])
def test_what_depends_on_weights_cannot(read):
    weights = torch.empty(3, 4, device="meta")
    with meta_accelerator(), pytest.raises(NeedsValuesError):
        read(torch.zeros(3, dtype=torch.int64, device="meta").add_(weights.argmax(1)))


def test_it_holds_as_much_as_the_cpu_does_and_leaves_torch_as_it_was():
    def step(device):
        x = torch.ones(512, 64, device=device, requires_grad=True)
        for _ in range(3):  # from the second round on, shapes are remembered
            with torch.autocast(device, enabled=False):
                x = (x @ x.T).softmax(-1)[:, :64] * 2
        x.sum().backward()

    before = torch.tensor, torch.autocast, torch.nn.functional.scaled_dot_product_attention
    with LiveTensors() as real:
        step("cpu")
    with meta_accelerator() as meter:
        step("meta")
    assert meter.peak["meta"] == real.peak["cpu"] > 3 * 512 * 512 * 4
    assert before == (torch.tensor, torch.autocast, torch.nn.functional.scaled_dot_product_attention)


def test_an_offloaded_tensor_moves_from_one_count_to_the_other():
    with meta_accelerator() as meter:
        x = torch.empty(2**30, dtype=torch.bfloat16, device="meta").to("cpu", non_blocking=True)
        assert (meter.live["meta"], meter.live["cpu"]) == (0, 2**31)
        x = x.to("meta")
        assert (meter.live["meta"], meter.live["cpu"]) == (2**31, 0)
