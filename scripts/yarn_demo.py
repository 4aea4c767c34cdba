"""A few steps of recipes/smollm2-135m-yarn.yaml on a CPU, and the held-out loss at positions past the trained length.

    python scripts/yarn_demo.py DIR

The text is the language reference that comes with Python. Its start is held out, and plain transformers measures it.
A whole document of 32K tokens is too slow here, so the positions jump ahead in the middle of a short one.
"""

import json
import sys
from pathlib import Path
from pydoc_data.topics import topics

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, PreTrainedTokenizerBase

from sp_train.cli import main

RECIPE = Path(__file__).parents[1] / "recipes/smollm2-135m-yarn.yaml"
MODEL = "HuggingFaceTB/SmolLM2-135M"  # trained on 8,192 positions
STEPS, TOKENS = 8, 512


def train(ids: torch.Tensor, tokenizer: PreTrainedTokenizerBase, folder: Path) -> None:
    rows = [{"text": tokenizer.decode(window)} for window in ids.split(TOKENS)]
    (folder / "train.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    flags = "--size 1 --bf16 --gradient-accumulation-steps 1 --warmup-steps 0 --activation-checkpointing false"
    paths = ["--data", str(folder / "train.jsonl"), "--output", str(folder / "model"), "--save-strategy", "no"]
    if code := main(["finetune", str(RECIPE), *paths, *flags.split()]):
        sys.exit(code)


@torch.no_grad()
def loss_of_second_half(model: torch.nn.Module, ids: torch.Tensor, end: int) -> float:
    """The first half of `ids` is at positions from 0, and the second at those that lead up to `end`."""
    positions = torch.cat([torch.arange(TOKENS), torch.arange(end - TOKENS, end)])
    labels = ids.masked_fill(positions < TOKENS, -100)
    mask = torch.ones_like(ids)  # without one, transformers takes the jump for the start of another document
    return model(ids[None], attention_mask=mask[None], position_ids=positions[None], labels=labels[None]).loss.item()


def measure(ids: torch.Tensor, trained: Path) -> None:
    for title, name, config in [
        ("published", MODEL, None),
        ("with YaRN, untrained", MODEL, AutoConfig.from_pretrained(trained)),
        (f"with YaRN, after {STEPS} steps", trained, None),
    ]:
        model = AutoModelForCausalLM.from_pretrained(name, config=config, dtype=torch.bfloat16)
        losses = [f"{loss_of_second_half(model, ids, end):.2f} up to {end}" for end in (2 * TOKENS, 16384, 32768)]
        print(f"{title}: {', '.join(losses)}", flush=True)


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    folder.mkdir(parents=True)
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    ids = tokenizer("\n".join(topics[name] for name in sorted(topics)), return_tensors="pt").input_ids[0]
    train(ids[-STEPS * TOKENS :], tokenizer, folder)
    measure(ids[: 2 * TOKENS], folder / "model")
