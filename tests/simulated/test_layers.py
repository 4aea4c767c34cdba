"""Models on the simulated device equal the plain model on the CPU, and no decoder layer waits for the device."""

import logging
from contextlib import contextmanager
from functools import partial
from unittest import mock

import pytest
import torch

import sp_train
from sp_train.kernels import fused
from sp_train.models.sharding import sharding_of
from tests.families.configs import family_config, with_long_memory
from tests.support.parity import assert_exact, build, gradients, plain_loss, text_batch, text_cases, text_config

pytestmark = pytest.mark.simulated


def to_device(batch):
    return {key: value.to("npu") for key, value in batch.items()}


@contextmanager
def waits_in_layers(model):
    """Yields a list that gains the waits from the first layer's start to the last one's end, forward and backward."""
    from torch_npu.operators import waits

    layers, found, starts = sharding_of(model).parts.layers, [], []

    def begin(*_):
        starts.append(len(waits))

    def end(*_):
        found.extend(waits[starts.pop() :])

    def before_first(layer, args):
        begin()
        args[0].register_hook(end)

    def after_last(layer, args, output):
        end()
        (output[0] if isinstance(output, tuple) else output).register_hook(begin)

    own = type(layers[0]).__call__

    # Around each call, so that a recomputation does not run them again.
    def call(layer, *args, **kwargs):
        if layer is layers[0]:
            before_first(layer, args)
        output = own(layer, *args, **kwargs)
        if layer is layers[-1]:
            after_last(layer, args, output)
        return output

    with mock.patch.object(type(layers[0]), "__call__", call):
        yield found
    assert not starts


def shared_prompt():
    batch = text_batch([23, 19, 21])
    batch["input_ids"][:, :14] = batch["input_ids"][0, :14]
    batch["labels"] = batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)
    return batch, [batch]


def step(config, attention, cases=None, **settings):
    """Returns the waits inside the layers."""
    from torch_npu.operators import attention as operators

    sp_train.enable(**settings)
    model = sp_train.parallelize(with_long_memory(build(config, attention)).to("npu"))
    model.gradient_checkpointing_enable()
    plain, found = with_long_memory(build(config)), set()
    model(**to_device(text_batch([5]))).loss.backward()  # kernels are checked at first use
    for batch, samples in cases or (text_cases()["packed"], shared_prompt()):
        model.zero_grad(), plain.zero_grad(), operators.calls.clear()
        with waits_in_layers(model) as waits:
            loss = model(**to_device(batch)).loss
            loss.backward()
        wanted = plain_loss(plain, samples)
        wanted.backward()
        torch.testing.assert_close(loss.cpu(), wanted, rtol=1e-5, atol=1e-7)
        assert_exact({name: grad.cpu() for name, grad in gradients(model, averaged=True).items()}, gradients(plain))
        assert "npu_fusion_attention_grad" in operators.calls
        found.update(waits)
    return found


LEAN = {"tiled_layers": True, "tile_tokens": 7, "offload_activations": True}


@pytest.mark.parametrize(
    ("family", "attention", "settings"),
    [
        ("llama", "sp_ulysses", LEAN),
        ("llama", "sp_ring", {"keep_attention": False, "tile_tokens": 7}),
        ("gemma3_text", "sp_allgather", {}),
        ("qwen3_5_text", "sp_auto", LEAN),
        ("falcon_h1", "sp_ring", {}),
        ("lfm2", "sp_auto", {}),
        ("deepseek_v3", "sp_allgather", {}),
    ],
)
def test_a_step_is_exact_and_no_layer_waits(on_device, family, attention, settings):
    config = text_config() if family == "llama" else family_config(family)
    assert on_device(2, step, config, attention, **settings) == [set(), set()]


def compiled_step():
    """Inductor has no code for this device, so the graphs run as they are traced."""
    compiler = mock.Mock(side_effect=partial(torch.compile, backend="aot_eager"))
    with (
        mock.patch("torch.compile", compiler),
        mock.patch.object(fused, "ACCELERATOR_FEWEST_VALUES", 100),
        mock.patch.object(logging.getLogger("sp_train"), "log") as log,
    ):
        step(
            text_config(num_hidden_layers=1),
            "sp_auto",
            [shared_prompt()],
            compile=True,
            deterministic=True,
            tile_tokens=7,
        )
    assert compiler.call_count >= 4 and {call.args[0] for call in log.mock_calls} == {logging.INFO}


def test_a_function_that_is_first_used_in_backward_is_checked_without_a_deadlock(on_device):
    on_device(2, compiled_step)


def generate(config):
    sp_train.enable()
    model = sp_train.parallelize(with_long_memory(build(config, "sp_auto")).to("npu")).eval()
    prompts = {key: value for key, value in text_batch([17, 9, 12], side="left").items() if key != "labels"}
    options = {"max_new_tokens": 6, "do_sample": False}
    wanted = with_long_memory(build(config)).eval().generate(**prompts, **options)
    assert model.generate(**to_device(prompts), **options).tolist() == wanted.tolist()
    return model.generate(**to_device(prompts), max_new_tokens=6, do_sample=True).tolist()


@pytest.mark.parametrize("config", [text_config(), family_config("qwen3_5_text")], ids=["llama", "hybrid"])
def test_generate(on_device, config):
    first, second = on_device(2, generate, config)
    assert first == second
