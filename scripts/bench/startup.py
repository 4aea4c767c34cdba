"""How long `finetune` waits for its data: the first time, and again when nothing has changed."""

import json
import random
import tempfile
from pathlib import Path
from unittest import mock

import datasets
import torch.distributed as dist
import transformers
from PIL import Image
from tokenizers import Tokenizer, models, pre_tokenizers, trainers

from sp_train.comm.failures import on_first_rank
from sp_train.data import DataOptions, prepare_data

from . import meters
from .comparing import Figure

TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role + '\\n' }}{% for part in m.content %}"
    "{{ part.text if part.type == 'text' else '<image>' }}{% endfor %}<|im_end|>{{ '\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant{{ '\\n' }}{% endif %}"
)


def start_up(setup):
    """Chats of 150 words, a tenth of them with an image file of their own."""
    rows = 30_000 if setup.scale.tokens > 1000 else 100
    draw = random.Random(0)
    words = ["".join(draw.choices("abcdefghijklmnop", k=draw.randint(2, 9))) for _ in range(2000)]
    processor = _processor(words)
    # In the current folder, which on a cluster every node sees.
    scratch = tempfile.TemporaryDirectory(prefix=".start-up-", dir=".") if dist.get_rank() == 0 else None
    folder = on_first_rank(lambda: _write(Path(scratch.name).absolute(), rows, words, draw))

    def prepare():
        prepare_data(folder / "chats.jsonl", processor, DataOptions(pack=4096))

    with mock.patch.object(datasets.config, "HF_DATASETS_CACHE", folder / "cache"):
        seconds = {name: meters.seconds(prepare, setup.clock) for name in ("the first time", "again")}
    if scratch:
        scratch.cleanup()
    label = f"Start-up on unchanged data, {rows:,} rows"
    share = seconds["again"] / seconds["the first time"]
    yield Figure("start-up", label, share, "s", seconds, form="{:.1%} of the first time")


def _processor(words):
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    special, alphabet = ["<|im_start|>", "<|im_end|>", "<image>"], pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(special_tokens=special, initial_alphabet=alphabet, show_progress=False)
    backend.train_from_iterator([" ".join(words)], trainer)
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<|im_end|>")
    return transformers.LlavaProcessor(transformers.CLIPImageProcessor(), tokenizer, 28, chat_template=TEMPLATE)


def _write(folder, rows, words, draw):
    with open(folder / "chats.jsonl", "w") as file:
        for number in range(rows):
            row = {"prompt": " ".join(draw.choices(words, k=100)), "completion": " ".join(draw.choices(words, k=50))}
            if number % 10 == 0:
                row["image"] = f"{number}.jpg"
                Image.new("RGB", (320, 240), number).save(folder / row["image"])
            print(json.dumps(row), file=file)
    return folder
