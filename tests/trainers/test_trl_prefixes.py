"""TRL's stock trainers run a repeated prompt once, and still equal a plain run."""

import pytest

from tests.trainers.test_trl_rollouts import ROLLOUTS, dataset, id_sum
from tests.trainers.trl_runs import compare, config, load, start, text, train, trl_class


def long_prompts(size, folder, kind):
    attention, prompts = start(size), [text(i, 20 + i) for i in range(4)]
    if kind == "DPO":
        args = config("trl.DPOConfig", folder, max_steps=2, per_device_train_batch_size=1)
        more = {"train_dataset": dataset(prompts, chosen=[" fox"] * 4, rejected=[" lazy dog"] * 4)}
    else:
        options = {"num_generations": 8, "per_device_train_batch_size": 8, "max_completion_length": 2, "beta": 0.1}
        args = config(f"trl.{kind}Config", folder, **ROLLOUTS | options)
        more = {"train_dataset": dataset(prompts), "reward_funcs": id_sum}
    trainer = trl_class(f"trl.{kind}Trainer")(load(folder, "policy", attention), args=args, **more)
    return train(trainer, trainer.ref_model)


@pytest.mark.parametrize(
    ("groups", "kind", "gain"),
    [
        (1, "GRPO", 6),
        pytest.param(2, "RLOO", 6, marks=pytest.mark.slow),
        pytest.param(2, "DPO", 1.8, marks=pytest.mark.slow),
    ],
)
def test_a_group_runs_a_fraction_of_the_plain_runs_tokens(ranks, models, groups, kind, gain):
    """The gain is short of the 8 rollouts, or the 2 answers, by the tokens that they do not share."""
    sharded, plain = compare(ranks, groups, long_prompts, models, kind)
    assert sum(result["tokens"] for result in plain) > gain * sum(result["tokens"] for result in sharded) > 0
