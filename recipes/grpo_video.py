"""Reinforcement learning (GRPO) of a vision-language model on videos, with TRL's stock trainer and LoRA.

    deepspeed --num_gpus 8 recipes/grpo_video.py --model Qwen/Qwen3-VL-8B-Instruct --data questions.jsonl \\
        --size 8 --frames 256 --output_dir outputs/grpo --deepspeed configs/zero2.json

Each line of the data is {"video": path, "question": text, "answer": text}, with paths relative to the file. A rollout
is rewarded for ending in the answer. Any GRPOConfig field is a flag. It needs `pip install trl`.

TRL's loss passes images to the model but not videos, so each video goes in as its frames. A micro-batch holds all the
rollouts of one question, so those frames are encoded, prefilled and trained on once, and not once a rollout.
"""

import difflib
import functools
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import datasets
from peft import LoraConfig
from PIL import Image
from transformers import AutoModelForImageTextToText, AutoProcessor, HfArgumentParser
from transformers.video_utils import load_video
from trl import GRPOConfig, GRPOTrainer

import sp_train


@dataclass
class Options:
    model: str
    data: str
    size: int = 2
    frames: int = 32  # evenly spaced
    frame_side: int = 448  # the most pixels on a frame's longer side
    lora_rank: int = 16


def read_questions(path: Path, options: Options) -> datasets.Dataset:
    @functools.lru_cache(maxsize=1)  # the sampler asks for a question once for each of its rollouts
    def frames_of(video: str) -> list[Image.Image]:
        frames, _ = load_video(str(path.parent / video), num_frames=options.frames, backend="pyav")
        images = [Image.fromarray(frame) for frame in frames]
        for image in images:
            image.thumbnail((options.frame_side, options.frame_side))
        return images

    def decode(rows: dict[str, list[str]]) -> dict[str, list[Any]]:
        return {
            "images": [frames_of(video) for video in rows["video"]],
            "prompt": [[{"role": "user", "content": question}] for question in rows["question"]],
            "answer": rows["answer"],
        }

    lines = path.read_text(encoding="utf-8-sig").split("\n")
    return datasets.Dataset.from_list([json.loads(line) for line in lines if line.strip()]).with_transform(decode)


def ends_in_answer(completions: list[list[dict[str, str]]], answer: list[str], **_: Any) -> list[float]:
    """How like the answer a rollout's last line is, from 0 to 1."""
    last_lines = [turns[-1]["content"].strip().rpartition("\n")[2] for turns in completions]
    return [
        difflib.SequenceMatcher(a=line.lower(), b=wanted.lower()).ratio()
        for line, wanted in zip(last_lines, answer, strict=True)
    ]


def main(argv: list[str] | None = None) -> GRPOTrainer:
    options, flags = HfArgumentParser(Options, allow_abbrev=False).parse_args_into_dataclasses(
        argv, return_remaining_strings=True
    )
    sp_train.enable(size=options.size)  # before the GRPOConfig is made
    parser = HfArgumentParser(GRPOConfig)
    parser.set_defaults(num_generations=8, per_device_train_batch_size=8, steps_per_generation=1, learning_rate=1e-5)
    (args,) = parser.parse_args_into_dataclasses(flags)

    trainer = GRPOTrainer(
        AutoModelForImageTextToText.from_pretrained(options.model, attn_implementation="sp_auto"),
        ends_in_answer,
        args,
        read_questions(Path(options.data), options),
        processing_class=AutoProcessor.from_pretrained(options.model, padding_side="left"),
        peft_config=LoraConfig(r=options.lora_rank, target_modules=r".*(language|text)_model.*_proj"),
    )
    trainer.train()
    trainer.save_model()
    return trainer


if __name__ == "__main__":
    main()
