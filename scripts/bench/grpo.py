"""The benchmark's row on a whole step of TRL's stock GRPO trainer: rollouts, rewards, backward and the optimizer."""

import os
import tempfile
from functools import partial

import torch
from huggingface_hub import constants
from tokenizers import Tokenizer, models, pre_tokenizers
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import AutoConfig, PreTrainedTokenizerFast

import sp_train

from .comparing import Figure, agreement, timed
from .contenders import OURS, UNSHARED
from .workloads import build, dimensions, llama, text

ROLLOUTS = 8


def grpo(setup):
    """Decoding costs both contenders about the same, so longer rollouts gain less."""
    prompt, length = setup.tokens // 4, setup.tokens // 64
    for key, name, config in (("grpo", "Llama", llama(setup.scale)), ("grpo-hybrid", "hybrid", hybrid(setup.scale))):
        with tempfile.TemporaryDirectory() as folder:
            trainer = partial(trainer_for, setup, config, folder, prompt, length)
            trainers = {OURS: trainer(), UNSHARED: trainer(share_prefixes=False)}
            results = {who: first_step(each) for who, each in trainers.items()}
            steps = {who: partial(step, each) for who, each in trainers.items()}
            label = f"A whole GRPO step of the {name}: {ROLLOUTS} rollouts of {length} tokens after {prompt:,}"
            yield timed(key, label, setup, steps, agreement(setup, results))
    yield collectives(setup)


def hybrid(scale):
    """Qwen3.5's pattern: three gated delta nets, and then attention."""
    heads = {"linear_num_key_heads": scale.heads // 2, "linear_num_value_heads": scale.heads}
    widths = {"linear_key_head_dim": scale.dim, "linear_value_head_dim": scale.dim, "num_hidden_layers": 4}
    return AutoConfig.for_model("qwen3_5_text", **dimensions(scale, **heads, **widths))


def collectives(setup):
    """Counts those of a third new token, for six layers."""
    config, counts = llama(setup.scale, num_hidden_layers=6), {}
    prompts = text([64] * ROLLOUTS, setup.scale.vocabulary)["input_ids"].to(setup.device)
    for name, by_rows in ((OURS, True), ("with the keys divided", False)):
        sp_train.enable(size=setup.ranks, decode_by_rows=by_rows)
        model = sp_train.parallelize(build(config, setup.attention, setup.device, setup.dtype)).eval()
        totals = []
        for new in (2, 3):
            with _Collectives() as meter:
                model.generate(prompts, max_new_tokens=new, min_new_tokens=new, use_cache=True)
            totals.append(meter.count)
        counts[name] = totals[1] - totals[0]
    label = "Collectives for each decoded token, at six layers"
    return Figure("decoding", label, counts[OURS], "collectives", counts, form="{:.0f}")


class _Collectives(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.count += func.namespace == "c10d"
        return func(*args, **kwargs or {})


def trainer_for(setup, config, folder, prompt, length, **settings):
    constants.HF_HUB_OFFLINE = True  # TRL would report each trainer that it makes
    import datasets
    import trl

    # Accelerate reads these, though the process group is already up.
    os.environ.update(MASTER_ADDR="127.0.0.1", LOCAL_WORLD_SIZE=str(setup.ranks))
    sp_train.enable(size=setup.ranks, **settings)
    args = trl.GRPOConfig(
        folder,
        use_cpu=setup.device.type == "cpu",
        bf16=False,  # the weights' own type is used
        max_steps=1,
        optim="sgd",
        learning_rate=0.0,  # so that every round starts from the same weights
        per_device_train_batch_size=ROLLOUTS,
        num_generations=ROLLOUTS,
        max_completion_length=length,
        generation_kwargs={"min_new_tokens": length},
        entropy_coef=0.01,  # or the loss of a first step is always 0, and could not be compared
        save_strategy="no",
        report_to=[],
        disable_tqdm=True,
    )
    vocabulary = ["<pad>", "<bos>", "<eos>", *map(str, range(3, setup.scale.vocabulary))]
    words = Tokenizer(models.WordLevel({word: index for index, word in enumerate(vocabulary)}, "<pad>"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    (ids,) = text([prompt], setup.scale.vocabulary)["input_ids"].tolist()
    return trl.GRPOTrainer(
        build(config, setup.attention, setup.device, setup.dtype),
        lambda completion_ids, **_: [sum(rollout) % 17 for rollout in completion_ids],
        args,
        datasets.Dataset.from_dict({"prompt": [" ".join(map(str, ids))]}),
        processing_class=PreTrainedTokenizerFast(tokenizer_object=words, pad_token="<pad>", eos_token="<eos>"),
    )


def first_step(trainer):
    """Sets the trainer up. Returns the loss, and a gradient that has come through every layer."""
    gradients = []
    weight = trainer.model.model.layers[0].mlp.up_proj.weight
    torch.manual_seed(0)
    with register_optimizer_step_pre_hook(lambda *_: gradients.append(weight.grad.float().cpu().clone())):
        return trainer.train().training_loss, *gradients


def step(trainer):
    """The body of the Trainer's loop. Each call of `train` would add its set-up to the time."""
    trainer.training_step(trainer.model_wrapped, next(iter(trainer.get_train_dataloader())), None)
    trainer.optimizer.step()
    trainer.model.zero_grad()
