"""Each operation on a sharded tensor equals the same on the whole one, in value and gradient, on three ranks."""

import pytest
import torch
from torch import nn
from torch.nn import functional

from sp_train import UnsupportedModelError
from sp_train.diffusion.masks import FactoredMask
from sp_train.diffusion.model import shard_transformer
from sp_train.diffusion.tensor import DiffusionSharding, ShardedTensor, as_whole, split
from sp_train.settings import Settings
from sp_train.verify.threads import simulate

TOKENS = 10
sdpa = functional.scaled_dot_product_attention
KEEP = torch.arange(TOKENS + 2) < torch.tensor([[TOKENS + 2], [TOKENS - 3]])


def heads(x):
    return x.unflatten(2, (2, -1)).transpose(1, 2)


def joint(x, w, mask=None, **options):
    both = heads(torch.cat([x, w[:, :2]], 1))
    return sdpa(both, both.sin(), both.cos(), mask, **options)


def assigned(x, w):
    x = x.clone()
    x[:, 3:, ::2] = x[:, 3:, 1::2] + w[:, 3:, :3]
    x[..., 0] += w[..., 1]
    x[1, :4] = 0
    return x


def squared_mask(x, w):
    mask = FactoredMask.of(KEEP) if isinstance(x, ShardedTensor) else KEEP
    keys = mask.view(2, 1, 1, -1).repeat(1, 1, TOKENS + 2, 1)
    return joint(x, w, (keys & keys.transpose(2, 3)).bool())


def edited_mask(x, w):
    mask = (FactoredMask.of(KEEP) if isinstance(x, ShardedTensor) else KEEP)[:, None, None].repeat(1, 1, TOKENS + 2, 1)
    mask[:, :, 0].fill_(True)
    mask[:, :, 3, :2] = False
    return joint(x, w, mask)


STAYS_SHARDED = {
    "broadcast": lambda x, w: 1 - x * w + w[:, :1] / (2 + x**2) + w[0, :, :1],
    "more axes": lambda x, w: torch.where(w[None] > 0, x, 0.5),
    "norms": lambda x, w: (
        functional.layer_norm(x, [6]) * x.pow(2).mean(-1, keepdim=True) + functional.normalize(x, dim=2)
    ),
    "over the batch": lambda x, w: x.sum(0) + x.unbind(0)[1] + x[0],
    "linear": lambda x, w: functional.linear(x, w[0], w[1, :, 0]),
    "batch merged and parted": lambda x, w: (x.flatten(0, 1) @ w[0].T).view(2, -1, TOKENS),
    "width merged and parted": lambda x, w: x.reshape(2, -1).exp().view(2, TOKENS, 2, 3).permute(2, 1, 3, 0),
    "sizes that are tensors": lambda x, w: x.reshape(2, torch.tensor(TOKENS), torch.tensor(3), -1),
    "joined and cut": lambda x, w: torch.cat([w[:, :2], x, w[:, :4]], 1)[:, 1:-2].split([3, 10], 1)[1],
    "stacked": lambda x, w: torch.stack([x, w]).movedim(2, 0).chunk(2, -1)[0].repeat(2, 1, 3, 1, 1),
    "one rank's alone": lambda x, w: x.narrow(1, 1, 2)[None, ..., None].expand(2, -1, -1, -1, 3),
    "assigned": assigned,
    "padded": lambda x, w: functional.pad(x, (1, 0, 2, 3), value=0.5),
    "complex": lambda x, w: torch.view_as_real(torch.view_as_complex(x.view(2, -1, 3, 2)) * 1j),
    "linear attention": lambda x, w: x @ (x.mT @ w) / x.mean(1, keepdim=True).exp(),
    "joint attention": joint,
    "hidden keys": lambda x, w: joint(x, w, KEEP[:, None, None]),
    "keys at -10000": lambda x, w: joint(x, w, (~KEEP[:, None, None]).double().repeat(1, 2, 1, 1) * -1e4),
    "hidden queries and keys": squared_mask,
    "causal": lambda x, w: sdpa(heads(x), heads(x), heads(w), is_causal=True),
    "grouped heads": lambda x, w: sdpa(heads(x), heads(x)[:, :1], heads(w)[:, :1], enable_gqa=True),
    "cross-attention": lambda x, w: sdpa(heads(x), heads(w), heads(w), w[:, None, None, :, 0]),
    "whole queries": lambda x, w: sdpa(heads(w[:, :2]), heads(x), heads(x)),
}
GATHERS = {
    "along the tokens": lambda x, w: x.cumsum(1) + x.flip(1) + x.softmax(1) + x[:, :1] + x[:, 4, None],
    "a convolution": lambda x, w: functional.conv1d(x.mT, w[:, :6, :3]),
    "a grid": lambda x, w: x.view(2, 2, 5, 6).transpose(1, 2).flatten(1, 2),
    "divided differently": lambda x, w: x[:, 1:] * x[:, :-1],
    "in place": lambda x, w: x.clone().index_add_(1, torch.tensor([1, 8]), w[:, :2]),
    "into a whole tensor": lambda x, w: w.clone().mul_(x),
    "indices": lambda x, w: x[w > 0],
    "scores by hand": lambda x, w: (x @ x.mT).softmax(-1) @ x,
    "a bias": lambda x, w: joint(x, w, torch.cat([w, w[:, :2]], 1)[:, None, :, :1] * KEEP[:, None, None]),
    "a mask that is changed in place": edited_mask,
    "a slight bias": lambda x, w: joint(x, w, KEEP[:, None, None].double()),
    "every key hidden": lambda x, w: joint(x, w, torch.full((2, 1, 1, TOKENS + 2), -1e4).double()),
    "causal behind a text": lambda x, w: joint(x, w, is_causal=True),
}


def run(function, group=None):
    generator = torch.Generator().manual_seed(0)
    x, w = (torch.randn(2, TOKENS, 6, generator=generator, dtype=torch.float64).requires_grad_() for _ in "xw")
    out = function(x if group is None else split(x, 1, DiffusionSharding(group, Settings(kernel="reference"))), w)
    whole = as_whole(out)
    assert out.shape == whole.shape
    loss = (whole * torch.arange(whole.numel()).view(whole.shape).sin()).sum()
    return whole, torch.stack(torch.autograd.grad(loss, (x, w), materialize_grads=True))


@pytest.mark.parametrize("name", [*STAYS_SHARDED, *GATHERS])
def test_an_operation_gives_what_it_gives_on_one_device(name, monkeypatch):
    function, gathers, gather = (STAYS_SHARDED | GATHERS)[name], [], ShardedTensor.whole
    monkeypatch.setattr(ShardedTensor, "whole", lambda x: gathers.append(x) or gather(x))
    wanted, gradients = run(function)
    results = simulate(3, lambda group: run(function, group))
    for out, _ in results:
        torch.testing.assert_close(out, wanted, rtol=1e-10, atol=1e-10)
    torch.testing.assert_close(sum(share for _, share in results) / 3, gradients, rtol=1e-9, atol=1e-9)
    assert name in GATHERS or len(gathers) == 3  # each rank's one gather of the result


class Cube(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x**3

    @staticmethod
    def backward(ctx, grad):
        return 3 * ctx.saved_tensors[0] ** 2 * grad


class Centre(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x - x.mean(1, keepdim=True)

    @staticmethod
    def backward(ctx, grad):
        return grad - grad.mean(1, keepdim=True)


def test_a_hand_written_backward_that_treats_each_token_alone_is_exact():
    shares = simulate(3, lambda group: run(lambda x, w: Cube.apply(x) * w, group)[1])
    torch.testing.assert_close(sum(shares) / 3, run(lambda x, w: x**3 * w)[1])


def write_to_the_view(x, w):
    x = x.clone()
    x.view(2, 2, 5, 6)[:, 0].zero_()
    return x * 2


def write_under_the_view(x, w):
    x = x.clone()
    grid = x.view(2, 2, 5, 6)
    x.zero_()
    return grid


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x, w: Centre.apply(x), "mixes tokens inside the autograd function Centre"),
        (lambda x, w: x.data_ptr(), "a kernel of its own"),
        (write_to_the_view, "changed in place"),
        (write_under_the_view, "changed in place"),
    ],
)
def test_what_would_differ_is_refused(function, message):
    with pytest.raises(UnsupportedModelError, match=message):
        simulate(3, lambda group: run(function, group))


class InPlaceBlock(nn.Module):
    def forward(self, x):
        return x.mul_(2).sin()


class ReadsItsBlocksInput(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList([InPlaceBlock()])

    def forward(self, x, w):
        x = x * w
        return self.blocks[0](x) + x


def test_a_block_that_changes_its_input_changes_it_for_the_caller():
    def step(group):
        ours = ReadsItsBlocksInput()
        shard_transformer(ours, DiffusionSharding(group, Settings()))
        out, gradients = run(ours)
        with torch.inference_mode():
            torch.testing.assert_close(ours(out, 1), ReadsItsBlocksInput()(out, 1))
        return out, gradients

    torch.testing.assert_close(
        [sum(parts) / 3 for parts in zip(*simulate(3, step), strict=True)], list(run(ReadsItsBlocksInput()))
    )


def test_ranks_that_are_seeded_alike_drop_other_tokens():
    def dropped(group):
        torch.manual_seed(0)
        return nn.Dropout()(split(torch.ones(1, 200), 1, DiffusionSharding(group, Settings()))).local

    assert not torch.equal(*simulate(2, dropped))
