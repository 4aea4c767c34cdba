"""Rows that begin alike are run once, and give what the plain model gives."""

import logging

import pytest
import torch
import torch.distributed as dist

import sp_train
from tests.families.configs import family_config, with_long_memory
from tests.generation.checks import check_greedy, eval_pair, prompt
from tests.support.parity import assert_same_step, build, model_pair, packed, plain_loss, text_batch, text_config
from tests.support.training import assert_same_training, fresh_engines, whole_weights, zero
from tests.support.trees import branching, rows, tokens_run

DOCUMENTS, DISTINCT = branching()
EVERY = sum(map(len, DOCUMENTS))
LABELLED_FROM = [1, 24, 9, 30, 1]  # so the rows label their shared tokens differently


def config_of(model_type, **overrides):
    return text_config(**overrides) if model_type == "llama" else family_config(model_type, **overrides)


def shared_step(model_type, attention, overrides):
    model, plain = model_pair(config_of(model_type, **overrides), attention, tile_tokens=8)
    for side in ("right", "left"):
        batch = rows(DOCUMENTS, side, LABELLED_FROM)
        with tokens_run(model) as counts:
            got = model(**batch)
        assert counts == [DISTINCT]
        assert_same_step(got.loss, model, plain(**batch).loss, plain, side)
        model.activation_checkpointing_enable()


@pytest.mark.parametrize(
    ("world", "model_type", "attention", "overrides"),
    [
        (2, "llama", "sp_ulysses", {}),
        (4, "gemma2", "sp_ring", {}),  # windows and soft-capping
        (2, "gpt_oss", "sp_allgather", {"output_router_logits": True}),  # sinks, and a router's loss
        (2, "deepseek_v3", "sp_ring", {}),
    ],
)
def test_each_shared_token_is_run_once(ranks, world, model_type, attention, overrides):
    ranks(world, shared_step, model_type, attention, overrides)


def outputs(lean):
    sp_train.register_adapter("llama", sp_train.Adapter(lean=lean, shares_prefixes=True))
    model, plain = model_pair(text_config(), "sp_ring")
    batch = rows(DOCUMENTS, "left", LABELLED_FROM)
    inputs, real = {key: batch[key] for key in batch if key != "labels"}, batch["attention_mask"].bool()
    with tokens_run(model) as counts:
        got, wanted = (one(**inputs, output_hidden_states=True) for one in (model, plain))
        for mine, theirs in zip(got.hidden_states, wanted.hidden_states, strict=True):
            torch.testing.assert_close(mine[real], theirs[real])
        assert_same_step(got.logits[real].sin().mean(), model, wanted.logits[real].sin().mean(), plain)

        torch.testing.assert_close(model(**inputs, logits_to_keep=9).logits, wanted.logits[:, -9:])

        logprobs, targets = sp_train.token_logprobs(model, batch), batch["labels"][:, 1:]
        expected = -torch.nn.functional.cross_entropy(plain(**inputs).logits[:, :-1].mT, targets, reduction="none")
        torch.testing.assert_close(logprobs, expected)
        weights = torch.arange(5.0)[:, None]
        assert_same_step((weights * logprobs).mean(), model, (weights * expected).mean(), plain)

        samples = [rows([ids]) for ids in DOCUMENTS]
        assert_same_step(model(**packed(samples)).loss, model, plain_loss(plain, samples), plain, "packed")
    assert counts == [DISTINCT] * 4


@pytest.mark.parametrize("lean", [True, False])
def test_logits_states_logprobs_and_packed_documents(ranks, lean):
    ranks(2, outputs, lean)


def unshared():
    batch = rows(DOCUMENTS)
    moved = batch | {"position_ids": batch["position_ids"] + torch.arange(5)[:, None]}
    for config, inputs, settings in [
        (text_config(), batch, {"share_prefixes": False}),
        (text_config(), moved, {}),
        (text_config(is_causal=False), batch, {}),
    ]:
        model, plain = model_pair(config, "sp_ulysses", with_long_memory, **settings)
        with tokens_run(model) as counts:
            loss = model(**inputs).loss
        assert counts == [EVERY]
        assert_same_step(loss, model, plain(**inputs).loss, plain)

    model, _ = model_pair(text_config(attention_dropout=0.1), "sp_ulysses")
    with tokens_run(model) as counts:
        model(**batch)
        model.eval()(**batch)
    assert counts == [EVERY, DISTINCT]


def test_nothing_is_shared_where_that_would_not_be_exact(ranks):
    ranks(2, unshared)


def checked_families():
    found = []
    for model_type, overrides in [
        ("gpt2", {"resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0, "summary_first_dropout": 0}),
        ("cohere", {}),
    ]:
        model, plain = model_pair(text_config(model_type, **overrides), "sp_allgather")
        with tokens_run(model) as counts:
            loss = model(**rows(DOCUMENTS)).loss
        assert_same_step(loss, model, plain(**rows(DOCUMENTS)).loss, plain, model_type)
        found += counts
    return found


def test_a_family_outside_the_table_shares_once_it_is_checked(ranks):
    assert ranks(2, checked_families)[0] == [DISTINCT] * 2


def logged():
    model, _ = model_pair(text_config(), "sp_ring")
    messages, logger = [], logging.getLogger("sp_train")
    handler, level = logging.Handler(), logger.level
    handler.emit = lambda record: messages.append(record.getMessage())
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    for _ in range(2):
        model(**rows(DOCUMENTS))
    logger.removeHandler(handler)
    logger.setLevel(level)
    return [message for message in messages if "prefixes" in message]


def test_the_saving_is_logged_once(ranks):
    assert ranks(2, logged) == [[f"shared prefixes save {1 - DISTINCT / EVERY:.0%} of a batch's {EVERY} tokens"], []]


def two_groups(stage):
    import deepspeed

    fresh_engines()
    sp_train.enable(size=2, tile_tokens=8)
    model, plain = sp_train.parallelize(build(text_config(), "sp_auto")), build(text_config())
    model.activation_checkpointing_enable()
    config = zero(stage, train_micro_batch_size_per_gpu=1, gradient_accumulation_steps=1, gradient_clipping=0.0)
    engine, *_ = deepspeed.initialize(model=model, optimizer=torch.optim.SGD(model.parameters(), 0.5), config=config)
    optimizer, start = torch.optim.SGD(plain.parameters(), 0.5), whole_weights(plain)
    batches = [rows(DOCUMENTS, labelled_from=LABELLED_FROM), text_batch([21, 9])]  # the groups take turns to share
    for step in range(2):
        engine.backward(engine(**batches[(dist.get_rank() // 2 + step) % 2]).loss)
        engine.step()
        (sum(plain(**batch).loss for batch in batches) / 2).backward()
        optimizer.step()
        plain.zero_grad()
    assert_same_training(whole_weights(model), whole_weights(plain), start)


@pytest.mark.parametrize("stage", [pytest.param(1, marks=pytest.mark.slow), pytest.param(2, marks=pytest.mark.slow), 3])
def test_one_group_shares_and_the_other_does_not_under_zero(ranks, stage):
    ranks(4, two_groups, stage)


def repeated_prompts(model_type):
    # With the rows divided, each rank would hold a copy of the prompts that its rows read.
    model, plain = eval_pair(config_of(model_type), "sp_ring", prepare=with_long_memory, decode_by_rows=False)
    distinct = prompt([26, 13])
    batch = {key: value[[0, 1, 0, 0, 1]] for key, value in distinct.items()}
    with tokens_run(model) as counts:
        got, _ = check_greedy(model, plain, batch)
    assert counts[0] == 26 + 13
    check_greedy(model, plain, batch, chunks=(6,))

    options = {"do_sample": True, "num_return_sequences": 3, "max_new_tokens": 5, "return_dict_in_generate": True}
    sampled = []
    with tokens_run(model) as counts:
        for one in (model, plain):
            torch.manual_seed(1)
            sampled.append(one.generate(**distinct, **options).sequences)
    assert counts[0] == 26 + 13 and torch.equal(*sampled) and len(sampled[0].unique(dim=0)) == 6
    return [layer.keys.shape[2] for layer in got.cache.layers if hasattr(layer, "index")]


@pytest.mark.parametrize("model_type", ["llama", "gemma3_text", "qwen3_5_text"])
def test_a_repeated_prompt_is_prefilled_and_cached_once(ranks, model_type):
    first, second = ranks(2, repeated_prompts, model_type)
    assert first[-1] + second[-1] == 26 + 13 + 5 * 6  # the last new token is never run
