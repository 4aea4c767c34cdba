"""The private names that the models' hooks rely on. Each test fails if its library moves one."""

import pytest
import torch
from transformers.models.qwen3_5 import modeling_qwen3_5

from sp_train.compat import transformers
from sp_train.compat.patching import patch
from sp_train.compat.torch import module_hooks
from sp_train.profiling import stage
from tests.families.configs import family_config
from tests.support.parity import build, model_pair, text_batch, text_config


def test_the_attention_name_is_read_and_set():
    model = build(text_config(), "eager")
    assert transformers.attention_name(model.config) == "eager" and model._supports_sdpa
    transformers.use_local_attention(model)
    assert model(**text_batch([5]), output_attentions=True).attentions in (None, ())  # eager would give them


def test_the_loss_function_is_swapped_for_a_while():
    model, batch = build(text_config()), text_batch([5])
    with transformers.using_loss_function(model, lambda *_, **__: torch.tensor(-1.0)):
        assert model(**batch).loss == -1
    assert model(**batch).loss > 0


def test_generate_goes_through_the_three_steps():
    model, steps = build(text_config()), []

    def note(own, *args, **kwargs):
        steps.append(own.__name__)
        return own(*args, **kwargs)

    with transformers.steering_generation(model, note, note, note):
        model.generate(torch.tensor([[5, 6]]), max_new_tokens=1)
    assert len(set(steps)) == 3


def test_a_modules_hooks_of_every_kind_are_found():
    module, hooks = torch.nn.Linear(1, 1), [lambda *_: None for _ in range(4)]
    module.register_forward_pre_hook(hooks[0])
    module.register_forward_hook(hooks[1])
    module.register_full_backward_pre_hook(hooks[2])
    module.register_full_backward_hook(hooks[3])
    assert list(module_hooks(module)) == hooks


def test_patching_a_name_that_has_gone_is_an_error():
    with pytest.raises(AttributeError, match="gone"):
        patch(torch.nn.Module, "gone", print)


def untouched_classes():
    kind = modeling_qwen3_5.Qwen3_5GatedDeltaNet
    before = dict(vars(kind))
    model, plain = model_pair(family_config("qwen3_5_text"), "sp_ring")
    mine, theirs = (one.model.layers[0].linear_attn for one in (model, plain))
    assert theirs.kernel_condition(theirs) and not mine.kernel_condition(mine)
    return dict(vars(kind)) == before


def test_sharding_a_mixer_leaves_its_class_alone(ranks):
    assert ranks(2, untouched_classes) == [True, True]


def profiled():
    from tests.media.families import image, sample, vision_pair

    model, _ = vision_pair("qwen3_vl", "sp_ring")
    with torch.profiler.profile() as profiler:
        model(**sample("qwen3_vl", 9, image(2, 2), 9)).loss.backward()
    return {event.key for event in profiler.key_averages() if event.key.startswith("sp_train::")}


def test_each_stage_has_a_profiler_range(ranks):
    names = ("plan", "exchange", "kernel", "merge", "tower", "loss")
    assert set.union(*ranks(2, profiled)) == {f"sp_train::{name}" for name in names}
    assert not isinstance(stage("plan"), torch.profiler.record_function)  # it costs nothing with no profiler
