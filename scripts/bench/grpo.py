"""The benchmark's row on a whole step of TRL's stock GRPO trainer: rollouts, rewards, backward and the optimizer."""

import os
import tempfile
from functools import partial

import torch
from huggingface_hub import constants
from tokenizers import Tokenizer, models, pre_tokenizers
from torch.optim.optimizer import register_optimizer_step_pre_hook
from transformers import PreTrainedTokenizerFast

import sp_train

from .comparing import agreement, timed
from .contenders import OURS, UNSHARED
from .workloads import build, llama, text

ROLLOUTS = 8


def grpo(setup):
    """Decoding costs both contenders about the same, so longer rollouts gain less."""
    prompt, length = setup.tokens // 4, setup.tokens // 64
    with tempfile.TemporaryDirectory() as folder:
        trainers = {
            name: trainer_for(setup, folder, prompt, length, share_prefixes=name == OURS) for name in (OURS, UNSHARED)
        }
        results = {name: first_step(trainer) for name, trainer in trainers.items()}
        steps = {name: partial(step, trainer) for name, trainer in trainers.items()}
        label = f"A whole GRPO step: {ROLLOUTS} rollouts of {length} tokens after a prompt of {prompt:,}"
        yield timed("grpo", label, setup, steps, agreement(setup, results))


def trainer_for(setup, folder, prompt, length, **settings):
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
        build(llama(setup.scale), setup.attention, setup.device, setup.dtype),
        lambda completion_ids, **_: [sum(rollout) % 17 for rollout in completion_ids],
        args,
        datasets.Dataset.from_dict({"prompt": [" ".join(map(str, ids))]}),
        processing_class=PreTrainedTokenizerFast(tokenizer_object=words, pad_token="<pad>", eos_token="<eos>"),
    )


def first_step(trainer):
    """Sets the trainer up. Returns the loss, and a gradient that has come through every layer."""
    gradients = []
    weight = trainer.model.model.layers[0].self_attn.k_proj.weight
    torch.manual_seed(0)
    with register_optimizer_step_pre_hook(lambda *_: gradients.append(weight.grad.float().cpu().clone())):
        return trainer.train().training_loss, *gradients


def step(trainer):
    """The body of the Trainer's loop. Each call of `train` would add its set-up to the time."""
    trainer.training_step(trainer.model_wrapped, next(iter(trainer.get_train_dataloader())), None)
    trainer.optimizer.step()
    trainer.model.zero_grad()
