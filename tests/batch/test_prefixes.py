"""The prefix tree alone, against a dense mask."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from sp_train import UnsupportedModelError
from sp_train.batch.prefixes import SHORTEST_BRANCH, find_tree, may_share
from sp_train.layout.ranges import banded
from tests.support.trees import draw_documents


def joined(documents):
    return torch.cat(documents), torch.tensor([0, *map(len, documents)]).cumsum(0)


def tree_of(documents, **options):
    ids, cu_seqlens = joined(documents)
    return find_tree(ids[:, None], cu_seqlens, **options)


def words(length, seed):
    return torch.randint(1000, (length,), generator=torch.Generator().manual_seed(seed))


@settings(max_examples=60, deadline=None, derandomize=True)
@given(st.randoms(use_true_random=False), st.sampled_from([None, 0, 5, 40]))
def test_every_token_sees_the_keys_of_its_own_document(random, window):
    documents = draw_documents(random, most=9)
    ids, cu_seqlens = joined(documents)
    tree = tree_of(documents)
    assert may_share(ids, cu_seqlens) == (tree is not None)
    if tree is None:
        return
    ranges = banded(cu_seqlens, cu_seqlens, window, 0)
    tree.check(ranges)
    mask = tree.mask(ranges)
    assert torch.equal(ids[tree.token][tree.position], ids)
    for token, position in enumerate(tree.position.tolist()):
        seen = sorted(key for term in mask.terms for key in range(term.lo[position], term.hi[position]))
        assert seen == sorted(tree.position[ranges.lo[token] : ranges.hi[token]].tolist())


def test_a_trajectory_of_many_turns_takes_few_terms_and_each_turn_once():
    turns = [words(20, seed) for seed in range(64)]
    documents = [torch.cat([*turns[: turn + 1], 1000 + words(5, 100 + turn)]) for turn in range(64)]
    tree = tree_of(documents)
    assert len(tree.token) == 64 * 25
    assert tree.spans.shape[1] <= 1 + math.log2(64)


def test_what_would_not_pay_is_not_shared():
    system = words(30, 0)
    assert tree_of([torch.cat([system, words(1000, seed)]) for seed in (1, 2, 3)]) is None
    assert tree_of([torch.cat([system[: SHORTEST_BRANCH - 1], words(2, seed)]) for seed in (1, 2)]) is None


def test_no_fork_lies_inside_an_image():
    documents = [torch.cat([words(30, 0), words(6, seed)]) for seed in (1, 2)]
    inside = torch.zeros(2, 36, dtype=torch.bool)
    inside[1, 25:33] = True  # the second document's image is tokens 24 to 32
    assert len(tree_of(documents, joined=inside.flatten()).token) == 72 - 24


def test_a_mask_that_sees_past_a_fork_is_refused():
    documents = [torch.cat([words(30, 0), words(6, seed)]) for seed in (1, 2)]
    cu_seqlens = joined(documents)[1]
    with pytest.raises(UnsupportedModelError, match="share_prefixes=False"):
        tree_of(documents).check(banded(cu_seqlens, cu_seqlens, None, 1))
