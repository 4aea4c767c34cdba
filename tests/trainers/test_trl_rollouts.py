"""GRPO and RLOO on groups of two ranks, against a plain run on one rank a group."""

import asyncio
import random
import runpy
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist
from PIL import Image
from transformers import AutoModelForImageTextToText, AutoProcessor, AutoTokenizer

import sp_train
from tests.support.processors import save_tiny_model
from tests.support.training import fresh_engines, zero
from tests.support.vllm import VLLMServer, serving
from tests.trainers.trl_runs import compare, config, load, lora, start, text, train, trl_class

slow = pytest.mark.slow
ROLLOUTS = {"num_generations": 2, "max_completion_length": 4, "max_steps": 2, "learning_rate": 0.2}


def dataset(prompts, **columns):
    import datasets

    return datasets.Dataset.from_dict({"prompt": prompts, **columns})


def prompts():
    return dataset([text(i, 1 + i % 4) for i in range(8)])


def id_sum(completion_ids, **_):
    return [sum(ids) % 17 / 17 for ids in completion_ids]


class NoisyReward:
    """Draws from all three generators, logs, and notes what it was asked."""

    def __init__(self):
        self.asked = []

    def __call__(self, prompts, completions, log_metric, log_extra, **_):
        self.asked += zip(prompts, completions, strict=True)
        log_metric("noise", np.random.rand())
        log_extra("length", [len(completion) for completion in completions])
        return [random.random() + torch.rand(()) if index else None for index in range(len(prompts))]


def rollouts(size, folder, kind, adapters=False, reward_model=None, **options):
    attention = start(size)
    args = config(f"trl.{kind}Config", folder, **ROLLOUTS | options)
    noisy, awaited = NoisyReward(), []

    async def slow_reward(completion_ids, **_):
        awaited.append("slow")
        await asyncio.sleep(0.02)
        return [ids[0] % 5 / 5 for ids in completion_ids]

    async def quick_reward(completion_ids, **_):
        awaited.append("quick")
        return [ids[-1] % 3 / 3 for ids in completion_ids]

    rewards = [id_sum, noisy, slow_reward, quick_reward]
    if reward_model:
        rewards.append(str(folder / "reward") if reward_model == "path" else load(folder, "reward", attention))
    trainer = trl_class(f"trl.{kind}Trainer")(
        load(folder, "policy", attention),
        rewards,
        args,
        prompts(),
        prompts().select(range(3)),
        peft_config=lora() if adapters else None,
    )
    companions = [model for model in (trainer.ref_model, *trainer.reward_funcs) if isinstance(model, torch.nn.Module)]
    result = train(trainer, *companions)
    batch = args.generation_batch_size, args.steps_per_generation
    logged = list(trainer._logs["completion"]), list(trainer._logs["extra"]["length"])
    return result | {"asked": (noisy.asked, awaited), "same on all": (batch, logged)}


@pytest.mark.parametrize(
    ("groups", "kind", "options"),
    [
        (2, "GRPO", {"gradient_accumulation_steps": 2, "num_iterations": 2, "beta": 0.1, "max_steps": 3}),
        (1, "RLOO", {"gradient_accumulation_steps": 2, "reward_model": "object", "beta": 0.1}),
        pytest.param(2, "RLOO", {"num_iterations": 2, "adapters": True, "num_generations": 4}, marks=slow),
        # Too few for a plain run on as many ranks, which TRL's config would refuse.
        pytest.param(1, "GRPO", {"generation_batch_size": 6, "adapters": True, "beta": 0.1}, marks=slow),
        pytest.param(
            2,
            "GRPO",
            {"generation_batch_size": 8, "reward_model": "path", "scale_rewards": "batch", "eval_strategy": "steps"},
            marks=slow,
        ),
        pytest.param(
            2,
            "GRPO",
            {"deepspeed": zero(3), "reward_model": "object", "beta": 0.1, "gradient_checkpointing": True},
            marks=slow,
        ),
        pytest.param(1, "RLOO", {"deepspeed": zero(2), "steps_per_generation": 2, "reward_model": "path"}, marks=slow),
    ],
)
def test_rollouts_match_the_plain_run_and_each_group_is_rewarded_once(ranks, models, groups, kind, options):
    sharded, plain = compare(ranks, groups, rollouts, models, kind, plain_options={"deepspeed": None}, **options)
    assert [result["asked"] for result in sharded[::2]] == [result["asked"] for result in plain]
    assert [result["asked"] for result in sharded[1::2]] == [([], [])] * groups
    assert all(result["same on all"] == plain[0]["same on all"] for result in sharded)


def with_images(size, folder, kind):
    attention = start(size)
    args = config(f"trl.{kind}Config", folder, **ROLLOUTS, gradient_accumulation_steps=2, beta=0.1)
    pixels = np.random.default_rng(0).integers(0, 256, (8, 56, 84, 3), dtype=np.uint8)
    images = [[Image.fromarray(pixels[(i + j) % 8]) for j in range(1 + i % 2)] for i in range(8)]
    data = dataset([[{"role": "user", "content": text(i, 2)}] for i in range(8)], images=images)
    model = AutoModelForImageTextToText.from_pretrained(folder / "vision", attn_implementation=attention)
    processor = AutoProcessor.from_pretrained(folder / "vision", padding_side="left")
    trainer = trl_class(f"trl.{kind}Trainer")(model, id_sum, args, data, processing_class=processor)
    return train(trainer, trainer.ref_model)


@slow
@pytest.mark.parametrize(("groups", "kind", "family"), [(2, "GRPO", "qwen2_5_vl"), (1, "RLOO", "gemma3")])
def test_prompts_with_images(ranks, tmp_path, groups, kind, family):
    save_tiny_model(family, tmp_path / "vision")
    compare(ranks, groups, with_images, tmp_path, kind)


def from_a_server(size, folder, kind):
    attention = start(size)
    args = config(f"trl.{kind}Config", folder, **ROLLOUTS, use_vllm=True, vllm_mode="server")
    with serving(VLLMServer()) as server:
        result = train(trl_class(f"trl.{kind}Trainer")(load(folder, "policy", attention), id_sum, args, prompts()))
    return result | {"requests": server.requests, "sent": server.weights}


@pytest.mark.parametrize(("groups", "kind"), [(2, "GRPO"), pytest.param(1, "RLOO", marks=slow)])
def test_a_vllm_server_is_asked_what_a_plain_run_asks(ranks, models, groups, kind):
    (first, *others), (plain, *_) = compare(ranks, groups, from_a_server, models, kind)
    assert first["requests"] == plain["requests"] != []
    assert not any(result["requests"] for result in others)
    torch.testing.assert_close(first["sent"], plain["sent"])


def with_tools(size, folder):
    attention, called = start(size), []

    def roll(sides: int) -> int:
        """Rolls a die.

        Args:
            sides: How many it has.
        """
        called.append(sides)
        if sides % 2:
            raise ValueError("No such die.")
        return random.randrange(sides)

    tokenizer = AutoTokenizer.from_pretrained(folder / "policy")
    tokenizer.chat_template = trl_class("trl.chat_template_utils.qwen3_chat_template")

    def answer(prompt, sample):
        call = f'<tool_call>\n{{"name": "roll", "arguments": {{"sides": {6 + sample}}}}}\n</tool_call>'
        return tokenizer.encode("Done" if "<tool_response>" in tokenizer.decode(prompt) else call)

    options = ROLLOUTS | {"max_completion_length": 400, "max_steps": 1, "learning_rate": 2.0}
    args = config("trl.GRPOConfig", folder, **options, use_vllm=True, vllm_mode="server")
    args.vllm_importance_sampling_correction = False  # the stand-in's log-probabilities are made up
    data = dataset([[{"role": "user", "content": text(i, 2)}] for i in range(4)])
    with serving(VLLMServer(answer)):
        model = load(folder, "policy", attention)
        trainer = trl_class("trl.GRPOTrainer")(model, id_sum, args, data, processing_class=tokenizer, tools=[roll])
        return train(trainer) | {"called": called}


@slow
def test_tools_are_called_once_a_group(ranks, models):
    sharded, plain = compare(ranks, 1, with_tools, models)
    assert plain[0]["called"] == [6, 7]
    assert [result["called"] for result in sharded] == [[6, 7], []]


def own_rollouts(size, folder):
    def rollout(prompts, trainer):
        ids = trainer.processing_class(prompts)["input_ids"]
        noise = np.random.default_rng(dist.get_rank())  # so the two ranks of the group differ
        completions = noise.integers(5, 90, (len(ids), 3)).tolist()
        return {"prompt_ids": ids, "completion_ids": completions, "logprobs": None}

    attention = start(size)
    args = config("trl.GRPOConfig", folder, **ROLLOUTS)
    return train(
        trl_class("trl.GRPOTrainer")(load(folder, "policy", attention), id_sum, args, prompts(), rollout_func=rollout)
    )


@slow
def test_a_rollout_function_is_taken_from_the_first_rank(ranks, models):
    compare(ranks, 1, own_rollouts, models)


def refusals(folder):
    def grpo(reward=id_sum, args=None, attention="sp_auto", trainer_options=None, **options):
        args = args or config("trl.GRPOConfig", folder, **ROLLOUTS | options)
        model = load(folder, "policy", attention)
        return trl_class("trl.GRPOTrainer")(model, reward, args, prompts(), **trainer_options or {})

    fresh_engines()
    early = config("trl.GRPOConfig", folder, **ROLLOUTS)
    sp_train.enable(size=2)

    class Game:
        def reset(self, **_):
            pass

    for message, options in {
        "made before sp_train.enable": {"args": early},
        "vllm_mode='colocate'": {"use_vllm": True, "vllm_mode": "colocate"},
        "use_transformers_continuous_batching": {"use_transformers_continuous_batching": True},
        r"is 2, which must be a multiple of num_generations=4 and of 1 group": {"num_generations": 4},
        "eval_batch_size is 1": {
            "per_device_eval_batch_size": 1,
            "eval_strategy": "steps",
            "trainer_options": {"eval_dataset": prompts()},
        },
        r"of 2 group\(s\) of 1 rank": {"generation_batch_size": 6, "attention": "sdpa"},
    }.items():
        with pytest.raises(sp_train.SequenceParallelError, match=message):
            grpo(**options)
    tooling = mock.patch.multiple("trl.trainer.grpo_trainer", supports_tool_calling=lambda _: True)
    with tooling, pytest.raises(sp_train.SequenceParallelError, match="environment_factory"):
        grpo(trainer_options={"environment_factory": Game})

    def broken(**_):
        raise TimeoutError("the judge is down")

    with pytest.raises(sp_train.SequenceParallelError, match="TimeoutError: the judge is down"):
        grpo(broken).train()

    # As a release of TRL would that renames what we rely on.
    trainer = grpo()
    del trainer._pending_metrics
    with pytest.raises(AttributeError, match="no _pending_metrics in this release of trl"):
        trainer.train()
    with pytest.MonkeyPatch.context() as patch, pytest.raises(AttributeError, match="no _tokenize_prompts"):
        patch.delattr(trl_class("trl.GRPOTrainer"), "_tokenize_prompts")
        runpy.run_module("sp_train.trainers.trl_video")


def test_what_cannot_work_is_refused_on_every_rank(ranks, models):
    ranks(2, refusals, models)
