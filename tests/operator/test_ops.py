"""`sp_train.ops`: each gives what slicing a whole tensor gives, and each backward is the adjoint."""

import pytest
import torch
import torch.distributed as dist

import sp_train
from sp_train import SequenceParallelError, ops
from tests.support.traffic import count_traffic


def own(*shape):
    generator = torch.Generator().manual_seed(dist.get_rank() + 1)
    return torch.randn(shape, dtype=torch.float64, generator=generator)


def assert_adjoint(function, x):
    """<f(x), y> = <x, f'(y)>, summed over the ranks."""
    x = x.clone().requires_grad_()
    out = function(x)
    y = own(*out.shape).cos()
    products = torch.stack([(out * y).sum(), (x * torch.autograd.grad(out, x, y)[0]).sum()]).detach()
    dist.all_reduce(products)
    torch.testing.assert_close(*products)


def check_values(lengths, heads):
    sp_train.enable()
    rank, world = dist.get_rank(), dist.get_world_size()
    whole = torch.randn(2, sum(lengths), heads, 3, dtype=torch.float64)
    shard, my_heads = whole.split(lengths, 1)[rank], whole.tensor_split(world, 2)[rank]
    for function, x, expected in [
        (lambda x: ops.slice_sequence(x, lengths=lengths), whole, shard),
        (lambda x: ops.slice_sequence(x, -2), whole, my_heads),
        (ops.gather_sequence, shard, whole),
        (lambda x: ops.gather_sequence(x, dim=-2), my_heads, whole),
        (ops.gather_sequence_scatter_heads, shard, my_heads),
        (lambda x: ops.gather_heads_scatter_sequence(x, lengths=lengths), my_heads, shard),
        (lambda x: ops.gather_sequence_scatter_heads(x, 2, 1), shard.transpose(1, 2), my_heads.transpose(1, 2)),
    ]:
        assert torch.equal(function(x), expected)
        assert_adjoint(function, x)

    with count_traffic() as traffic:
        traded = ops.gather_sequence_scatter_heads(shard, lengths=lengths)
        back = ops.gather_heads_scatter_sequence(traded, lengths=lengths, heads=heads)
        assert torch.equal(ops.gather_sequence(back, lengths=lengths), whole)
    assert (len(traffic.data), len(traffic.metadata)) == (3, 0)

    leaf = whole.clone().requires_grad_()
    part = ops.slice_with_whole_gradient(leaf, lengths=lengths, grad_scale=0.25)
    assert torch.equal(part, shard)
    part.square().sum().backward()
    assert torch.equal(leaf.grad, whole / 2)


@pytest.mark.parametrize(("lengths", "heads"), [([4, 4], 4), ([3, 0, 5], 7), ([1, 2, 0, 2], 3)])
def test_values_and_adjoints(ranks, lengths, heads):
    ranks(len(lengths), check_values, lengths, heads)


def check_padding():
    sp_train.enable()
    x = torch.arange(14).view(2, 7)
    padded, padding = ops.pad(x, value=-1)
    assert padding == 2
    assert padded.tolist() == [[*row, -1, -1] for row in x.tolist()]
    assert torch.equal(ops.unpad(padded, padding), x)
    assert torch.equal(ops.padding_mask(7), ops.slice_sequence(padded)[0] >= 0)
    assert ops.pad(x, 0, multiple=5)[0].shape == (5, 7)
    assert ops.pad(padded)[0] is padded
    assert ops.unpad(x, 0) is x


def test_padding(ranks):
    ranks(3, check_padding)


def check_identity():
    sp_train.enable(size=1)
    x = torch.randn(2, 5, 3, 4)
    with count_traffic() as traffic:
        for name in set(ops.__all__) - {"pad", "unpad", "padding_mask"}:
            assert getattr(ops, name)(x) is x
        assert ops.pad(x)[0] is x
        assert ops.padding_mask(5).tolist() == [True] * 5
    assert not traffic.calls


def test_each_is_the_identity_in_a_group_of_one(ranks):
    ranks(2, check_identity)


def check_errors():
    sp_train.enable()
    x, rank = torch.zeros(2, 4, 2), dist.get_rank()
    for function, message in [
        (lambda: ops.slice_sequence(x, 3), "dim must be a dimension of x"),
        (lambda: ops.slice_sequence(x, lengths=[1, 2]), "lengths must be 2 counts"),
        (lambda: ops.gather_sequence(x, lengths=[3, 3]), "lengths must be 2 counts"),
        (lambda: ops.gather_sequence(x[rank:]), "differ in the shape of x apart from dim"),
        (lambda: ops.gather_sequence(x, 1 + 4 * rank), "dim"),
        (lambda: ops.gather_sequence_scatter_heads(x, 1, -2), "head_dim must be another dimension"),
        (lambda: ops.unpad(x, 5), "padding must be a whole number from 0 to 4"),
        (lambda: ops.pad(x, multiple=0), "multiple must be"),
    ]:
        with pytest.raises(SequenceParallelError, match=message):
            function()


def test_errors_name_the_argument(ranks):
    ranks(2, check_errors)
