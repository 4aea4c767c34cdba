"""The strategies on CUDA tensors. Needs only torch and pytest, and one GPU: the ranks share it, and talk over gloo."""

import pytest
import torch
import torch.distributed as dist

import sp_train
from sp_train.comm.groups import Group
from tests.support.dense import dense_attention, segments_of, visible

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs an NVIDIA GPU")]

DOCUMENTS = [700, 1, 37, 263]
LAYOUTS = [("ulysses", None), ("allgather", None), ("ring", None), ("allgather", 2), ("ring", 2)]


def errors(results, exact):
    return [float((got.double() - wanted).norm() / wanted.norm()) for got, wanted in zip(results, exact, strict=True)]


def compare(window):
    world, alone = dist.group.WORLD, Group()
    segments = segments_of([(length, length) for length in DOCUMENTS], window, 0)
    q, k, v, dout = (torch.randn(1, sum(DOCUMENTS), heads, 128).cuda().bfloat16() for heads in (14, 2, 2, 14))

    def run(function, *tensors):
        *inputs, grad = (x.detach().requires_grad_() for x in tensors)
        out = function(*inputs)
        return out.detach(), *torch.autograd.grad(out, inputs, grad)

    def dense(q, k, v):
        return dense_attention(q[0], k[0], v[0], visible(segments), 128**-0.5)[0][None]

    def ours(group, **layout):
        options = {"causal": True, "window": (window, None), "cu_seqlens": torch.tensor(segments.cu_q)}
        return lambda q, k, v: sp_train.attention(q, k, v, group=group, **options, **layout)

    def mine(tensors):
        return [x.tensor_split(world.size(), dim=1)[world.rank()] for x in tensors]

    exact = mine(run(dense, *(x.double() for x in (q, k, v, dout))))
    bounds = errors(mine(run(ours(alone), q, k, v, dout)), exact)
    assert max(bounds) < 2**-7
    for strategy, degree in LAYOUTS:
        found = errors(run(ours(world, strategy=strategy, head_degree=degree), *mine((q, k, v, dout))), exact)
        assert all(error <= 2 * bound for error, bound in zip(found, bounds, strict=True)), (strategy, found, bounds)


@pytest.mark.parametrize("window", [None, 300])
def test_bf16_error_is_at_most_twice_that_of_one_rank(ranks, window):
    ranks(4, compare, window)
