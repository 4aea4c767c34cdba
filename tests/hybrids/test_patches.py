"""A user's patch on a mixer, an indexer or indexed attention is kept, or is refused by name."""

import functools
import sys
from contextlib import ExitStack
from types import FunctionType, MethodType
from unittest import mock

import pytest

import sp_train
from sp_train.models.hooks.rebinding import own_forward
from tests.families.configs import slow
from tests.generation.checks import check_greedy, prompt
from tests.hybrids.models import config_of, with_ngrams
from tests.support.parity import assert_same_step, model_pair, text_batch


def scaled(forward):
    @functools.wraps(forward)
    def wrapper(*args, **kwargs):
        output = forward(*args, **kwargs)
        return (1.5 * output[0], *output[1:]) if isinstance(output, tuple) else 1.5 * output

    return wrapper


def patched_before(variant, path, on_class):
    def prepare(model):
        module = model.get_submodule(path)
        if not on_class:
            module.forward = scaled(module.forward)
        return with_ngrams(model)

    with ExitStack() as stack:
        if on_class:
            kind = type(model_pair(config_of(variant), "sp_ring")[1].get_submodule(path))
            stack.enter_context(mock.patch.object(kind, "forward", scaled(kind.forward)))
        model, plain = model_pair(config_of(variant), "sp_ring", prepare)
        model.activation_checkpointing_enable()
        batch = text_batch([21, 9])
        assert_same_step(model(**batch).loss, model, plain(**batch).loss, plain)
        check_greedy(model.eval(), plain.eval(), prompt([11, 6]), max_new_tokens=3, min_new_tokens=3)


@pytest.mark.parametrize(
    ("variant", "path", "on_class"),
    [
        ("qwen3_5_text", "model.layers.0.linear_attn", False),
        slow("granitemoehybrid", "model.layers.0.mamba", True),
        slow("deepseek_v32", "model.layers.0.self_attn", False),
    ],
)
def test_a_wrapper_from_before_parallelize_is_kept(ranks, variant, path, on_class):
    ranks(2, patched_before, variant, path, on_class)


def with_a_copied_forward(model):
    """As if pasted into the user's own file, with the functions that it calls imported there."""
    module = model.model.layers[0].linear_attn
    own = own_forward(module)
    module.forward = MethodType(FunctionType(own.__code__, dict(own.__globals__), None, own.__defaults__), module)
    return model


def with_a_new_keyword(model):
    """As a later transformers might hand flash-linear-attention one."""
    module = model.model.layers[0].linear_attn
    module.forward = functools.partial(module.forward, allow_neg_eigval=True)
    return model


def refused(prepare, message):
    with pytest.raises(sp_train.UnsupportedModelError, match=message):
        model, _ = model_pair(config_of("qwen3_5_text"), "sp_ring", prepare)
        model(**text_batch([9]))
    source = sys.modules["transformers.models.qwen3_5.modeling_qwen3_5"]
    return type(source.causal_conv1d_forward).__module__


@pytest.mark.parametrize(
    ("prepare", "message"),
    [
        (with_a_copied_forward, "Qwen3_5GatedDeltaNet has been replaced by one that does not call"),
        (with_a_new_keyword, "Qwen3_5GatedDeltaNet passes on the argument allow_neg_eigval"),
    ],
)
def test_what_would_go_round_our_functions_is_refused(ranks, prepare, message):
    for origin in ranks(2, refused, prepare, message):
        assert not origin.startswith("sp_train")  # the model's file has its own function back


def another_formula():
    model, _ = model_pair(config_of("deepseek_v32"), "sp_ring")
    functional = sys.modules[type(model).__module__].F
    refusal = pytest.raises(sp_train.UnsupportedModelError, match="DeepseekV32Indexer scores its keys with silu")
    with mock.patch.object(functional, "relu", functional.silu), refusal:
        model(**text_batch([9]))


def test_an_indexer_with_another_formula_is_refused(ranks):
    ranks(2, another_formula)
