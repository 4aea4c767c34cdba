"""Model types outside the table are exact, or refused by name."""

import random
import re
import time
from pathlib import Path
from unittest import mock

import pytest
import torch
import transformers
from torch import nn
from transformers import (
    AutoConfig,
    AutoModel,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoModelForSequenceClassification,
    LlamaForCausalLM,
)
from transformers.modeling_outputs import CausalLMOutput
from transformers.models.qwen2 import modeling_qwen2

import sp_train
from sp_train.comm.collectives import all_reduce
from sp_train.models.families.tested import FAMILIES
from sp_train.models.sharding import sharding_of
from sp_train.verify import verdict
from sp_train.verify.threads import simulate
from tests.media.families import image, padded, sample, vision_config, vision_pair
from tests.support.parity import (
    TINY,
    assert_same_step,
    build,
    check_cases,
    model_pair,
    text_batch,
    text_cases,
    text_config,
)


@pytest.fixture
def on_two(ranks):
    return lambda function, *args: ranks(2, with_no_adapters, function, *args)


def with_no_adapters(function, *args):
    with mock.patch.dict("sp_train.models.adapters._registered", clear=True):
        return function(*args)


def cases(*names):
    return {name: text_cases()[name] for name in names}


def accepted(model_type, overrides):
    model, plain = model_pair(text_config(model_type, **overrides), "sp_ring")
    check_cases(model, plain, cases("left padding", "packed"))
    return sharding_of(model).adapter.lean


@pytest.mark.parametrize(
    ("model_type", "overrides", "lean"),
    [("granite", {"logits_scaling": 3.0}, True), ("opt", {"ffn_dim": 8, "dropout": 0.0}, False)],
)
def test_the_leanest_exact_way_is_found(on_two, model_type, overrides, lean):
    assert on_two(accepted, model_type, overrides) == [lean] * 2  # OPT counts its positions by the mask


def refusal(model_type, overrides):
    """Of a model of the published size, with its published thresholds."""
    sp_train.enable()
    with torch.device("meta"):
        config = AutoConfig.for_model(model_type, **overrides)
        model = AutoModelForCausalLM.from_config(config, attn_implementation="sp_auto")
    with pytest.raises(sp_train.UnsupportedModelError, match="another attention name") as caught:
        sp_train.parallelize(model)
    assert sharding_of(model) is None
    return str(caught.value)


@pytest.mark.parametrize(
    ("model_type", "overrides", "named"),
    [
        ("gpt_neo", {}, "transformer.h.0.attn.attention (GPTNeoSelfAttention)"),
        ("jamba", {}, "model.layers.0.mamba (JambaMambaMixer)"),
    ],
)
def test_a_refusal_names_the_module_on_every_rank(on_two, model_type, overrides, named):
    first, second = on_two(refusal, model_type, overrides)
    assert first == second
    assert named in first


class Smear(nn.Module):
    """Mixes tokens, but only in long rows, and through a gate that starts shut."""

    def __init__(self, config):
        super().__init__()
        self.gate, self.onset = nn.Parameter(torch.zeros(())), config.smear_onset

    def forward(self, states):
        return states + self.gate * states.cumsum(1) * (torch.arange(states.shape[1]) >= self.onset)[:, None]


class Brittle(nn.Module):
    """Fails on one rank only: the one that gets the odd token."""

    def __init__(self, config):
        super().__init__()

    def forward(self, states):
        if states.shape[1] == 19:
            raise IndexError("off by one")
        return states


class OwnLlama(LlamaForCausalLM):
    def __init__(self, config):
        super().__init__(config)
        self.model.layers[1].mlp = globals()[config.part](config)


def own_code(part):
    sp_train.enable(size=1)  # so the verdict has to reach other groups too
    model = OwnLlama._from_config(text_config(part=part, smear_onset=30_000), attn_implementation="sp_auto")
    with pytest.raises(sp_train.UnsupportedModelError, match=rf"model.layers.1.mlp \({part}\).*register_adapter"):
        sp_train.parallelize(model)


@pytest.mark.parametrize("part", ["Smear", "Brittle"])
def test_own_code_is_checked_even_under_a_known_model_type(on_two, part):
    on_two(own_code, part)


class Careless(LlamaForCausalLM):
    """Ignores position_ids, and computes its loss itself."""

    def __init__(self, config):
        super().__init__(config)
        self.model.rotary_emb = CountingRotary(self.model.rotary_emb)

    def forward(self, input_ids, attention_mask=None, position_ids=None, labels=None, **kwargs):
        logits = self.lm_head(self.model(input_ids, attention_mask, position_ids).last_hidden_state)
        return CausalLMOutput(nn.functional.cross_entropy(logits[:, :-1].transpose(1, 2), labels[:, 1:]), logits)


class CountingRotary(nn.Module):
    def __init__(self, rotary):
        super().__init__()
        self.rotary = rotary

    def forward(self, states, position_ids):
        return self.rotary(states, torch.arange(states.shape[1])[None] ** 2)


def careless():
    sp_train.enable()
    model, plain = (Careless._from_config(text_config(), attn_implementation=name) for name in ("sp_ring", "eager"))
    plain.load_state_dict(model.state_dict())
    check_cases(sp_train.parallelize(model), plain, cases("left padding"))
    with pytest.raises(sp_train.UnsupportedModelError, match="row of its own"):
        model(**text_cases()["packed"][0])


def test_an_inline_loss_is_kept_and_packing_is_refused_where_it_would_differ(on_two):
    on_two(careless)


def leaves_no_trace():
    sp_train.enable()
    config = text_config("granite", residual_multiplier=0.25)
    first, second = build(config, "sp_auto"), build(config, "sp_auto")
    before = torch.get_rng_state(), random.getstate()
    with mock.patch.object(verdict, "shrink", wraps=verdict.shrink) as shrink:
        with torch.inference_mode(), torch.autocast("cpu"):
            sp_train.parallelize(first)
        sp_train.parallelize(second)
    assert torch.equal(torch.get_rng_state(), before[0])
    assert random.getstate() == before[1]
    return shrink.call_count


def test_one_rank_checks_once_and_leaves_the_random_state_alone(on_two):
    assert on_two(leaves_no_trace) == [1, 0]


def other_heads():
    batch = {key: value for key, value in text_batch([21, 9]).items() if key != "labels"}
    model, plain = model_pair(text_config("arcee"), "sp_ring", auto=AutoModelForSequenceClassification)
    labels = torch.tensor([1, 0])
    assert_same_step(model(**batch, labels=labels).loss, model, plain(**batch, labels=labels).loss, plain)

    config = text_config("bert", hidden_dropout_prob=0.0, attention_probs_dropout_prob=0.0, head_dim=4)
    config.num_key_value_heads = 6
    model, plain = model_pair(config, "sp_ulysses", auto=AutoModel)
    got, wanted = (one(**batch).pooler_output.square().sum() for one in (model, plain))
    assert_same_step(got, model, wanted, plain)


def test_a_classifier_and_a_bare_bidirectional_backbone(on_two):
    on_two(other_heads)


def multimodal():
    tower = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2, "num_hidden_layers": 2}
    config = AutoConfig.for_model(
        "llava_next_video",
        text_config={"model_type": "llama", **TINY},
        vision_config={"model_type": "clip_vision_model", "image_size": 8, "patch_size": 4, **tower},
        image_grid_pinpoints=[[8, 8]],
        image_token_index=96,
        video_token_index=95,
    )
    model, plain = model_pair(config, "sp_ring", auto=AutoModelForImageTextToText)
    batch = text_batch([30, 11])
    batch["input_ids"].clamp_(max=90)[0, 9:19] = 96
    batch |= {"pixel_values": torch.randn(1, 2, 3, 8, 8), "image_sizes": torch.tensor([[8, 8]])}
    assert_same_step(model(**batch).loss, model, plain(**batch).loss, plain)
    with pytest.raises(sp_train.SequenceParallelError, match="0 video tokens"):
        model(**batch, pixel_values_videos=torch.zeros(1, 2, 3, 8, 8))


def test_images_are_checked_and_a_video_with_no_placeholders_is_refused(on_two):
    on_two(multimodal)


def on_a_newer_release():
    """In it, a norm of a listed family has begun to mix tokens."""
    sp_train.enable()
    config, own = text_config("qwen2"), modeling_qwen2.Qwen2RMSNorm.forward
    changed = eval("lambda self, x: own(self, x) + x.cumsum(1)", {"__name__": modeling_qwen2.__name__, "own": own})
    with mock.patch.object(transformers, "__version__", "99.0.0"), mock.patch.dict(verdict._verdicts, clear=True):
        assert sharding_of(sp_train.parallelize(build(config, "sp_auto"))).adapter is FAMILIES["qwen2"]
        verdict._verdicts.clear()
        drifted = mock.patch.object(modeling_qwen2.Qwen2RMSNorm, "forward", changed)
        with drifted, pytest.raises(sp_train.UnsupportedModelError, match="Qwen2RMSNorm"):
            sp_train.parallelize(build(config, "sp_auto"))


@pytest.mark.slow
def test_a_listed_family_is_checked_too_on_a_newer_transformers(on_two):
    on_two(on_a_newer_release)


def documented_adapter():
    page = (Path(__file__).parents[2] / "docs/models.md").read_text()
    (example,) = (code for code in re.findall(r"```python\n(.*?)```", page, re.DOTALL) if "register_adapter" in code)
    exec(example, {})
    # An adapter's mixer also takes the place of one that would be recognised.
    sp_train.register_adapter("lfm2", sp_train.Adapter(lean=True, mixers={"Lfm2ShortConv": sp_train.replicate_mixer}))
    for config in (
        text_config("jamba", num_experts=1, attn_layer_period=2, attn_layer_offset=1, use_mamba_kernels=False),
        text_config("lfm2", layer_types=["conv", "full_attention"], block_auto_adjust_ff_dim=False),
    ):
        model, plain = model_pair(config, "sp_ring")
        model.activation_checkpointing_enable()
        check_cases(model, plain, cases("left padding", "packed", *["holes"] * (config.model_type == "lfm2")))


def test_the_adapter_in_the_docs(on_two):
    on_two(documented_adapter)


def test_the_checks_ranks_never_run_at_once():
    running = []

    def rank(group):
        for _ in range(3):
            running.append(group.rank)
            time.sleep(0.01)
            assert running.pop() == group.rank and not running
            total = all_reduce(torch.ones(1), group)
        return float(total)

    assert simulate(3, rank) == [3, 3, 3]


def deepstack():
    sp_train.register_adapter("qwen3_vl", sp_train.Adapter())
    model, plain = vision_pair("qwen3_vl", config=vision_config("qwen3_vl", deepstack_visual_indexes=[0]))
    batch = padded([sample("qwen3_vl", 2, image(3, 2), 3), sample("qwen3_vl", 4, image(1, 2), 2, seed=1)])
    assert_same_step(model(**batch).loss, model, plain(**batch).loss, plain)


def test_sharded_after_the_embedding_a_rank_takes_its_own_deepstack_features(on_two):
    on_two(deepstack)
