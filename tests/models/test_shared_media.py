"""Rows that begin with the same images or video share their tokens and their encoding. Other pixels share nothing."""

import pytest
import torch

from tests.generation.checks import check_greedy
from tests.media.families import image, packed, padded, sample, video, vision_pair
from tests.support.parity import assert_same_step, plain_loss
from tests.support.trees import tokens_run

OWN = (3, 6, 1)


def asking(family, *parts):
    """Samples that are the same up to a question each."""
    samples = [sample(family, *parts, length) for length in OWN]
    for index, (row, length) in enumerate(zip(samples, OWN, strict=True)):
        row["input_ids"][0, -length] = row["labels"][0, -length] = 10 + index
    return samples


def questions(family, attention):
    model, plain = vision_pair(family, attention)
    model.activation_checkpointing_enable()
    samples = asking(family, 17, video(3), 2, image(2, 2), 2)
    shared = samples[0]["input_ids"].shape[1] - OWN[0]
    with tokens_run(model) as counts:
        for name, batch in {"padded": padded(samples), "packed": packed(samples)}.items():
            assert_same_step(model(**batch).loss, model, plain_loss(plain, samples), plain, name)
    assert counts == [shared + sum(OWN)] * 2

    # One value of one row's last image is enough to part it from the others.
    samples[1]["pixel_values"].flatten()[-1] += 1
    with tokens_run(model) as counts:
        assert_same_step(model(**padded(samples)).loss, model, plain_loss(plain, samples), plain, "other pixels")
    assert shared + sum(OWN) < counts[0] < 2 * shared + sum(OWN)


@pytest.mark.parametrize(
    ("family", "attention"),
    [
        ("qwen3_vl", "sp_ring"),
        ("gemma3", "sp_allgather"),
        pytest.param("qwen2_5_vl", "sp_ulysses", marks=pytest.mark.slow),
        pytest.param("smolvlm", "sp_ring", marks=pytest.mark.slow),
    ],
)
def test_questions_about_the_same_media(ranks, family, attention):
    ranks(2, questions, family, attention)


def prompts(family):
    model, plain = (one.eval() for one in vision_pair(family, "sp_ring"))
    samples = [sample(family, 3, image(2, 2), 4) for _ in range(3)]
    samples[2]["pixel_values"] = torch.randn_like(samples[2]["pixel_values"])
    batch = {key: value for key, value in padded(samples, "left").items() if key != "labels"}
    with tokens_run(model) as counts:
        check_greedy(model, plain, batch)
    assert counts[0] == 2 * batch["input_ids"].shape[1]


@pytest.mark.parametrize("family", ["qwen3_vl", "gemma3"])
def test_a_prompt_repeats_only_if_its_pixels_do(ranks, family):
    ranks(2, prompts, family)
