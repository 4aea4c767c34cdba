"""Every trainer class of the installed TRL either equals a plain run on one rank a group, or is refused by name."""

import importlib.util
import logging
import re
from pathlib import Path
from unittest import TestCase, mock

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

import sp_train
from sp_train.models.sharding import sharding_of
from sp_train.models.step.outputs import backbone_outputs
from sp_train.trainers.trl import TESTED_TRAINERS
from tests.support.training import zero
from tests.trainers.test_trl_rollouts import ROLLOUTS, id_sum
from tests.trainers.trl_runs import compare, config, load, lora, on_disk, start, text, train, trl_class


def chat(*turns):
    return [{"role": role, "content": turn} for role, turn in zip(("user", "assistant"), turns, strict=False)]


def row(name, i):
    prompt, answer = text(i, 1 + i % 4), text(2 * i, 1 + i % 3)
    pair = {"prompt": prompt, "chosen": answer, "rejected": text(5, 1 + i % 2)}
    return {
        "SFT": {"prompt": prompt, "completion": answer},
        "KTO": {"prompt": prompt, "completion": answer, "label": i % 3 > 0},
        "GKD": {"messages": chat(prompt, answer)},
        "Distillation": {"prompt": prompt, "teacher_id": "ab"[i % 2]},
        "GMPO": {"prompt": prompt},
    }.get(name, pair)


def run(size, folder, path, adapters=False, **options):
    attention, name = start(size), path.rpartition(".")[2].removesuffix("Trainer")
    package = ".".join(path.split(".")[:3]) if name in ("CPO", "GKD", "GMPO", "ORPO") else "trl"
    args = config(f"{package}.{name}Config", folder, **options)
    model = load(folder, "reward" if name == "Reward" else "policy", attention)
    more = {"peft_config": lora()} if adapters else {}
    if name == "DPO" and not adapters:
        more["ref_model"] = load(folder, "teacher", attention)
    elif name == "GKD":
        more["teacher_model"] = str(folder / "teacher")
    elif name == "Distillation":
        more["teacher_model"] = {"a": str(folder / "teacher"), "b": load(folder, "teacher", attention)}
    elif name == "GMPO":
        more["reward_funcs"] = id_sum
    data = on_disk([row(name, i) for i in range(8)], folder)

    lengths = []  # of the hidden states that reach TRL's head

    def note(outputs):
        lengths.append(outputs[0].shape[:2].numel())
        return outputs

    if not size:  # on a parallelized backbone, a hook would be handed whole states
        model.model.register_forward_hook(lambda _, args, outputs: note(outputs))
    tokenizer = AutoTokenizer.from_pretrained(folder / "policy")
    torch.manual_seed(3)
    trainer = trl_class(path)(
        model, args=args, train_dataset=data, eval_dataset=data, processing_class=tokenizer, **more
    )
    companions = [getattr(trainer, name, None) for name in ("ref_model", "teacher_model")]
    companions += getattr(trainer, "teacher_models", {}).values()
    with mock.patch("sp_train.models.forward.backbone_outputs", lambda *args: note(backbone_outputs(*args))):
        result = train(trainer, *filter(None, companions))
    if name in ("CPO", "ORPO"):  # they log the mean logit with padding, where the plain model is ill-defined
        result["history"] = [{k: v for k, v in entry.items() if "logits/" not in k} for entry in result["history"]]
    return result | {"length": max(lengths)}


EVALUATED = {"eval_strategy": "epoch"}
SHORT = {"max_steps": 2, "learning_rate": 0.2}
DISTILLED = {"max_completion_length": 3, "gradient_accumulation_steps": 2, "max_steps": 1, "learning_rate": 2.0}
DAILY = [
    (2, "trl.trainer.sft_trainer.SFTTrainer", EVALUATED | {"gradient_accumulation_steps": 2}),
    (1, "trl.trainer.dpo_trainer.DPOTrainer", EVALUATED | {"adapters": True}),
]
SLOW = [
    (
        1,
        "trl.trainer.sft_trainer.SFTTrainer",
        {"padding_free": True, "max_length": None, "adapters": True, "deepspeed": zero(2)},
    ),
    (1, "trl.trainer.dpo_trainer.DPOTrainer", EVALUATED | {"deepspeed": zero(3), "gradient_checkpointing": True}),
    (2, "trl.trainer.dpo_trainer.DPOTrainer", {"precompute_ref_log_probs": True}),
    (2, "trl.trainer.kto_trainer.KTOTrainer", {}),
    (2, "trl.trainer.reward_trainer.RewardTrainer", SHORT | EVALUATED),
    (2, "trl.trainer.distillation_trainer.DistillationTrainer", DISTILLED),
    (2, "trl.experimental.cpo.cpo_trainer.CPOTrainer", SHORT),
    (
        2,
        "trl.experimental.gkd.gkd_trainer.GKDTrainer",
        {"max_new_tokens": 3, "lmbda": 0.5, "seq_kd": True, "learning_rate": 4.0},
    ),
    (2, "trl.experimental.gmpo.gmpo_trainer.GMPOTrainer", ROLLOUTS | {"num_iterations": 2}),
    (2, "trl.experimental.orpo.orpo_trainer.ORPOTrainer", SHORT),
    (1, "trl.experimental.bema_for_ref_model.dpo_trainer.DPOTrainer", SHORT),
    (1, "trl.experimental.distillation.DistillationTrainer", DISTILLED | {"deepspeed": zero(3)}),
    (1, "trl.experimental.kto.KTOTrainer", {"max_steps": 2, "learning_rate": 1.0}),
]


@pytest.mark.parametrize(
    ("groups", "path", "options"), [*DAILY, *(pytest.param(*case, marks=pytest.mark.slow) for case in SLOW)]
)
def test_trl_matches_the_plain_run(ranks, models, groups, path, options):
    sharded, plain = compare(ranks, groups, run, models, path, plain_options={"deepspeed": None}, **options)
    if path.endswith(("SFTTrainer", "DPOTrainer")):
        assert all(result["length"] < plain[0]["length"] / 2 for result in sharded)


def installed_trainers():
    """Read from the sources, so that none is missed for want of an import."""
    root = Path(importlib.util.find_spec("trl").origin).parent
    for path in sorted(root.rglob("*.py")):
        source = path.read_text(encoding="utf-8")
        module = ".".join(path.relative_to(root.parent).with_suffix("").parts).removesuffix(".__init__")
        for name in re.findall(r"^class (\w+)\(\w*Trainer\)", source, re.MULTILINE):
            if not name.startswith("_"):
                yield f"{module}.{name}"


def test_each_listed_trainer_exists_and_is_compared():
    online = {"trl.trainer.grpo_trainer.GRPOTrainer", "trl.trainer.rloo_trainer.RLOOTrainer"}  # test_trl_rollouts.py
    assert {path for _, path, _ in DAILY + SLOW} | online == set(TESTED_TRAINERS) <= set(installed_trainers())


def refusals(folder, paths):
    model = load(folder, "policy", start(2))
    for path in paths:
        kind = trl_class(path)
        with pytest.raises(sp_train.SequenceParallelError, match=f"TRL's {kind.__name__} has not been shown"):
            type("Mine", (kind,), {})(model=model)


@pytest.mark.slow
def test_every_other_trainer_is_refused_by_name(ranks, models):
    # OpenEnv's cannot be imported without that package. It is built on AsyncGRPOTrainer, as `Mine` is above.
    others = [path for path in installed_trainers() if path not in TESTED_TRAINERS and "openenv" not in path]
    assert others
    ranks(2, refusals, models, others)


def unshardable_teacher(folder):
    attention = start(2)
    args = config("trl.DistillationConfig", folder, **DISTILLED, model_init_kwargs={"attn_implementation": attention})
    data = on_disk([row("Distillation", i) for i in range(4)], folder)
    teachers = {"a": str(folder / "teacher"), "b": str(folder / "opt")}
    with TestCase().assertLogs("sp_train", logging.WARNING) as logs:
        trainer = trl_class("trl.DistillationTrainer")(str(folder / "policy"), teachers, args, data)
    trainer.train()
    assert "opt, which cannot be sharded: With layerdrop" in logs.output[0]
    return [bool(sharding_of(model)) for model in (trainer.model, *trainer.teacher_models.values())]


@pytest.mark.slow
def test_a_teacher_that_cannot_be_sharded_runs_whole(ranks, models):
    sizes = {"hidden_size": 8, "ffn_dim": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "layerdrop": 0.1}
    vocabulary = AutoConfig.from_pretrained(models / "policy").vocab_size
    AutoModelForCausalLM.from_config(AutoConfig.for_model("opt", vocab_size=vocabulary, **sizes)).save_pretrained(
        models / "opt"
    )
    assert ranks(2, unshardable_teacher, models) == [[True, True, False]] * 2
