"""A model that its user has changed is exact in every gradient, or is refused on every rank."""

import copy
import random
from contextlib import ExitStack
from unittest import mock

import deepspeed
import peft
import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.func import functional_call
from torch.nn.modules.module import register_module_forward_hook
from torch.nn.parallel import DistributedDataParallel
from transformers import AutoModelForImageTextToText, LlamaForCausalLM

import sp_train
from sp_train.compat.patching import intercept
from sp_train.models.changes import Changes
from sp_train.models.loss.lazy import LazyLogits
from sp_train.models.media.lockstep import tower_parts
from sp_train.models.sharding import sharding_of
from tests.families.configs import family_config, slow
from tests.media.families import image, sample, vision_config, vision_pair
from tests.models.changes import ORDINARY, OTHERS, on_states, steering
from tests.support.parity import (
    assert_exact,
    assert_same_step,
    build,
    gradients,
    model_pair,
    packed,
    text_batch,
    text_config,
)
from tests.support.training import assert_same_training, fresh_engines, whole_weights, zero

CHANGES = ORDINARY | OTHERS
FAMILIES = ("llama", "gemma2", "qwen3_moe", "deepseek_v3", "lfm2", "granitemoehybrid", "qwen3_next", "qwen3_vl")
MOMENTS = ("before", "after", "after a call")  # of the change, against `parallelize`
TILINGS = {
    "none": {"tiled_mlp": False},
    "mlp": {"tiled_mlp": True, "tile_tokens": 6},
    "checkpointed": {"tile_tokens": 6},
    "layers": {"tiled_layers": True, "tile_tokens": 6},
}


def built(family, attention):
    if family in ("qwen3_vl", "gemma4"):
        return build(vision_config(family), attention, AutoModelForImageTextToText)
    return build(text_config() if family == "llama" else family_config(family), attention)


def outcome(change, family, tiling, when, seed):
    """None if it is exact, or else the refusal. With 13 tokens, one rank has two tiles and the other has one."""
    sp_train.enable(**TILINGS[tiling])
    model, plain = built(family, "sp_auto"), built(family, "eager")
    batch = text_batch(random.Random(seed).choice([[13], [19, 9]]))
    batch["input_ids"].clamp_(max=80)
    if tiling == "checkpointed":
        model.activation_checkpointing_enable()

    def loss_of(one, term):
        loss = one(**batch).loss
        return loss + term(batch) if term else loss

    with ExitStack() as stack:
        try:
            if when != "before":
                sp_train.parallelize(model)
            if when == "after a call":
                model(**batch)
            terms = [CHANGES[change](one, random.Random(seed), stack) for one in (model, plain)]
            sp_train.parallelize(model)
            loss = loss_of(model, terms[0])
            loss.backward()
        except sp_train.UnsupportedModelError as refusal:
            return str(refusal)
        wanted = loss_of(plain, terms[1])
        wanted.backward()
    torch.testing.assert_close(loss, wanted, rtol=1e-5, atol=1e-7)
    assert_exact(gradients(model, averaged=True), gradients(plain))


def judge(ranks, change, draw):
    case = change, draw.choice(FAMILIES), draw.choice(list(TILINGS)), draw.choice(MOMENTS), draw.randrange(2**16)
    print("drawn:", case)
    first, second = ranks(2, outcome, *case)
    assert first == second
    assert first is None or change in OTHERS, first


def test_a_drawn_change_is_exact_or_refused_and_an_ordinary_one_is_exact(ranks):
    draw = random.Random(0)
    for change in draw.sample(list(CHANGES), 12):
        judge(ranks, change, draw)


@pytest.mark.slow
@pytest.mark.parametrize("change", CHANGES)
def test_so_is_each_change_in_other_draws(ranks, change):
    draw = random.Random(change)
    for _ in range(2):
        judge(ranks, change, draw)


def same_step(model, plain, batch=None, **more):
    batch = batch or text_batch([19, 6])
    assert_same_step(model(**batch, **more).loss, model, plain(**batch, **more).loss, plain)


def two_adapters():
    def adapted(model):
        config = peft.LoraConfig(r=2, target_modules=["lm_head", "down_proj"], init_lora_weights=False)
        model = peft.get_peft_model(model, config)
        model.add_adapter("other", copy.deepcopy(config))
        return model

    def under_both(model, logprobs):
        total = 0
        for name, sign in (("default", 1), ("other", -2)):
            model.set_adapter(name)
            total = total + sign * logprobs(model).sum()
        for name, weight in model.named_parameters():
            weight.requires_grad_("lora" in name)
        return total

    def plain_logprobs(model):
        logits = model(batch["input_ids"]).logits[:, :-1]
        return logits.log_softmax(-1).gather(2, batch["labels"][:, 1:, None])

    sp_train.enable(tiled_mlp=True, tile_tokens=4)
    model, plain = (adapted(build(text_config(), name)) for name in ("sp_auto", "eager"))
    batch = text_batch([21])
    got = under_both(sp_train.parallelize(model), lambda model: sp_train.token_logprobs(model, batch))
    assert_same_step(got, model, under_both(plain, plain_logprobs), plain)


def functional(tiling):
    model, plain = model_pair(text_config(), "sp_auto", **TILINGS[tiling])
    doubled = ({name: 2 * weight for name, weight in one.named_parameters()} for one in (model, plain))
    got, wanted = (
        functional_call(one, weights, (), text_batch([21])).loss
        for one, weights in zip((model, plain), doubled, strict=True)
    )
    assert_same_step(got, model, wanted, plain)


def test_tiles_run_again_under_the_adapter_and_the_weights_of_their_forward(ranks):
    ranks(2, two_adapters)
    ranks(2, functional, "mlp")
    ranks(2, functional, "layers")


def steered_engine(engine, tiling):
    """One rank has two tiles and the other has one. The second step shows that the trial has upset no engine."""
    fresh_engines()
    sp_train.enable(**TILINGS[tiling])
    model, plain = (build(text_config(), name) for name in ("sp_auto", "eager"))
    for one in (model, plain):
        function, down = steering(one, 24), one.model.layers[0].mlp.down_proj
        down.forward = lambda x, own=down.forward, function=function: function(own(x))
        one.model.layers[1].mlp.register_forward_hook(lambda _, args, output, function=function: function(output))
    sp_train.parallelize(model).activation_checkpointing_enable()
    if dist.get_rank() == 0:
        model.model.layers[1].self_attn.register_forward_hook(lambda *_: None)
    start, batch = whole_weights(plain), text_batch([13])
    if engine == "fsdp":
        for module in (*model.model.layers, model):
            fully_shard(module, mesh=init_device_mesh("cpu", (2,)))
    optimizer, plain_optimizer = (torch.optim.SGD(one.parameters(), 0.1) for one in (model, plain))
    wrapped, backward, step = model, torch.Tensor.backward, optimizer.step
    if engine == "ddp":
        wrapped = DistributedDataParallel(model)
    elif engine != "fsdp":
        config = zero(engine, train_micro_batch_size_per_gpu=1, gradient_accumulation_steps=1, gradient_clipping=0.0)
        wrapped = deepspeed.initialize(model=model, optimizer=optimizer, config=config)[0]
        backward, step = wrapped.backward, wrapped.step
    for _ in range(2):
        backward(wrapped(**batch).loss)
        step()
        optimizer.zero_grad()
        plain(**batch).loss.backward()
        plain_optimizer.step()
        plain.zero_grad()
    assert_same_training(whole_weights(model), whole_weights(plain), start)


@pytest.mark.parametrize(
    ("engine", "tiling"), [("ddp", "checkpointed"), slow(2, "layers"), slow(3, "checkpointed"), slow("fsdp", "layers")]
)
def test_a_weight_from_outside_a_tiled_module_under_each_engine(ranks, engine, tiling):
    ranks(2, steered_engine, engine, tiling)


def refused_by_name():
    model, plain = model_pair(text_config(), "sp_auto", **TILINGS["layers"])
    batch, attention = text_batch([13]), model.model.layers[1].self_attn

    def refused(words):
        return pytest.raises(sp_train.SequenceParallelError, match=words)

    with mock.patch.object(attention, "is_causal", False), refused("LlamaAttention has is_causal=False"):
        model(**batch)
    passing = attention.register_forward_pre_hook(lambda _, a, k: (a, k | {"softmax_scale": 2.0}), with_kwargs=True)
    with passing, refused("passes on the argument softmax_scale"):
        model(**batch)
    with register_module_forward_hook(lambda *_: None):
        same_step(model, plain)
    with register_module_forward_hook(lambda _, args, output: output * 2), refused("registered for all modules"):
        model(**batch)
    with refused("double backward"):
        torch.autograd.grad(model(**batch).loss, list(model.parameters()), create_graph=True)
    statistics = torch.nn.BatchNorm1d(24).eval()
    with model.eval().model.norm.register_forward_hook(lambda _, args, states: statistics(states.mT).mT):
        model(**batch)
        with refused(r"a hook on model\.norm .* depends on other tokens"):
            statistics.train(), model.train()(**batch)
    own = model.model.layers[0]
    model.model.layers[0] = plain.model.layers[0]
    with refused(r'layers\.0\.self_attn \(LlamaAttention\) has the attention "eager"'):
        model(**batch)
    model.model.layers[0] = own
    same_step(model, plain, sample_id=torch.tensor([3]))  # a column of the data, which no attention reads

    model = build(text_config(), "sp_auto")
    intercept(model, lambda model, _, labels, **inputs: model.model(**inputs))  # as a library's own loss would
    with refused("never called its loss_function"):
        sp_train.parallelize(model)(**batch)


def test_what_would_be_silently_different_is_refused_by_name(ranks):
    ranks(2, refused_by_name)


class Masking(LlamaForCausalLM):
    def forward(self, labels, **inputs):
        return super().forward(labels=labels.where(labels % 3 > 0, -100), **inputs)


def without_whole_logits():
    sp_train.enable(tile_tokens=4)
    model, plain = (build(text_config(), name) for name in ("sp_auto", "eager"))
    model.__class__ = plain.__class__ = Masking
    documents = [text_batch([length], seed=length) for length in (19, 2, 11)]
    count = sum((one["labels"][:, 1:] % 3 > 0).sum() for one in documents)
    with mock.patch.object(LazyLogits, "whole", side_effect=AssertionError):
        got = sp_train.parallelize(model)(**packed(documents)).loss
    assert_same_step(got, model, sum(plain(**one, num_items_in_batch=count).loss for one in documents), plain)


def test_a_subclass_keeps_its_documents_apart_and_makes_no_whole_logits(ranks):
    ranks(2, without_whole_logits)


def stock_is_left_alone(family):
    """No trial, and no second look: each call costs one comparison."""
    model = sp_train.parallelize(built(family, "sp_auto"))
    changes = sharding_of(model).changes
    assert changes == Changes(), family
    for _ in range(2):
        model(input_ids=torch.tensor([[5, 6, 7]]), labels=torch.tensor([[5, 6, 7]]))
        assert sharding_of(model).changes is changes, family


def stock_families():
    sp_train.enable()
    for family in FAMILIES:
        stock_is_left_alone(family)


def test_a_stock_model_has_no_changes(ranks):
    ranks(2, stock_families)


def hooked_everywhere(family):
    sp_train.enable()
    model = sp_train.parallelize(built(family, "sp_auto").bfloat16())
    decoder = model.get_decoder()
    for module in (decoder.get_input_embeddings(), *decoder.layers):
        module.register_forward_hook(lambda _, args, output: on_states(lambda states: states * 1.5, output))
    ids = text_batch([9])["input_ids"].clamp(max=80)
    model(input_ids=ids, labels=ids).loss.backward()
    assert len(sharding_of(model).changes.harmless) == len(decoder.layers) + 1


@pytest.mark.parametrize(
    "family", ["qwen3_moe", *map(slow, ["gemma4", "glm_moe_dsa", "qwen4_text", "falcon_h1", "nemotron_h", "gpt_oss"])]
)
def test_in_bf16_a_per_token_hook_passes_whatever_a_layer_is_handed(ranks, family):
    ranks(2, hooked_everywhere, family)


def patched_with_images(name):
    def patch(model):
        own = getattr(model.model, name)

        def across(*args, **kwargs):
            outputs = own(*args, **kwargs)
            if name == "forward":
                outputs["last_hidden_state"] = outputs.last_hidden_state.cumsum(1)
            else:
                mean = torch.cat(list(outputs.pooler_output)).mean(0)
                outputs["pooler_output"] = [features - mean for features in outputs.pooler_output]
            return outputs

        setattr(model.model, name, across)
        return model

    model, plain = vision_pair(
        "qwen3_vl", prepare=patch, config=vision_config("qwen3_vl", deepstack_visual_indexes=[0])
    )
    same_step(model, plain, sample("qwen3_vl", 2, image(3, 2), 3, image(1, 2), 2))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["forward", "get_image_features"])
def test_a_patch_on_a_multimodal_backbone_sees_the_whole_batch(ranks, name):
    ranks(2, patched_with_images, name)


def changed_tower(family, how, when, seed):
    """The change may be anywhere in the tower or the projector, and works across all that a call is handed."""

    def across(output):
        return output + 0.3 * output.flatten(0, -2).mean(0)

    def change(model):
        parts = tower_parts(model.model)
        linear = [module for part in parts for module in part.modules() if type(module) is torch.nn.Linear]
        module = random.Random(seed).choice(linear)
        if how == "hook":
            module.register_forward_hook(lambda _, args, output: across(output))
        elif how == "patch":
            module.forward = lambda x, own=module.forward: across(own(x))
        else:
            members = {"forward": lambda self, x: across(torch.nn.Linear.forward(self, x))}
            module.__class__ = type("Centred", (torch.nn.Linear,), members)
        return model

    model, plain = vision_pair(family, prepare=change if when == "before" else lambda model: model)
    batch = sample(family, 2, image(2, 1), 3, image(1, 1), 2)
    if when == "after a call":
        model(**batch)
    if when != "before":
        change(model), change(plain)
    same_step(model, plain, batch)


@pytest.mark.parametrize("how", ["hook", slow("patch"), slow("subclass")])
def test_a_drawn_change_in_the_tower_is_exact(ranks, how):
    draw = random.Random(how)
    for when in MOMENTS:
        ranks(2, changed_tower, draw.choice(["qwen3_vl", "llava", "gemma3", "smolvlm"]), how, when, draw.randrange(99))


def checked_with_dynamic_rotary(family):
    rotary = {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 1e4}
    same_step(*model_pair(text_config(family, rope_parameters=rotary, max_position_embeddings=8), "sp_auto"))


@pytest.mark.parametrize("family", ["granite", slow("olmo"), slow("internlm3")])
def test_the_check_admits_dynamic_rotary_scaling(ranks, family):
    ranks(2, checked_with_dynamic_rotary, family)
