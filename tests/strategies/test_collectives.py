"""The differentiable collectives, against plain indexing of the whole tensors under autograd."""

import torch
import torch.distributed as dist

from sp_train.comm.collectives import all_gather, gather_integers
from sp_train.comm.groups import Group
from sp_train.comm.heads import Splits, heads_to_tokens, tokens_to_heads
from tests.support.traffic import count_traffic

TOKENS = [3, 0, 5]


def compare(sharded, plain, held):
    """`plain(whole, rank)` is what `sharded(held(whole, rank))` should be. Gradients are of the sum over ranks."""
    rank, whole = dist.get_rank(), torch.randn(8, 4, 2, 3, dtype=torch.float64, requires_grad=True)
    expected = [plain(whole, other) for other in range(3)]
    douts = [torch.randn_like(x) for x in expected]
    (dwhole,) = torch.autograd.grad(expected, whole, douts)
    mine = held(whole, rank)
    got = sharded(mine)
    torch.testing.assert_close(got, expected[rank])
    torch.testing.assert_close(torch.autograd.grad(got, mine, douts[rank])[0], held(dwhole, rank))


def own_tokens(whole, rank):
    return whole.split(TOKENS)[rank]


def check_heads():
    group = Group.of(dist.group.WORLD)
    disjoint, repeated = [range(1), range(1, 1), range(1, 4)], [range(2), range(1, 3), range(1, 4)]
    for heads in (disjoint, repeated):
        splits = Splits(TOKENS, heads)

        def own_heads(whole, rank, heads=heads):
            return whole[:, list(heads[rank])]

        with count_traffic() as traffic:
            compare(
                lambda x, splits=splits: sum(tokens_to_heads([(x, splits), (2 * x, splits)], group)) / 3,
                own_heads,
                own_tokens,
            )
        assert len(traffic) == 2  # one each way, for both tensors
        if heads is disjoint:
            compare(lambda x, splits=splits: heads_to_tokens([(x, splits)], group)[0], own_tokens, own_heads)


def test_tokens_for_heads_with_uneven_empty_and_repeated_shares(ranks):
    ranks(3, check_heads)


def check_gather():
    group = Group.of(dist.group.WORLD)
    with count_traffic() as traffic:
        compare(lambda x: all_gather(x, TOKENS, group), lambda whole, rank: whole * 1, own_tokens)
        assert gather_integers([group.rank, -(2**40)], group) == [[rank, -(2**40)] for rank in range(3)]
        assert all_gather(torch.tensor([group.rank > 0]), [1] * 3, group).tolist() == [False, True, True]
        assert all_gather(torch.empty(0, 2), [0] * 3, group).shape == (0, 2)
    assert not any("all_to_all" in call.name for call in traffic.calls)

    counts = [0, 2**18, 1]  # padding would be most of a native all-gather
    with count_traffic() as traffic:
        gathered = all_gather(torch.full([counts[group.rank]], float(group.rank)), counts, group)
    assert torch.equal(gathered, torch.arange(3.0).repeat_interleave(torch.tensor(counts)))
    assert [call.name for call in traffic.calls] == ["all_to_all_single"]


def test_all_gather_is_native_unless_an_all_to_all_saves_bytes(ranks):
    ranks(3, check_gather)
