"""Rows that begin alike run once through every mixer and indexer. Trees, families and settings come from a seed."""

import random
from unittest import mock

import peft
import pytest
import torch
import torch.distributed as dist

import sp_train
from sp_train.batch import prefixes
from sp_train.models.families import tested
from sp_train.models.sharding import sharding_of
from tests.families.configs import slow
from tests.generation.checks import check_greedy
from tests.hybrids.models import VARIANTS, config_of, hybrid_pair, with_ngrams
from tests.models.test_shared_media import questions
from tests.support.parity import STRATEGIES, VOCABULARY, assert_exact, build, gradients, packed, plain_loss
from tests.support.training import assert_same_training, fresh_engines, whole_weights, zero
from tests.support.trees import branching, rows, tokens_run

SLOW = pytest.mark.slow


def draw_tree(draw):
    """Each document goes on from a part of an earlier one. Forks may be one token apart, and fall inside any chunk."""

    def tokens(count):
        return [draw.randrange(3, VOCABULARY) for _ in range(count)]

    documents = [tokens(draw.choice([9, 21, 70]))]
    for _ in range(draw.randint(2, 6)):
        parent = draw.choice([documents[-1], draw.choice(documents)])
        shared = draw.choice([len(parent), len(parent) - 1, len(parent) - 2, draw.randint(2, len(parent))])
        documents.append(parent[: max(shared, 2)] + tokens(draw.choice([0, 1, 2, 3, 11])))
    documents += [tokens(5)] * draw.randint(0, 2)  # a second root
    draw.shuffle(documents)
    return [torch.tensor(ids) for ids in documents]


def distinct_tokens(documents):
    return len({tuple(ids[:length].tolist()) for ids in documents for length in range(1, len(ids) + 1)})


def draw_batch(draw):
    """A batch, what the plain model runs in its place, and how many tokens are distinct, where that is plain to see."""
    documents, form = draw_tree(draw), draw.choice(["right", "left", "holes", "packed"])
    starts = [draw.randint(1, len(ids) - 1) for ids in documents]
    if form == "packed":
        samples = [rows([ids], labelled_from=[start]) for ids, start in zip(documents, starts, strict=True)]
        return packed(samples), samples, distinct_tokens(documents)
    batch = rows(documents, "left" if form == "left" else "right", starts)
    if form == "holes":  # in most rows alike, so that padding lies inside a shared part
        column = draw.randint(2, 7)
        batch["attention_mask"][1:, column : column + 2] = 0
        batch["labels"][1:, column : column + 3] = -100
    return batch, [batch], distinct_tokens(documents) if form == "right" else None


def with_lora(model):
    torch.manual_seed(1)
    targets = r".*\.(in_proj|in_proj_qkvz?|q_proj|kv_b_proj)"
    return peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules=targets, init_lora_weights=False))


def drawn_step(seed, size):
    """Each group adds up the gradients of two batches of its own."""
    draw, variant = random.Random(seed), list(VARIANTS)[seed % len(VARIANTS)]
    settings = {
        "tile_tokens": draw.choice([None, 5, 16]),
        "keep_attention": draw.random() < 0.7,
        "tiled_layers": draw.random() < 0.4 and tested.tested_adapter(config_of(variant)).tiled_layers,
        "offload_activations": draw.random() < 0.3,
    }
    model, plain = hybrid_pair(variant, draw.choice(STRATEGIES), size=size, **settings)
    if (reentrant := draw.choice([None, False, True])) is not None:
        model.activation_checkpointing_enable({"use_reentrant": reentrant})
    if draw.random() < 0.25:
        model, plain = with_lora(model), with_lora(plain)
    what, groups = f"seed {seed}: {variant} with {settings}", dist.get_world_size() // size

    for turn in range(2 * groups):
        batch, samples, distinct = draw_batch(draw)
        wanted = plain_loss(plain, samples)
        (wanted / groups).backward()
        if turn % groups == sharding_of(model).group.index:
            with tokens_run(model) as counts:
                loss = model(**batch).loss
            loss.backward()
            torch.testing.assert_close(loss, wanted, rtol=1e-5, atol=1e-7, msg=lambda text: f"{what}: {text}")
            assert distinct is None or counts == [distinct], f"{what}: {counts} for {distinct}"
    assert_exact(gradients(model, averaged=True), gradients(plain), what)


def at_every_fork(function, seeds, *arguments):
    """By default, forks that are only a few tokens apart are merged. Here the branch between them is run too."""
    with mock.patch.multiple(prefixes, SHORTEST_BRANCH=1, LEAST_SAVING=0):
        for seed in seeds:
            function(seed, *arguments)


@pytest.mark.parametrize(
    ("world", "size", "seeds"),
    [
        (2, 2, [1, 3, 9, 12]),
        pytest.param(3, 3, range(32, 48, 2), marks=SLOW),
        pytest.param(4, 2, range(49, 64, 2), marks=SLOW),
    ],
    ids=["2 ranks", "3 ranks", "two groups"],
)
def test_every_gradient_is_the_plain_models(ranks, world, size, seeds):
    ranks(world, at_every_fork, drawn_step, seeds, size)


def drawn_generation(seed):
    variants = [name for name in VARIANTS if name != "falcon_h1"]
    draw, variant = random.Random(seed), variants[seed % len(variants)]
    pair = hybrid_pair(variant, draw.choice(STRATEGIES), decode_by_rows=seed % 2 == 1)
    model, plain = (one.eval() for one in pair)
    documents = draw_tree(draw)
    batch = {key: value for key, value in rows(documents, "left").items() if key in ("input_ids", "attention_mask")}
    with tokens_run(model) as counts:
        check_greedy(model, plain, batch, what=f"seed {seed}: {variant}")
    # Each row runs its last token itself. With a bias, rows with unequal padding before them differ.
    assert "biased" in variant or counts[0] <= distinct_tokens(documents) + len(documents), variant
    batch["attention_mask"][draw.randrange(len(documents)), -4:-2] = 0
    check_greedy(model, plain, batch, [draw.choice([5, 13])], f"seed {seed}: {variant}, with a hole")


@pytest.mark.parametrize(
    ("world", "seeds"), [(2, [8, 11]), pytest.param(3, [17, 20, 21, 22, 24, 27, 29], marks=SLOW)], ids=["2", "3"]
)
def test_generate_gives_the_plain_models_tokens_and_logits(ranks, world, seeds):
    ranks(world, at_every_fork, drawn_generation, seeds)


@SLOW
@pytest.mark.parametrize("family", ["qwen3_5", "qwen4"])
def test_questions_about_one_video(ranks, family):
    ranks(2, questions, family, "sp_auto")


def under_zero3(variant):
    """The groups take turns to share, and so differ in their numbers of kernel calls."""
    import deepspeed

    fresh_engines()
    sp_train.enable(size=2, tile_tokens=8)
    model, plain = (with_ngrams(build(config_of(variant), name)) for name in ("sp_auto", "eager"))
    sp_train.parallelize(model).activation_checkpointing_enable()
    config = zero(3, train_micro_batch_size_per_gpu=1, gradient_accumulation_steps=2, gradient_clipping=0.0)
    engine, *_ = deepspeed.initialize(model=model, optimizer=torch.optim.SGD(model.parameters(), 0.5), config=config)
    optimizer, start = torch.optim.SGD(plain.parameters(), 0.5), whole_weights(plain)
    batches = [rows(branching()[0]), rows([torch.arange(5, 7)])]
    for turn in range(2):
        engine.backward(engine(**batches[(dist.get_rank() // 2 + turn) % 2]).loss)
        engine.step()
    (sum(plain(**batch).loss for batch in batches) / 2).backward()
    optimizer.step()
    assert_same_training(whole_weights(model), whole_weights(plain), start)


@SLOW
@pytest.mark.parametrize("variant", ["n-grams", "glm_moe_dsa"])
def test_one_group_shares_and_the_other_does_not_under_zero3(ranks, variant):
    ranks(4, under_zero3, variant)


def in_bf16(variant):
    """Against fp32, sharing is no further off than twice the plain model in bf16."""
    model, plain = (one.bfloat16() for one in hybrid_pair(variant))
    exact = with_ngrams(build(config_of(variant))).bfloat16().float()
    documents, distinct = branching()
    with tokens_run(model) as counts:
        for one in (model, plain, exact):
            one(**rows(documents)).loss.backward()
    found = [gradients(one, averaged=one is model) for one in (model, plain, exact)]
    ours, theirs, wanted = (torch.cat([grad.flatten().float() for grad in each.values()]) for each in found)
    assert counts == [distinct] and (ours - wanted).norm() <= 2 * (theirs - wanted).norm()


@pytest.mark.parametrize("variant", ["qwen3_5_text", slow("nemotron_h"), slow("qwen4_text")])
def test_bf16(ranks, variant):
    ranks(2, in_bf16, variant)
