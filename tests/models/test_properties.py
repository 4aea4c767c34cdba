"""Draws model, tree, mask, positions, labels, tiles, checkpointing and strategy together, from a seed."""

import random

import pytest
import torch

from tests.families.configs import family_config, with_long_memory
from tests.support.parity import STRATEGIES, assert_same_step, model_pair, plain_loss, text_config
from tests.support.trees import draw_documents, rows

FAMILIES = ["llama", "gemma2", "gemma3_text", "gpt_oss", "mixtral", "deepseek_v3", "phi3", "qwen3_5_text"]
POSITIONS = [
    lambda count: count,
    lambda count: count / 4,
    lambda count: 3 * count,
    lambda count: count + 50 * (count > 9),
]


def draw_batch(draw):
    """A batch, and what the plain model runs in its place."""
    documents = draw_documents(draw)
    starts = [1] + [draw.randint(1, len(ids)) for ids in documents[1:]]
    form, change = draw.choice(["right", "left", "holes", "packed"]), draw.choice(POSITIONS)
    if form == "packed":
        samples = [rows([ids], labelled_from=[start]) for ids, start in zip(documents, starts, strict=True)]
        for sample in samples:
            sample["position_ids"] = change(sample["position_ids"])
        return {key: torch.cat([sample[key] for sample in samples], 1) for key in samples[0]}, samples
    batch = rows(documents, "left" if form == "left" else "right", starts)
    batch["position_ids"] = change(batch["position_ids"])
    if form == "holes":
        row, column = draw.randrange(len(documents)), draw.randrange(2, batch["labels"].shape[1] + 1)
        batch["attention_mask"][row, column : column + 2] = 0
        batch["labels"][row, column : column + 3] = -100
    return batch, [batch]


def drawn_step(seed, size):
    draw = random.Random(seed)
    family, attention = draw.choice(FAMILIES), draw.choice(STRATEGIES)
    settings = {
        "tile_tokens": draw.choice([None, 3, 16]),
        "tiled_mlp": draw.choice([None, True, False]),
        "keep_attention": draw.random() < 0.7,
        "keep_logits": draw.random() < 0.2,
        "head_chunks": draw.choice([None, 2]),
        "tiled_layers": draw.random() < 0.5,
        "keep_activations": draw.choice([0, 0, 1]),
        "offload_activations": draw.choice([False, False, 1]),
    }
    config = text_config() if family == "llama" else family_config(family)
    model, plain = model_pair(config, attention, with_long_memory, size=size, **settings)
    if (reentrant := draw.choice([None, False, True])) is not None:
        model.activation_checkpointing_enable({"use_reentrant": reentrant})
    for turn in range(2):
        batch, samples = draw_batch(draw)
        what = f"seed {seed}, batch {turn}: {family} on {attention} with {settings}"
        assert_same_step(model(**batch).loss, model, plain_loss(plain, samples), plain, what)


def drawn_steps(seeds, size):
    for seed in seeds:
        drawn_step(seed, size)


@pytest.mark.parametrize(
    ("world", "size", "seeds"),
    [
        (2, 2, range(12)),
        pytest.param(3, 3, range(100, 112), marks=pytest.mark.slow),
        pytest.param(4, 4, range(200, 212), marks=pytest.mark.slow),
        pytest.param(4, 2, range(300, 312), marks=pytest.mark.slow),
    ],
    ids=["2 ranks", "3 ranks", "4 ranks", "two groups"],
)
def test_every_gradient_is_the_plain_models(ranks, world, size, seeds):
    ranks(world, drawn_steps, seeds, size)
