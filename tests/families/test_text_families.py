"""Soft caps, sinks, latent attention and mixtures of experts, against the unpatched model in one process."""

import pytest
import torch

from sp_train.models.families.tested import FAMILIES
from sp_train.models.families.vision import VISION_FAMILIES
from tests.families.configs import DENSE, EXPERTS, HYBRIDS, INDEXED, family_config
from tests.models.test_text_models import CONFIGS
from tests.support.parity import assert_same_step, check_cases, model_pair, rotating, text_batch, text_cases


def test_every_type_in_the_table_is_tested():
    assert FAMILIES.keys() - VISION_FAMILIES.keys() == {*CONFIGS, *HYBRIDS, *EXPERTS, *INDEXED, *DENSE}


def padded_and_packed(model_type, attention):
    cases = {name: text_cases()[name] for name in ("left padding", "holes", "packed and padded")}
    check_cases(*model_pair(family_config(model_type), attention), cases)


@pytest.mark.parametrize(("model_type", "attention"), rotating(EXPERTS | DENSE))
def test_padding_and_packing(ranks, model_type, attention):
    ranks(2, padded_and_packed, model_type, attention)


def auxiliary_loss(model_type, attention, keep_logits=False):
    model, plain = model_pair(family_config(model_type, output_router_logits=True), attention, keep_logits=keep_logits)
    model.activation_checkpointing_enable()
    cases = text_cases()
    documents = [sample["input_ids"].shape[1] for sample in cases["packed"][1]]
    rows = text_batch(documents)  # the packed documents in one batch, since the loss is no sum over documents
    for key in ("input_ids", "labels"):
        rows[key][rows["attention_mask"].bool()] = torch.cat([sample[key][0] for sample in cases["packed"][1]])
    pairs = [(cases[name][0], cases[name][0]) for name in ("one row", "right padding", "two tokens")]
    for batch, plain_batch in [*pairs, (cases["packed"][0], rows)]:
        got, wanted = model(**batch), plain(**plain_batch)
        torch.testing.assert_close(got.aux_loss, wanted.aux_loss, rtol=1e-5, atol=0)
        assert_same_step(got.loss, model, wanted.loss, plain)
        if not keep_logits:
            assert got.router_logits is None
        elif batch is pairs[0][0]:
            torch.testing.assert_close(got.router_logits, wanted.router_logits)


@pytest.mark.parametrize(
    ("model_type", "attention", "world"),
    [
        ("mixtral", "sp_ring", 4),  # two tokens leave two ranks with none
        ("gpt_oss", "sp_ulysses", 2),
        ("qwen2_moe", "sp_ring", 2),
        ("qwen3_moe", "sp_allgather", 2),
        ("qwen3_next", "sp_ulysses", 2),
        ("qwen3_5_moe_text", "sp_allgather", 2),
    ],
)
def test_the_routers_auxiliary_loss(ranks, model_type, attention, world):
    ranks(world, auxiliary_loss, model_type, attention)


def test_router_logits_are_whole_when_logits_are_kept(ranks):
    ranks(2, auxiliary_loss, "mixtral", "sp_ulysses", keep_logits=True)
