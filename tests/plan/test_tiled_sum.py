"""The loss by tiles: its gradients, and its memory against DeepSpeed's."""

from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from sp_train.memory.cross_entropy import cross_entropy
from sp_train.memory.tiles import tiled_sum
from sp_train.planning.rehearsal.device import meta_accelerator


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


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_cross_entropy_is_torchs_also_for_large_and_masked_logits(dtype):
    torch.manual_seed(0)
    logits, targets, weights = 30 * torch.randn(9, 50), torch.randint(1, 50, (9,)), torch.randn(9)
    logits[:, 0] = -torch.inf
    logits = logits.to(dtype).requires_grad_()
    wanted = torch.nn.functional.cross_entropy(logits.float(), targets, reduction="none")
    got, wanted_grad = cross_entropy(logits, targets), torch.autograd.grad(wanted, logits, weights)
    torch.testing.assert_close(got, wanted)
    for retain in (True, False):
        torch.testing.assert_close(torch.autograd.grad(got, logits, weights, retain_graph=retain), wanted_grad)


def peaks_on_meta(scripts):
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(scripts)
        from bench import contenders, workloads

    scale, peaks = workloads.SCALES["accelerator"], []
    setup = SimpleNamespace(ranks=1, attention="sp_auto", device=torch.device("meta"), dtype=torch.bfloat16)
    workload = setup, workloads.llama(scale, vocab_size=128256), workloads.text([4096], 128256)
    with meta_accelerator() as meter:
        for contender in (contenders.ours(*workload), contenders.peer(contenders.TILED, *workload)):
            before = meter.restart()["meta"]
            contender.forward().backward(torch.ones(()).to("meta"))  # DeepSpeed reads this value
            peaks.append((meter.peak["meta"] - before) / 2**20)
    return peaks


@pytest.mark.slow
def test_4096_tokens_with_a_large_vocabulary_take_no_more_than_under_tiled_deepspeed(ranks):
    """Four layers of an 8B Llama, in live tensors."""
    ((ours, deepspeed),) = ranks(1, peaks_on_meta, Path(__file__).parents[2] / "scripts")
    print(f"{ours:.0f} MiB against {deepspeed:.0f}")  # for docs/memory.md
    assert ours <= deepspeed
