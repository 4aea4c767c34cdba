"""Reinforcement learning (GRPO) of a vision-language model on videos, with TRL and LoRA. It needs `pip install trl`.

    deepspeed --num_gpus 8 recipes/grpo_video.py --model Qwen/Qwen3-VL-8B-Instruct --data questions.jsonl \\
        --size 8 --frames 256 --output_dir outputs/grpo --deepspeed configs/zero2.json

The data is in any form that `sp-train finetune` reads, such as {"video": path, "question": text, "answer": text}, and
the model sees each video as it does there, with its time stamps. Any GRPOConfig field is a flag.

A micro-batch holds all the rollouts of one question. So its video is decoded once, and is encoded, prefilled and
trained on once for all of them.
"""

import difflib
from dataclasses import dataclass
from typing import Any

from transformers import AutoModelForImageTextToText, HfArgumentParser
from trl import GRPOConfig

import sp_train
from sp_train.data import DataOptions, load_processor
from sp_train.evaluation.measures import chosen_letter, without_reasoning
from sp_train.models.loading.lora import lora_config
from sp_train.trainers.trl_video import VideoGRPOTrainer


@dataclass
class Options:
    model: str
    data: str
    size: int = 2
    fps: float = 2.0
    frames: int = 32  # the most that are taken from a video, evenly spaced
    frame_side: int = 448  # a frame has at most the pixels of a square with this side
    lora_rank: int = 16


def ends_in_answer(
    completions: list[list[dict[str, str]]], reference: list[str], choices: list[dict], **_: Any
) -> list:
    """1 or 0 for multiple choice. Otherwise, how like the answer a rollout's last line is, from 0 to 1."""
    rewards = []
    for turns, wanted, options in zip(completions, reference, choices, strict=True):
        reply = without_reasoning(turns[-1]["content"])
        if wanted is None:
            rewards.append(None)
        elif wanted in options:
            rewards.append(float(chosen_letter(reply, options) == wanted))
        else:
            rewards.append(difflib.SequenceMatcher(a=reply.rpartition("\n")[2].lower(), b=wanted.lower()).ratio())
    return rewards


def main(argv: list[str] | None = None) -> VideoGRPOTrainer:
    options, flags = HfArgumentParser(Options, allow_abbrev=False).parse_args_into_dataclasses(
        argv, return_remaining_strings=True
    )
    sp_train.enable(size=options.size)  # before the GRPOConfig is made
    parser = HfArgumentParser(GRPOConfig)
    parser.set_defaults(num_generations=8, per_device_train_batch_size=8, steps_per_generation=1, learning_rate=1e-5)
    (args,) = parser.parse_args_into_dataclasses(flags)

    model = AutoModelForImageTextToText.from_pretrained(options.model, attn_implementation="sp_auto")
    trainer = VideoGRPOTrainer(
        model,
        ends_in_answer,
        args,
        options.data,
        load_processor(options.model),
        DataOptions(fps=options.fps, max_frames=options.frames, max_pixels=options.frame_side**2),
        peft_config=lora_config(model, r=options.lora_rank),
    )
    trainer.train()
    trainer.save_model()
    return trainer


if __name__ == "__main__":
    main()
