"""Documents that begin alike, and a count of the tokens that a model really runs."""

import contextlib

import torch
import torch.distributed as dist
from torch.nn.utils.rnn import pad_sequence

from sp_train.models.sharding import sharding_of
from tests.support.parity import VOCABULARY


def draw_documents(random, most=5):
    """Each goes on from a part of an earlier one: all of it, none of it, or any length between."""
    documents = []
    for _ in range(random.randint(1, most)):
        parent = random.choice(documents) if documents else []
        shared = parent[: random.choice([0, len(parent), random.randint(0, len(parent)), max(len(parent) - 3, 0)])]
        own = random.choice([0, 1, 4, 18, 23] if len(shared) > 1 else [2, 18, 37])
        documents.append(shared + [random.randrange(3, VOCABULARY) for _ in range(own)])
    return [torch.tensor(document) for document in documents]


def branching(prefix=24, forks=(7, 1, 0), deeper=(3, 5)):
    """Documents with one prefix, of which the last `deeper` ones share 17 tokens more. Also how many are distinct."""
    generator = torch.Generator().manual_seed(0)
    root, limb = (torch.randint(20, VOCABULARY, (length,), generator=generator) for length in (prefix, 17))

    def leaf(index, length):  # no two begin alike
        return torch.randint(20, VOCABULARY, (length,), generator=generator).index_fill(
            0, torch.arange(min(length, 1)), 3 + index
        )

    documents = [torch.cat([root, leaf(index, length)]) for index, length in enumerate(forks)]
    documents += [torch.cat([root, limb, leaf(index, length)]) for index, length in enumerate(deeper)]
    return documents, prefix + sum(forks) + (17 + sum(deeper) if deeper else 0)


def rows(documents, side="right", labelled_from=None):
    """Padded rows, each counted from position 0. Row `i` has labels from its token `labelled_from[i]` on."""
    starts = labelled_from or [1] * len(documents)
    labels = [
        ids.masked_fill(torch.arange(len(ids)) < start, -100) for ids, start in zip(documents, starts, strict=True)
    ]

    def pad(tensors, value):
        return pad_sequence(tensors, batch_first=True, padding_value=value, padding_side=side)

    return {
        "input_ids": pad(documents, 0),
        "labels": pad(labels, -100),
        "attention_mask": pad([torch.ones_like(ids) for ids in documents], 0),
        "position_ids": pad([torch.arange(len(ids)) for ids in documents], 0),
    }


@contextlib.contextmanager
def tokens_run(model):
    """A list that gets, for each forward, how many tokens the group's ranks have put through the first layer."""
    counts, sharding = [], sharding_of(model)

    def note(_, args, kwargs):
        count = torch.tensor((args[0] if args else kwargs["hidden_states"]).shape[1])
        dist.all_reduce(count, group=sharding.group.handle)
        counts.append(int(count))

    with sharding.parts.layers[0].register_forward_pre_hook(note, with_kwargs=True):
        yield counts
