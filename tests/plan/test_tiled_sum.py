import pytest
import torch

from sp_train.memory.tiles import tiled_sum


def problem(dtype):
    torch.manual_seed(0)
    head, x = torch.nn.Linear(8, 30, dtype=dtype), torch.randn(23, 8, dtype=dtype, requires_grad=True)
    targets, calls = torch.randint(30, (23,)), []

    def losses(tile, rows):
        calls.append(rows)
        return torch.nn.functional.cross_entropy(head(tile).float(), targets[rows], reduction="none")

    return losses, x, list(head.parameters()), calls


@pytest.mark.parametrize("autocast", [False, True])
def test_a_sum_runs_each_tile_once_and_has_the_untiled_gradients(autocast):
    losses, x, parameters, calls = problem(torch.float32)
    with torch.autocast("cpu", enabled=autocast):
        total = tiled_sum(losses, x, parameters, 5) * 0.37
    first, second = (torch.autograd.grad(total, [x, *parameters], retain_graph=True) for _ in range(2))
    assert len(calls) == 5
    whole = losses(x, slice(None)).sum()[None] * 0.37
    tolerances = {"rtol": 2e-2, "atol": 2e-2} if autocast else {}  # bf16 against fp32
    torch.testing.assert_close((total, *first), (whole, *torch.autograd.grad(whole, [x, *parameters])), **tolerances)
    torch.testing.assert_close(first, second, rtol=0, atol=0)


def test_fp16_waits_for_the_loss_scale():
    """Unscaled, the gradients that reach the fp16 logits would all round to zero."""
    losses, x, parameters, _ = problem(torch.float16)
    total = tiled_sum(lambda tile, rows: losses(tile, rows) * 2**-30, x, parameters, 5) * 2**30
    torch.testing.assert_close(torch.autograd.grad(total, x), torch.autograd.grad(losses(x, slice(None)).sum(), x))
