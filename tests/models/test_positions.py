"""Positions as people change them to extend a model's context, and gradients and labels at a call's edges."""

import pytest
import torch
from torch.nn.functional import cross_entropy

import sp_train
from sp_train.batch.unpadded import unpad
from tests.families.configs import family_config
from tests.media.families import sample, vision_pair
from tests.support.parity import assert_exact, assert_same_step, model_pair, packed, text_batch, text_config

COUNT = torch.arange(24)[None]
POSITIONS = {
    "interpolated": COUNT / 4,
    "interpolated and rounded": COUNT // 4,
    "stretched": COUNT * 3,
    "with a gap": COUNT + 100 * (COUNT >= 10),
}


def odd_positions(model, plain, batch, names=tuple(POSITIONS)):
    """The plain model sees borders at jumps only with no mask and no cache, and checkpointing takes its cache."""
    unmasked = {key: value for key, value in batch.items() if key != "attention_mask"}
    calls = [batch | {"attention_mask": torch.ones_like(COUNT)}, unmasked, unmasked | {"use_cache": False}]
    for name in names:
        for index, call in enumerate(calls):
            inputs = call | {"position_ids": POSITIONS[name]}
            assert_same_step(model(**inputs).loss, model, plain(**inputs).loss, plain, f"{name}, call {index}")
    for one in (model, plain):
        one.activation_checkpointing_enable()
    inputs = unmasked | {"position_ids": POSITIONS["with a gap"]}
    assert_same_step(model(**inputs).loss, model, plain(**inputs).loss, plain, "checkpointed")


def text_positions(lean, size):
    sp_train.register_adapter("llama", sp_train.Adapter(lean=lean))
    odd_positions(*model_pair(text_config(), "sp_ring", size=size), text_batch([24]))


@pytest.mark.parametrize(("world", "lean"), [(2, True), (2, False), pytest.param(4, True, marks=pytest.mark.slow)])
def test_positions_that_do_not_rise_by_one(ranks, world, lean):
    ranks(world, text_positions, lean, 2)


def indexed_positions():
    odd_positions(*model_pair(family_config("deepseek_v32"), "sp_ring"), text_batch([24]), ["with a gap"])


def test_an_indexer_sees_across_a_gap(ranks):
    ranks(2, indexed_positions)


def vision_positions(family):
    odd_positions(*vision_pair(family), sample(family, 24), ["with a gap"])


@pytest.mark.parametrize("family", ["llava", "qwen2_5_vl", "qwen3_vl"])
def test_families_differ_in_when_a_gap_is_a_border(ranks, family):
    ranks(2, vision_positions, family)


@pytest.mark.parametrize(
    ("positions", "cu_seqlens"),
    [
        ([0, 1, 2, 0, 0, 1], [0, 3, 4, 6]),
        ([2, 3, 2, 2, 3, 4], [0, 2, 3, 6]),
        ([0, 0, 1, 1, 0, 0, 1], [0, 4, 7]),
        ([0, 0.5, 1, 0, 0.5], [0, 3, 5]),
        ([0, 1, 9, 10, 0, 7], [0, 4, 6]),
    ],
)
def test_a_document_begins_where_positions_restart(positions, cu_seqlens):
    positions = torch.tensor([positions])
    assert unpad({"input_ids": positions, "position_ids": positions}).cu_seqlens.tolist() == cu_seqlens


def embeddings(lean, size):
    sp_train.register_adapter("llama", sp_train.Adapter(lean=lean))
    model, plain = model_pair(text_config(), "sp_ulysses", size=size)
    for lengths in ([19, 7], [2]):
        batch = text_batch(lengths)
        embeds = plain.get_input_embeddings()(batch.pop("input_ids")).detach()
        mine, theirs = (embeds.clone().requires_grad_() for _ in range(2))
        assert_same_step(
            model(**batch, inputs_embeds=mine).loss, model, plain(**batch, inputs_embeds=theirs).loss, plain
        )
        assert_exact({"embeds": mine.grad}, {"embeds": theirs.grad})


@pytest.mark.parametrize(("world", "lean", "size"), [(2, False, 2), (4, True, 4), (4, True, 2)])
def test_every_rank_gets_the_whole_gradient_of_inputs_embeds(ranks, world, lean, size):
    ranks(world, embeddings, lean, size)


def unshifted(logits, labels, **_):
    return cross_entropy(logits.flatten(0, 1), labels.flatten(), reduction="sum")


def shifted(logits, labels, **_):
    return unshifted(logits[:, :-1], labels[:, 1:])


def own_losses(size):
    model, plain = model_pair(text_config(), "sp_allgather", size=size)
    documents = [text_batch([length], seed=length) for length in (9, 14)]
    for document in documents:
        document["labels"] = document["input_ids"]
    left = text_batch([9, 14], side="left")
    left["labels"] = left["input_ids"].masked_fill(left["attention_mask"] == 0, -100)
    for loss_function in (unshifted, shifted):
        model.loss_function = plain.loss_function = loss_function
        assert_same_step(model(**documents[0]).loss, model, plain(**documents[0]).loss, plain)
        alone = sum(plain(**document).loss for document in documents)
        assert_same_step(model(**packed(documents)).loss, model, alone, plain, f"packed, {loss_function}")
    model.loss_function = plain.loss_function = unshifted
    assert_same_step(model(**left).loss, model, plain(**left).loss, plain, "left padding")


@pytest.mark.parametrize("world", [2, 4])
def test_a_loss_function_gets_the_labels_that_it_would_get_alone(ranks, world):
    ranks(world, own_losses, 2)
