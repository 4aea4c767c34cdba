"""Preference training (DPO) of a vision-language model on long inputs, with TRL's stock trainer and LoRA.

    deepspeed --num_gpus 2 recipes/dpo_vision.py --model Qwen/Qwen3-VL-8B-Instruct --data pairs.jsonl \\
        --size 2 --output_dir outputs/dpo --deepspeed configs/zero2.json

Each line of the data is {"images": [paths], "prompt": text, "chosen": text, "rejected": text}, with paths relative to
the file. Any DPOConfig field is a flag. Each rank measures only its share of the answers' tokens, by chunks, so whole
logits are never built. The reference model is the same one with its adapters switched off. It needs `pip install trl`.
"""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import datasets
from transformers import AutoModelForImageTextToText, AutoProcessor, HfArgumentParser
from trl import DPOConfig, DPOTrainer

import sp_train
from sp_train.models.loading.lora import lora_config


@dataclass
class Options:
    model: str
    data: str
    size: int = 2
    lora_rank: int = 16


def read_pairs(path: Path) -> datasets.Dataset:
    def conversation(row: dict[str, Any]) -> dict[str, Any]:
        return {
            "images": [str(path.parent / image) for image in row["images"]],
            "prompt": [{"role": "user", "content": row["prompt"]}],
            "chosen": [{"role": "assistant", "content": row["chosen"]}],
            "rejected": [{"role": "assistant", "content": row["rejected"]}],
        }

    lines = path.read_text(encoding="utf-8-sig").split("\n")
    pairs = datasets.Dataset.from_list([conversation(json.loads(line)) for line in lines if line.strip()])
    return pairs.cast_column("images", datasets.List(datasets.Image(mode="RGB")))


def main(argv: list[str] | None = None) -> DPOTrainer:
    parser = HfArgumentParser((Options, DPOConfig))
    parser.set_defaults(max_length=None, per_device_train_batch_size=1, learning_rate=5e-5)
    options, args = parser.parse_args_into_dataclasses(argv)
    sp_train.enable(args.deepspeed, size=options.size)

    model = AutoModelForImageTextToText.from_pretrained(options.model, attn_implementation="sp_auto")
    trainer = DPOTrainer(
        model,
        args=args,
        train_dataset=read_pairs(Path(options.data)),
        processing_class=AutoProcessor.from_pretrained(options.model),
        peft_config=lora_config(model, r=options.lora_rank),
    )
    trainer.train()
    trainer.save_model()
    return trainer


if __name__ == "__main__":
    main()
