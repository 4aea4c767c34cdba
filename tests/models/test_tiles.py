"""Tiles, against plain autograd."""

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from sp_train.memory.tiles import tiled, tiled_sum


def network(dropout=0.0):
    torch.manual_seed(0)
    layers = torch.nn.Linear(4, 9), torch.nn.Tanh(), torch.nn.Dropout(dropout), torch.nn.Linear(9, 3)
    return torch.nn.Sequential(*layers).double(), torch.randn(10, 4, dtype=torch.float64, requires_grad=True)


@pytest.mark.parametrize("run", [tiled, tiled_sum])
def test_gradients_arrive_once_and_in_one_order_however_many_tiles(run):
    """ZeRO-2 would otherwise add one rank's gradient of a weight to another rank's gradient of another."""
    orders = []
    for tokens in (3, 10):
        module, x = network()
        wanted = torch.autograd.grad(module(x).sum().square(), (x, *module.parameters()))
        orders.append([])
        for name, parameter in module.named_parameters():
            parameter.register_post_accumulate_grad_hook(lambda _, name=name: orders[-1].append(name))
        run(lambda tile, _, module=module: module(tile), x, module.parameters(), tokens).sum().square().backward()
        torch.testing.assert_close((x.grad, *(parameter.grad for parameter in module.parameters())), wanted)
    assert orders[0] == orders[1]
    assert len(orders[0]) == 4


def test_a_retained_sum_can_run_backward_again():
    module, x = network()
    wanted = torch.autograd.grad(3 * module(x).sum(), (x, *module.parameters()))
    total = 3 * tiled_sum(lambda tile, _: module(tile), x, module.parameters(), 3)
    for retain in (True, False):
        torch.testing.assert_close(torch.autograd.grad(total, (x, *module.parameters()), retain_graph=retain), wanted)


def test_backward_replays_each_tiles_dropout():
    module, x = network(dropout=0.5)

    def function(x):
        torch.manual_seed(1)
        return tiled(lambda tile, _: module(tile), x, module.parameters(), 4)

    assert torch.autograd.gradcheck(function, x)


def test_a_checkpoint_that_ends_in_tiles_does_not_run_them_a_third_time():
    module, x = network()
    calls = []
    module.register_forward_hook(lambda *_: calls.append(1))

    def layer(x):
        return x[:, :3] + tiled(lambda tile, _: module(tile), x.sin(), module.parameters(), 5)

    checkpoint(layer, x, use_reentrant=False).sum().backward()
    assert len(calls) == 2 * 2
