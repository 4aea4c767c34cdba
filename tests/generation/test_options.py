"""Sampling, the other arguments of `generate`, and what is refused."""

import copy
import re
from unittest import mock

import peft
import pytest
import torch
import torch.distributed as dist
from transformers import DynamicCache, GenerationConfig

import sp_train
from tests.generation.checks import GREEDY, assert_same, check_greedy, eval_pair, prompt
from tests.generation.test_vision import media_prompt
from tests.media.families import vision_pair
from tests.support.parity import assert_same_step, model_pair, text_batch, text_config


class Collector(list):
    def put(self, tokens):
        self.append(tokens.tolist())

    def end(self):
        pass


def sampling(seeded_alike):
    model, plain = eval_pair(text_config(), "sp_auto")
    batch, options = prompt([11, 4]), GREEDY | {"do_sample": True, "top_k": 50, "num_return_sequences": 2}
    streams = Collector(), Collector()
    torch.manual_seed(5)
    wanted = plain.generate(**batch, **options, streamer=streams[0])
    advanced = torch.get_rng_state()

    before = torch.manual_seed(5 if seeded_alike else 5 + dist.get_rank()).get_state()
    assert_same(model.generate(**batch, **options, streamer=streams[1]), wanted)
    assert streams[0] == streams[1]
    assert not torch.equal(wanted.sequences[0], wanted.sequences[1])
    assert torch.equal(torch.get_rng_state(), advanced if seeded_alike or dist.get_rank() == 0 else before)


@pytest.mark.parametrize("seeded_alike", [True, False])
def test_sampling_draws_what_one_process_with_the_first_ranks_seed_draws(ranks, seeded_alike):
    ranks(2, sampling, seeded_alike)


def sampling_own_rows():
    """With nobody reading the logits, each rank picks the tokens of its own rows. One rank may still stream."""
    model, plain = eval_pair(text_config(), "sp_auto")
    options = {"max_new_tokens": 12, "do_sample": True, "top_p": 0.9, "repetition_penalty": 1.3}
    options |= {"eos_token_id": list(range(2, 12))}
    for lengths in ([11, 4, 7, 2], [5, 9]):
        streams, results = (Collector(), Collector()), []
        for each, stream in ((plain, streams[0]), (model, None), (model, streams[1] if dist.get_rank() else None)):
            torch.manual_seed(5)
            results.append(each.generate(**prompt(lengths), **options, streamer=stream).tolist())
        assert results[0] == results[1] == results[2]
        assert dist.get_rank() == 0 or streams[0] == streams[1]
        assert len({row.count(0) for row in (row[max(lengths) :] for row in results[0])}) > 1  # they end apart


def test_ranks_that_pick_their_own_rows_sample_the_tokens_of_one_process(ranks):
    ranks(3, sampling_own_rows)


def ranks_that_disagree():
    """As a clock or a nondeterministic kernel would make them."""
    model, plain = eval_pair(text_config(), "sp_auto")

    def options(rank):
        return {
            "logits_processor": [lambda ids, scores: scores.roll(rank, 1)],
            "stopping_criteria": [lambda ids, scores: torch.full((len(ids),), ids.shape[1] >= 13 - 2 * rank)],
        }

    got = model.generate(**prompt([9]), max_new_tokens=9, **options(dist.get_rank()))
    assert got.shape == (1, 13)
    assert torch.equal(got, plain.generate(**prompt([9]), max_new_tokens=9, **options(0)))


def test_the_first_rank_decides_each_token_and_the_stop(ranks):
    ranks(2, ranks_that_disagree)


def other_arguments():
    model, plain = eval_pair(text_config(), "sp_ring")
    batch = prompt([13, 6])
    _, wanted = check_greedy(model, plain, batch, what="penalties", repetition_penalty=1.5, no_repeat_ngram_size=2)
    end = int(wanted.sequences[0, 13])
    got, _ = check_greedy(model, plain, batch, what="an early end", eos_token_id=end, min_new_tokens=0)
    assert got.sequences[0, -1] == 0
    check_greedy(model, plain, batch, what="no cache", use_cache=False)
    check_greedy(model, plain, prompt([9]), what="guidance", guidance_scale=2.0, output_scores=True)
    embedded = {"inputs_embeds": plain.model.embed_tokens(batch["input_ids"]).detach()}
    check_greedy(model, plain, embedded | {"attention_mask": batch["attention_mask"]}, (5,), "embeddings")

    got, wanted = check_greedy(model, plain, batch, (5,), output_hidden_states=True)
    real = batch["attention_mask"].bool()
    torch.testing.assert_close(*([states[real] for states in out.hidden_states[0]] for out in (got, wanted)))
    torch.testing.assert_close(got.hidden_states[1:], wanted.hidden_states[1:])

    ids, config = prompt([9])["input_ids"], GenerationConfig(max_new_tokens=3)
    assert torch.equal(model.generate(ids, config), plain.generate(ids, config))


def test_other_arguments(ranks):
    ranks(2, other_arguments)


def with_lora(model):
    torch.manual_seed(1)
    modules = ["k_proj", "up_proj"]
    config = peft.LoraConfig(task_type="CAUSAL_LM", r=2, target_modules=modules, init_lora_weights=False)
    return peft.get_peft_model(model, config)


def between_training_steps():
    model, plain = model_pair(text_config(), "sp_ulysses", with_lora)
    model.gradient_checkpointing_enable()
    got, _ = check_greedy(model, plain, prompt([13, 6]), (5,))
    assert got.cache.nbytes > 0
    assert model.is_gradient_checkpointing
    batch = text_batch([17, 9])
    assert_same_step(model(**batch).loss, model, plain(**batch).loss, plain)

    twin = copy.deepcopy(model)
    torch.nn.init.zeros_(model.get_output_embeddings().weight)
    check_greedy(twin, plain, prompt([5]))


def test_a_checkpointed_lora_model_generates_between_training_steps(ranks):
    ranks(2, between_training_steps)


def refusals():
    model, plain = eval_pair(text_config(), "sp_auto")
    batch = prompt([9, 4])
    used = model.generate(**batch, **GREEDY).cache
    for words, options in [
        ("beam_search is not supported", {"num_beams": 2}),
        ("beam_sample is not supported", {"num_beams": 2, "do_sample": True}),
        ("contrastive_search is not supported", {"penalty_alpha": 0.5, "top_k": 3}),
        ("assisted_generation is not supported", {"assistant_model": plain}),
        ("assisted_generation is not supported", {"prompt_lookup_num_tokens": 2}),
        ("dola_generation is not supported", {"dola_layers": "high"}),
        ("custom_generate is not supported", {"custom_generate": print}),
        ("token_healing is not supported", {"token_healing": True}),
        ("cache_implementation='paged'", {"cache_implementation": "paged"}),
        ("cache_implementation='static'", {"generation_config": GenerationConfig(cache_implementation="static")}),
        ("Leave cache out", {"cache": used}),
        ("Leave past_key_values out", {"past_key_values": DynamicCache()}),
        ("prefill_chunk_size=-1", {"prefill_chunk_size": -1}),
        ("output_attentions cannot be had", {"output_attentions": True, "return_dict_in_generate": True}),
        ('padding_side="left"', {"attention_mask": batch["attention_mask"].flip(1)}),
        ("differ in input_ids", {"input_ids": batch["input_ids"] + dist.get_rank()}),
        ("differ in max_new_tokens", {"max_new_tokens": 2 + dist.get_rank()}),
    ]:
        with pytest.raises(sp_train.SequenceParallelError, match=re.escape(words)):
            model.generate(**batch | {"max_new_tokens": 2} | options)
    with pytest.raises(sp_train.SequenceParallelError, match="no cache of yours"):
        model(batch["input_ids"][:, :1], cache=used)
    check_greedy(model, plain, batch)  # and nothing is left behind


def unsupported_models():
    sp_train.enable()
    with mock.patch.dict("sp_train.models.adapters._registered"):
        sp_train.register_adapter("llava", sp_train.Adapter(refused_inputs=("pixel_values",)))
        model, _ = vision_pair("llava")
    with pytest.raises(sp_train.UnsupportedModelError, match="with pixel_values"):
        model.generate(**media_prompt("llava"), max_new_tokens=2)

    model, _ = eval_pair(text_config(), "sp_auto")
    model.model.layers[1].register_forward_pre_hook(lambda _, a, kw: (a, kw | {"cache": None}), with_kwargs=True)
    with pytest.raises(sp_train.UnsupportedModelError, match="other keys than its cache returns"):
        model.generate(**prompt([8]), max_new_tokens=2)


def test_models_that_cannot_use_the_cache_are_refused(ranks):
    ranks(2, unsupported_models)


def test_refusals_name_their_cause_on_every_rank(ranks):
    ranks(2, refusals)
