"""The families that hear: how their audio is divided, shared and refused. Parity is in test_families.py."""

from unittest import mock

import peft
import pytest
import torch

import sp_train
from sp_train.models.media import encoding
from tests.media.families import (
    AUDIO,
    HEARING_FAMILIES,
    audio,
    audio_cases,
    image,
    large_gemma4,
    packed,
    padded,
    sample,
    talking,
    video,
    vision_config,
    vision_pair,
    watching,
)
from tests.media.test_division import most_rows
from tests.media.test_loading import train_plain, trainer_for, values_of
from tests.media.tiers import daily
from tests.models.test_shared_media import OWN, asking
from tests.support.parity import assert_same_step, check_cases, plain_loss, text_cases
from tests.support.training import assert_same_training, whole_weights
from tests.support.trees import tokens_run

OMNI2, OMNI3 = "qwen2_5_omni_thinker", "qwen3_omni_moe_thinker"


def shares(family, frames):
    """How many frames this rank's tower is handed."""
    model, plain = vision_pair(family)
    batch, seen = sample(family, 2, audio(frames), image(), 3), []
    model.model.audio_tower.register_forward_pre_hook(watching(lambda _, args: seen.append(args[0].numel() // 8)))
    assert_same_step(model(**batch).loss, model, plain(**batch).loss, plain)
    return sum(seen)


def test_a_clip_divides_evenly(ranks):
    assert ranks(2, shares, OMNI3, 800) == [400, 400]


def test_gemma4s_pieces_take_along_what_their_features_reach(ranks):
    """Four pieces of 192 frames, padded to the longest, which has 40 more before and 8 after."""
    assert ranks(2, shares, "gemma4", 768) == [480, 480]


def longest_tensor(family):
    config = vision_config(family)
    config.text_config.hidden_size = 72  # no other width is the same as the hidden states'
    if "omni" in family:
        config.audio_config.output_dim, config.text_config.num_attention_heads = 72, 9
    model, plain = vision_pair(family, config=config)
    batch = sample(family, 9, audio(1900), 9)
    tokens = batch["input_ids"].shape[1]
    assert most_rows(plain, batch, 72) >= tokens
    assert most_rows(model, batch, 72) <= tokens // 2 + 60  # a rank's share, and one piece


@pytest.mark.parametrize("family", ["gemma4", OMNI2])
@pytest.mark.slow
def test_no_rank_embeds_the_whole_sequence(ranks, family):
    ranks(2, longest_tensor, family)


def questions(family):
    model, plain = vision_pair(family, "sp_ring")
    samples = asking(family, 17, image(2, 1), talking(2, 210) if "omni" in family else audio(210), 2)
    shared = samples[0]["input_ids"].shape[1] - OWN[0]
    with tokens_run(model) as counts:
        assert_same_step(model(**packed(samples)).loss, model, plain_loss(plain, samples), plain, "the same")
        samples[1]["input_features"].flatten()[-1] += 1  # the ids stay equal
        assert_same_step(model(**padded(samples)).loss, model, plain_loss(plain, samples), plain, "other audio")
    assert counts[0] == shared + sum(OWN) < counts[1] < 2 * shared + sum(OWN)


@pytest.mark.parametrize("family", daily(HEARING_FAMILIES, "gemma4", OMNI3))
def test_rows_share_a_clip_only_if_all_its_values_are_equal(ranks, family):
    ranks(2, questions, family)


def with_lora(model):
    torch.manual_seed(1)
    linears = [name for name, module in model.named_modules() if isinstance(module, torch.nn.Linear)]
    config = peft.LoraConfig(r=2, lora_alpha=1, target_modules=linears[:-1], init_lora_weights=False)
    return peft.get_peft_model(model, config)


@mock.patch.object(encoding, "CPU_CHUNK", 8 * 1600)
def lora(family):
    model, plain = vision_pair(family, prepare=with_lora)
    model.activation_checkpointing_enable()
    rows = [sample(family, 1, video(3), 2, image(1, 2), 2)]
    cases = {"audio": audio_cases(family)["packed"]} if family in HEARING_FAMILIES else {"video": (rows[0], rows)}
    check_cases(model, plain, cases)


@pytest.mark.parametrize("family", daily([*HEARING_FAMILIES, "muse_glimmer"], "gemma4"))
def test_lora_everywhere_with_checkpointing_by_chunks(ranks, family):
    ranks(2, lora, family)


def own_collator(family, folder):
    model, plain = vision_pair(family)
    rows = [sample(family, 2, audio(400), 3, seed=1), sample(family, 1, image(2, 1), audio(40), 2, seed=2)]
    start, whole = whole_weights(plain), padded(rows)
    trainer = trainer_for(model, folder, rows, padded)
    (batch,) = trainer.get_train_dataloader()
    assert 0 < values_of(batch, ["audio"]) < 0.7 * whole["input_features"].count_nonzero()
    assert all(torch.equal(torch.cat([batch[key]]), tensor) for key, tensor in whole.items())
    trainer.train()
    assert_same_training(whole_weights(model), train_plain(plain, [whole]), start)


@pytest.mark.parametrize("family", daily(["gemma4", OMNI2], OMNI2))
def test_a_trainers_reading_rank_sends_each_rank_only_its_audio(ranks, family, tmp_path):
    ranks(2, own_collator, family, tmp_path)


def refusals():
    def refused(model, batch, message):
        with pytest.raises(sp_train.SequenceParallelError, match=message):
            model(**batch)

    for family, key in (("gemma4", "input_features_mask"), (OMNI2, "feature_attention_mask")):
        model, plain = vision_pair(family)
        batch = sample(family, 2, audio(40), image(1, 2), 3)
        fewer, late = batch["input_ids"].clone(), batch[key].clone()
        fewer[0, (fewer[0] == AUDIO).nonzero()[-1]], late[0, 0] = 7, 0
        refused(model, batch | {"input_ids": fewer}, "9 audio tokens, which do not match its 10|tokens do not match")
        refused(model, batch | {key: None}, "must describe the same clips|feature_attention_mask. Pass")
        refused(model, batch | {key: late}, "padding before a clip's end")
        assert_same_step(model(**batch).loss, model, plain(**batch).loss, plain, "afterwards")

    model, _ = vision_pair("gemma4", config=large_gemma4())
    refused(model, sample("gemma4", 2, audio(8), 3), "no tower for audio")
    batch = sample("gemma4", 2, image(1, 2), 3)
    refused(model, batch | {"image_position_ids": None}, "pixel_values needs image_position_ids")


def test_bad_input_is_an_error_on_every_rank(ranks):
    ranks(2, refusals)


def made_by_the_caller():
    model, plain = vision_pair("gemma4")
    batch = padded([sample("gemma4", 2, image(2, 1), audio(30), 3), sample("gemma4", 4, seed=1)])

    def with_features(model):
        features = model.model.get_image_features(batch["pixel_values"], batch["image_position_ids"])
        return batch | {"pixel_values": None, "mm_encoder_outputs": {"image": features}}

    def with_embeddings(model):
        ids, text = batch["input_ids"], model.model.language_model
        embedded = {"inputs_embeds": text.embed_tokens(ids), "per_layer_inputs": text.get_per_layer_inputs(ids)}
        return batch | embedded | {"input_ids": None}

    for make in (with_features, with_embeddings):
        assert_same_step(model(**make(model)).loss, model, plain(**make(plain)).loss, plain, make.__name__)


def test_audio_beside_features_or_embeddings_that_the_caller_made(ranks):
    ranks(2, made_by_the_caller)


def text_with_holes():
    for family in (OMNI2, OMNI3):
        check_cases(*vision_pair(family), {"holes": text_cases()["holes"]})


def test_omni_counts_the_positions_of_text_by_the_mask(ranks):
    ranks(2, text_with_holes)
