"""What a parallelized model returns, besides its loss."""

import logging

import pytest
import torch
from transformers import AutoModel, AutoModelForSequenceClassification, AutoModelForTokenClassification

import sp_train
from sp_train.batch import unpadded as stream
from tests.support.parity import assert_same_step, build, gradients, model_pair, text_batch, text_config


def inputs_of(batch):
    return {key: value for key, value in batch.items() if key != "labels"}


def weighted(values, real):
    """A loss that tells every real position and channel apart."""
    weights = torch.randn(values.shape, generator=torch.Generator().manual_seed(0))
    return (values * weights)[real].square().mean()


def whole_logits(model_type):
    sp_train.register_adapter("granite", sp_train.Adapter())
    model, plain = model_pair(text_config(model_type), "sp_ring")
    batch = text_batch([19, 6, 11], side="left")
    real = batch["attention_mask"].bool()

    assert model(**batch).logits is None
    assert list(model(**batch).keys()) == ["loss"]
    logits, wanted = model(**inputs_of(batch)).logits, plain(**inputs_of(batch)).logits
    assert not logits[~real].any()
    assert_same_step(weighted(logits, real), model, weighted(wanted, real), plain)

    for keep in (2, torch.tensor([14, 17])):
        got, wanted = (m(**inputs_of(batch), logits_to_keep=keep).logits for m in (model, plain))
        torch.testing.assert_close(got, wanted)

    (loss, logits), wanted = model(**batch, keep_logits=True, return_dict=False), plain(**batch)
    torch.testing.assert_close(logits[real], wanted.logits[real])
    assert_same_step(loss, model, wanted.loss, plain)

    states, wanted = (m(**batch, output_hidden_states=True).hidden_states for m in (model, plain))
    assert len(states) == len(wanted) == 3
    assert_same_step(weighted(torch.cat(states, -1), real), model, weighted(torch.cat(wanted, -1), real), plain)

    got, wanted = (m.model(batch["input_ids"], batch["attention_mask"])[0] for m in (model, plain))
    assert_same_step(weighted(got, real), model, weighted(wanted, real), plain)

    got, wanted = (
        m(**batch | {"input_ids": None, "inputs_embeds": 2 * m.get_input_embeddings()(batch["input_ids"])}).loss
        for m in (model, plain)
    )
    assert_same_step(got, model, wanted, plain)


@pytest.mark.parametrize("model_type", ["llama", "granite"], ids=["lean", "general"])
def test_logits_and_hidden_states_are_whole_and_differentiable(ranks, model_type):
    ranks(2, whole_logits, model_type)


def loss_arguments():
    model, plain = model_pair(text_config(), "sp_allgather", tile_tokens=4)
    batch = text_batch([15, 9])
    for more in ({"num_items_in_batch": 50}, {"shift_labels": batch["labels"]}, {"ignore_index": -100}):
        assert_same_step(model(**batch, **more).loss, model, plain(**batch, **more).loss, plain, str(more))

    def doubled(logits, labels, **_):
        return 2 * torch.nn.functional.cross_entropy(logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten())

    model.loss_function = plain.loss_function = doubled
    assert_same_step(model(**batch).loss, model, plain(**batch).loss, plain)


def test_loss_arguments_and_a_loss_function_of_the_users(ranks):
    ranks(2, loss_arguments)


def no_labels():
    model, _ = model_pair(text_config(), "sp_auto")
    batch = text_batch([9, 4])
    batch["labels"][:] = -100
    nothing = {"attention_mask": torch.zeros_like(batch["labels"])}
    for more in ({}, {"num_items_in_batch": 0}, {"keep_logits": True}, nothing):
        loss = model(**batch | more).loss
        loss.backward()
        assert loss == 0
        assert all(parameter.grad is not None for parameter in model.parameters())
        assert not any(gradient.any() for gradient in gradients(model).values())
        model.zero_grad()


def test_a_batch_with_no_labels_gives_zero_loss_and_zero_gradients(ranks):
    ranks(2, no_labels)


def test_a_label_predicted_from_padding_is_ignored_with_one_warning(caplog):
    stream._warn_of_padding_labels.cache_clear()
    batch = {"input_ids": torch.tensor([[0, 0, 5, 6]]), "attention_mask": torch.tensor([[0, 0, 1, 1]])}
    batch["labels"] = torch.tensor([[-100, -100, 5, 6]])
    with caplog.at_level(logging.WARNING, "sp_train"):
        for _ in range(2):
            assert stream.unpad(batch).targets(batch).tolist() == [[-100, -100, 6, -100]]
    assert len(caplog.records) == 1


def per_token(model_type, overrides):
    sp_train.register_adapter("granite", sp_train.Adapter())
    model, plain = model_pair(text_config(model_type, **overrides), "sp_ulysses", tile_tokens=3)
    batch = text_batch([21, 8, 13], side="left")
    batch["labels"][0, :15] = -100
    labels = batch["labels"][:, 1:]
    everywhere = torch.ones_like(labels, dtype=torch.bool)
    for function in (sp_train.token_logprobs, sp_train.token_entropy):
        distribution = torch.distributions.Categorical(logits=plain(**inputs_of(batch)).logits[:, :-1] / 0.7)
        wanted = distribution.entropy() if function is sp_train.token_entropy else distribution.log_prob(labels.relu())
        got, wanted = function(model, batch, temperature=0.7), wanted * (labels != -100)
        torch.testing.assert_close(got, wanted)
        assert_same_step(weighted(got, everywhere), model, weighted(wanted, everywhere), plain)


@pytest.mark.parametrize(("model_type", "overrides"), [("llama", {}), ("granite", {"logits_scaling": 0.5})])
def test_token_logprobs_and_entropy(ranks, model_type, overrides):
    ranks(4, per_token, model_type, overrides)


def other_heads():
    batch = text_batch([17, 5, 10])
    tokens = batch["labels"].where(batch["labels"] < 0, batch["labels"] % 3)
    for auto, count, labels in (
        (AutoModelForSequenceClassification, 3, torch.tensor([2, 0, 1])),
        (AutoModelForSequenceClassification, 1, torch.tensor([0.5, -1.0, 2.0])),  # a reward model
        (AutoModelForTokenClassification, 3, tokens),
    ):
        model, plain = model_pair(text_config(num_labels=count, classifier_dropout=0.0), "sp_ring", auto=auto)
        got, wanted = (m(**batch | {"labels": labels}).loss for m in (model, plain))
        assert_same_step(got, model, wanted, plain, auto.__name__)

    model, plain = model_pair(text_config(), "sp_ring", auto=AutoModel)
    got, wanted = (weighted(m(**inputs_of(batch))[0], batch["attention_mask"].bool()) for m in (model, plain))
    assert_same_step(got, model, wanted, plain)


def test_classification_and_reward_heads_and_a_bare_backbone(ranks):
    ranks(2, other_heads)


def dropout_masks():
    sp_train.enable()
    model = sp_train.parallelize(build(text_config(attention_dropout=0.3), "sp_ulysses"))
    layer, masks = model.model.layers[0], []
    layer.mlp.act_fn = torch.nn.Sequential(layer.mlp.act_fn, torch.nn.Dropout(0.5))
    layer.mlp.act_fn.register_forward_hook(lambda _, args, result: masks.append(result == 0))
    batch, results = text_batch([32]), []
    for checkpointed in (False, True):
        if checkpointed:
            model.gradient_checkpointing_enable()
        torch.manual_seed(5)
        model(**batch).loss.backward()
        results.append(gradients(model, averaged=True))
        model.zero_grad()
    torch.testing.assert_close(*results)
    return masks[0], torch.rand(())


def test_dropout_differs_between_shards_and_is_replayed_by_checkpoints(ranks):
    (first, first_draw), (second, second_draw) = ranks(2, dropout_masks)
    assert 0.4 < (first == second).float().mean() < 0.6
    assert first_draw == second_draw


def altered_head(how):
    def alter(model):
        if how == "wrapped":
            model.lm_head = torch.nn.Sequential(model.lm_head, torch.nn.Tanh())
        elif how == "result":
            model.lm_head.register_forward_hook(lambda _, args, logits: logits / 2)
        else:
            model.lm_head.register_forward_pre_hook(lambda _, args: args[0].cumsum(1))
        return model

    model, plain = model_pair(text_config(), "sp_ring", alter, tile_tokens=4)
    batch = text_batch([19, 6])
    assert_same_step(model(**batch).loss, model, plain(**batch).loss, plain)


@pytest.mark.parametrize("how", ["wrapped", "result", "input"])
def test_a_wrapper_or_a_hook_on_the_output_layer(ranks, how):
    ranks(2, altered_head, how)


def as_many_tokens_as_a_row():
    sp_train.register_adapter("llama", sp_train.Adapter())
    model, plain = model_pair(text_config(), "sp_ulysses")
    batch = text_batch([12, 5, 7])  # each rank holds 12
    assert_same_step(model(**batch).loss, model, plain(**batch).loss, plain)


def test_sharded_after_the_embedding_a_rank_may_hold_as_many_tokens_as_a_row_has(ranks):
    ranks(2, as_many_tokens_as_a_row)
