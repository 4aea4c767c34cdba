"""Liger's own kernels, under Triton's interpreter. Its RMSNorm does not run there, with or without sp_train."""

import importlib
import os
from contextlib import ExitStack, contextmanager
from unittest import mock

import numpy as np
import peft
import pytest
import torch
from transformers import Trainer, TrainingArguments
from transformers.models.llama import modeling_llama

import sp_train
from sp_train.memory import tiles
from sp_train.models.sharding import sharding_of
from tests.families.configs import slow
from tests.support.parity import assert_same_step, build, packed, plain_loss, text_batch, text_config
from tests.support.training import arguments, assert_same_training, collate, fresh_engines, samples, whole_weights

CONFIG = {"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 1}


@contextmanager
def liger():
    """Its package, and a spy on its MLP's kernel. What it does to Llama's file is undone afterwards."""
    from triton import language
    from triton.runtime import JITFunction, interpreter

    def converted(argument, own=interpreter._implicit_cvt):  # the interpreter leaves a float as it is
        if not isinstance(argument, float):
            return own(argument)
        return language.tensor(interpreter.TensorHandle(np.float32([argument]), language.float32), language.float32)

    def interpreted(function, *args, **kwargs):  # Triton's own helpers were made before the variable was set
        return interpreter.InterpretedFunction(function.fn)(*args, **kwargs)

    with ExitStack() as stack:
        stack.enter_context(mock.patch.dict(os.environ, TRITON_INTERPRET="1"))
        stack.enter_context(mock.patch.object(JITFunction, "__call__", interpreted))
        stack.enter_context(mock.patch.object(interpreter, "_implicit_cvt", converted))
        for owner, name in ((modeling_llama, "apply_rotary_pos_emb"), (modeling_llama, "LlamaMLP")):
            stack.enter_context(mock.patch.object(owner, name, getattr(owner, name)))
        stack.enter_context(mock.patch.object(torch.nn.functional, "cross_entropy", torch.nn.functional.cross_entropy))
        kind = modeling_llama.LlamaForCausalLM
        stack.enter_context(mock.patch.object(kind, "forward", kind.forward))
        package = importlib.import_module("liger_kernel.transformers")
        kernel = importlib.import_module("liger_kernel.transformers.swiglu").LigerSiLUMulFunction
        yield package, stack.enter_context(mock.patch.object(kernel, "apply", wraps=kernel.apply))


def with_lora(model):
    return peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules=["up_proj"], init_lora_weights=False))


def in_this_order(when):
    sp_train.enable(tile_tokens=4, tiled_mlp=True)
    prepare = with_lora if when == "after, inside peft" else lambda model: model
    documents = [text_batch([length], seed=length) for length in (9, 2, 7)]
    plain = prepare(build(text_config(**CONFIG)))
    wanted = plain_loss(plain, documents)
    with liger() as (package, kernel), mock.patch.object(tiles, "_by_tiles", wraps=tiles._by_tiles) as by_tiles:
        if when == "before loading":
            package.apply_liger_kernel_to_llama(rms_norm=False)
        inner = build(text_config(**CONFIG), "sp_auto")
        model = prepare(inner)
        if when == "before parallelize":
            package.apply_liger_kernel_to_llama(rms_norm=False, model=inner)
        sp_train.parallelize(model)
        if when.startswith("after"):
            package.apply_liger_kernel_to_llama(rms_norm=False, model=inner)
        outputs = model(**packed(documents))
        assert outputs.logits is None and not sharding_of(model).changes.around_backbone
        assert by_tiles.call_count == 1 and kernel.call_count == 3  # the MLP, on three tiles of this rank's 9 tokens
        assert_same_step(outputs.loss, model, wanted, plain)


@pytest.mark.parametrize(
    "when", ["after parallelize", slow("before loading"), slow("before parallelize"), slow("after, inside peft")]
)
def test_its_kernels_run_in_our_tiles_and_the_loss_is_ours(ranks, when):
    ranks(2, in_this_order, when)


def through_the_trainer(folder):
    fresh_engines()
    sp_train.enable()
    rows, (model, plain) = samples(2), (build(text_config(**CONFIG), name) for name in ("sp_auto", "eager"))
    start, loss = whole_weights(plain), plain(**collate(rows)).loss
    loss.backward()
    torch.optim.SGD(plain.parameters(), 0.5).step()
    wanted = plain(**collate(rows)).loss.item()
    options = arguments(folder, use_liger_kernel=True, liger_kernel_config={"rms_norm": False})
    with liger() as (_, kernel):
        trainer = Trainer(model, TrainingArguments(**options), collate, rows, rows)
        trainer.train()
        assert kernel.called and trainer.evaluate()["eval_loss"] == pytest.approx(wanted, rel=1e-5)
    assert_same_training(whole_weights(model), whole_weights(plain), start)


@pytest.mark.slow
def test_use_liger_kernel_trains_as_the_plain_model_does(ranks, tmp_path):
    ranks(2, through_the_trainer, tmp_path)


def checked_without_it():
    """The check runs on a CPU, where the kernels cannot."""
    from transformers.models.granite import modeling_granite as file

    sp_train.enable()
    with liger() as (package, _), mock.patch.dict(vars(file)):
        from triton.runtime.interpreter import GridExecutor

        with mock.patch.object(GridExecutor, "__call__", side_effect=AssertionError):
            package.apply_liger_kernel_to_granite()
            model = sp_train.parallelize(build(text_config("granite", hidden_size=12), "sp_auto"))
        assert sharding_of(model).adapter.tiled_loss and file.GraniteRMSNorm is package.LigerRMSNorm


@pytest.mark.slow
def test_a_family_outside_the_table_is_checked_without_it(ranks):
    ranks(2, checked_without_it)
