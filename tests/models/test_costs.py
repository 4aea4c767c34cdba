"""What a step sends, runs and holds: counted, never timed."""

from contextlib import contextmanager
from unittest.mock import patch

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from sp_train.kernels import Scores, select_kernel
from sp_train.memory.offload import HostStore
from tests.media.families import watching
from tests.support.parity import STRATEGIES, VOCABULARY, assert_same_step, model_pair, text_batch, text_config
from tests.support.traffic import count_traffic


class Operations(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.shapes = set()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        self.shapes |= {tuple(x.shape) for x in tree_leaves(result) if isinstance(x, torch.Tensor)}
        return result

    def most_rows(self, width):
        return max(torch.Size(shape[:-1]).numel() for shape in self.shapes if shape[-1:] == (width,))


@contextmanager
def kernel_forwards():
    kind = type(select_kernel(torch.empty(0, 1, 8), torch.empty(0, 1, 8), Scores(1.0)))
    with patch.object(kind, "forward", autospec=True, side_effect=kind.forward) as forward:
        yield forward


def collectives(layers, checkpointed, chunks):
    config = text_config(num_hidden_layers=layers)
    model, _ = model_pair(config, "sp_ulysses", head_chunks=chunks)
    if checkpointed:
        model.activation_checkpointing_enable()
    with count_traffic() as forward:
        loss = model(**text_batch([30, 11])).loss
    with count_traffic() as backward:
        loss.backward()
    return len(forward.data), len(backward.data), len(forward.metadata) + len(backward.metadata)


@pytest.mark.parametrize(("checkpointed", "chunks"), [(False, 1), (True, 1), (True, 3)])
def test_a_ulysses_layer_makes_two_collectives_each_way_and_none_for_metadata(ranks, checkpointed, chunks):
    one, three = (ranks(2, collectives, layers, checkpointed, chunks)[0] for layers in (1, 3))
    assert (three[0] - one[0], three[1] - one[1]) == (2 * 2 * chunks, 2 * 2 * chunks)
    assert one[2] == three[2] == 1  # the check that the ranks have the same batch


def recomputed_kernels(attention, reentrant, keep):
    model, _ = model_pair(text_config(), attention, keep_attention=keep)
    model.activation_checkpointing_enable({"use_reentrant": reentrant})
    loss = model(**text_batch([30, 11])).loss
    with kernel_forwards() as forward:
        loss.backward()
    return forward.call_count


@pytest.mark.parametrize(("attention", "reentrant"), [("sp_ulysses", False), ("sp_ring", True)])
def test_recomputation_never_runs_the_attention_kernel(ranks, attention, reentrant):
    assert ranks(2, recomputed_kernels, attention, reentrant, keep=True) == [0, 0]
    assert all(ranks(2, recomputed_kernels, attention, reentrant, keep=False))


def bytes_sent(attention, length):
    model, _ = model_pair(text_config(), attention)
    batch = text_batch([30, 11])
    batch = {
        key: torch.nn.functional.pad(x, (0, length - 30), value=-100 * (key == "labels")) for key, x in batch.items()
    }
    with count_traffic() as traffic, Operations() as operations:
        model(**batch).loss.backward()
    return traffic.sent, operations.most_rows(model.config.intermediate_size)


@pytest.mark.parametrize("attention", STRATEGIES)
def test_padding_is_neither_sent_nor_computed(ranks, attention):
    assert ranks(2, bytes_sent, attention, 30) == ranks(2, bytes_sent, attention, 300)


def widest_tensors(attention, training):
    tokens, tile = 2400, 90
    model, _ = model_pair(text_config(hidden_size=30, intermediate_size=44), attention, tile_tokens=tile)
    model.activation_checkpointing_enable()
    batch = text_batch([tokens])
    batch["labels"][:, :-800] = -100
    labelled = []
    model.lm_head.forward = watching(lambda x: labelled.append(x.shape[1]) or torch.nn.Linear.forward(model.lm_head, x))
    with Operations() as operations, torch.set_grad_enabled(training):
        loss = model.train(training)(**batch).loss
        if training:
            loss.backward()
    assert sum(labelled) == 800 // 4
    assert operations.most_rows(VOCABULARY) <= tile
    assert operations.most_rows(44) <= tile
    assert operations.most_rows(30) <= tokens // 4 + 4
    assert not [shape for shape in operations.shapes if sum(size >= tokens // 4 for size in shape) > 1]


@pytest.mark.slow
@pytest.mark.parametrize(("attention", "training"), [("sp_ulysses", True), ("sp_allgather", False), ("sp_ring", True)])
def test_no_whole_logits_no_whole_hidden_states_and_nothing_n_by_n(ranks, attention, training):
    ranks(4, widest_tensors, attention, training)


def by_layer(settings):
    """The layers that ran again, the shapes that each sent to the host, and whether attention ran again."""
    config = text_config("qwen2", num_hidden_layers=4, sliding_window=5, use_sliding_window=True, max_window_layers=1)
    model, plain = model_pair(config, "sp_ulysses", head_chunks=1, **settings)
    model.activation_checkpointing_enable()
    batch, recomputed, stores = text_batch([30]), set(), {}
    for index, layer in enumerate(model.model.layers):
        layer.input_layernorm.register_forward_hook(lambda *_, index=index: recomputed.add(index))
    with patch.object(HostStore, "put", autospec=True, side_effect=HostStore.put) as put:
        loss = model(**batch).loss
    for store, x in (call.args for call in put.call_args_list if call.args[1].numel()):
        stores.setdefault(store, []).append(tuple(x.shape))
    recomputed.clear()
    with kernel_forwards() as forward:
        assert_same_step(loss, model, plain(**batch).loss, plain)
    return sorted(recomputed), list(stores.values()), forward.called


INPUT, OUTPUT, LSE = (1, 15, 24), (15, 6, 8), (30, 3)


@pytest.mark.parametrize(
    ("settings", "recomputed", "offloaded", "attends_again"),
    [
        ({}, [0, 1, 2, 3], [], False),
        ({"offload_activations": True}, [0, 1, 2, 3], [[INPUT, OUTPUT, LSE]] * 4, False),
        ({"offload_activations": True, "keep_attention": False}, [0, 1, 2, 3], [[INPUT]] * 4, True),
        (
            {"offload_activations": 2, "keep_attention": 2, "keep_activations": 1},
            [0, 1, 2],
            [[INPUT, OUTPUT, LSE], [INPUT]],  # layer 0 has full attention, and layer 2 is the last that is recomputed
            True,
        ),
    ],
)
def test_each_layer_follows_its_policy(ranks, settings, recomputed, offloaded, attends_again):
    assert ranks(2, by_layer, settings)[0] == (recomputed, offloaded, attends_again)
