"""Every method of the installed peft is either exact, before or after `parallelize`, or refused by name."""

import peft
import pytest
import torch
from peft.mapping import PEFT_TYPE_TO_CONFIG_MAPPING as CONFIGS
from peft.tuners.lora import config as lora

import sp_train
from sp_train.models.families.peft_methods import EXACT_METHODS, EXACT_VARIANTS
from tests.support.parity import assert_same_step, build, text_batch, text_config

CONFIG = text_config(num_hidden_layers=1, use_cache=False)
TARGETS = ["v_proj", "up_proj"]  # in attention, and in the tiled MLP
PROMPT = {"num_virtual_tokens": 3}
# Beside `target_modules` and `r`: what each needs to fit a tiny model.
OPTIONS = {
    "ADALORA": {"total_step": 9, "init_r": 3, "target_r": 2, "r": 8},
    "ADAPTION_PROMPT": {"adapter_len": 2, "adapter_layers": 1, "target_modules": None},
    "C3A": {"block_size": 4},
    "CARTRIDGE": PROMPT,
    "CPT": {"cpt_token_ids": [5, 6, 7], "cpt_mask": [1, 1, 1], "cpt_tokens_type_mask": [1, 2, 4]},
    "FOURIERFT": {"n_frequency": 20},
    "FROD": {"progressbar": False, "sparse_rate": 0.1},
    "GRALORA": {"alpha": 2},
    "IA3": {"feedforward_modules": ["up_proj"]},
    "LN_TUNING": {"target_modules": ["input_layernorm", "post_attention_layernorm"]},
    "MULTITASK_PROMPT_TUNING": PROMPT | {"num_tasks": 2},
    "OFT": {"oft_block_size": 4, "r": 0},
    "PREFIX_TUNING": PROMPT,
    "PROMPT_TUNING": PROMPT,
    "P_TUNING": PROMPT | {"encoder_hidden_size": 8},
    "RANDLORA": {"randlora_alpha": 2},
    "ROAD": {"group_size": 4},
    "SUPERTUNING": {"sparsity": 0.9},
    "TRAINABLE_TOKENS": {"token_indices": list(range(3, 60)), "target_modules": ["embed_tokens"]},
    "VBLORA": {"num_vectors": 4, "vector_length": 4},
    "WAVEFT": {"n_frequency": 20},
}
LORA_OPTIONS = {
    "use_dora": {"use_dora": True},
    "use_bdlora": {
        "use_bdlora": lora.BdLoraConfig(target_modules_bd_a=TARGETS[:1], target_modules_bd_b=TARGETS[1:], nblocks=2)
    },
    "kasa_config": {"kasa_config": lora.KasaConfig()},
    "mica": {"init_lora_weights": "mica"},
    "others": {
        "target_modules": ["v_proj"],
        "target_parameters": ["up_proj.weight"],
        "modules_to_save": ["lm_head"],
        "trainable_token_indices": list(range(3, 60)),
        "use_rslora": True,
    },
}


def adapt(model, method, **options):
    kind = CONFIGS[method]
    usual = {
        name: value for name, value in {"target_modules": TARGETS, "r": 2}.items() if name in kind.__dataclass_fields__
    }
    torch.manual_seed(1)
    model = peft.get_peft_model(model, kind(task_type="CAUSAL_LM", **usual | OPTIONS.get(method, {}) | options))
    with torch.no_grad():  # most adapters start with no effect
        for parameter in model.parameters():
            if parameter.requires_grad:
                parameter += 0.05 * torch.randn_like(parameter)
    return model


def sharded(method, after, **options):
    model = build(CONFIG, "sp_auto")
    return (
        adapt(sp_train.parallelize(model), method, **options)
        if after
        else sp_train.parallelize(adapt(model, method, **options))
    )


def batch_for(method):
    tasks = {"task_ids": torch.tensor([1, 0])} if method in ("MULTITASK_PROMPT_TUNING", "POLY") else {}
    return text_batch([17, 9]) | tasks


def exact(cases):
    sp_train.enable(size=2, tiled_mlp=True, tile_tokens=5)
    for method, options in cases:
        for after in (False, True):
            model, plain = sharded(method, after, **options), adapt(build(CONFIG), method, **options)
            batch = batch_for(method)
            assert_same_step(model(**batch).loss, model, plain(**batch).loss, plain, f"{method} {options} {after=}")


@pytest.mark.slow
def test_each_listed_method_is_exact(ranks):
    ranks(2, exact, [(method, {}) for method in sorted(EXACT_METHODS)])


def test_each_listed_variant_of_lora_is_exact(ranks):
    assert LORA_OPTIONS.keys() == EXACT_VARIANTS | {"others"}
    ranks(2, exact, [("LORA", options) for options in LORA_OPTIONS.values()])


@pytest.mark.slow
def test_on_two_groups(ranks):
    ranks(4, exact, [("LORA", {"use_dora": True}), ("ADALORA", {}), ("PROMPT_TUNING", {})])


def refused(cases):
    sp_train.enable(size=2)
    for method, options, message in cases:
        for after in (False, True):
            with pytest.raises(sp_train.UnsupportedModelError, match=message):
                sharded(method, after, **options)(**batch_for(method))
    assert adapt(build(CONFIG), "PREFIX_TUNING")(**batch_for(None)).loss > 0  # another attention name is left alone


def test_other_methods_and_options_are_refused_by_name(ranks, tmp_path):
    adapt(build(CONFIG), "LORA").save_pretrained(tmp_path)
    experts = {"XLORA": {"hidden_size": 24, "adapters": {"0": str(tmp_path)}}}
    others = [method.value for method in CONFIGS if method not in {*EXACT_METHODS, "ADAMSS"}]  # it needs scikit-learn
    cases = [
        (name, experts.get(name, {}), f"peft's {CONFIGS[name].__name__.removesuffix('Config')} ") for name in others
    ]
    cases += [
        ("LILY", {}, "averages over the tokens"),
        ("PREFIX_TUNING", {}, "learnt keys and values"),
        ("LORA", {"alora_invocation_tokens": [5]}, "alora_invocation_tokens .* from the row's end"),
        ("LORA", {"velora_config": lora.VeloraConfig()}, "velora_config in peft's LoraConfig has not been shown"),
        ("LORA", {"layer_replication": [(0, 1), (0, 1)]}, "layer_replication"),
        ("LOHA", {"rank_dropout": 0.1}, "rank_dropout in peft's LoHaConfig draws one mask"),
    ]
    ranks(2, refused, cases)
