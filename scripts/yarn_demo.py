"""A few steps of recipes/smollm2-135m-yarn.yaml on a CPU, and the held-out loss on either side of the trained length.

    python scripts/yarn_demo.py DIR

The text is the language reference that comes with Python. Its start is held out, and plain transformers measures it.
"""

import json
import sys
from pathlib import Path
from pydoc_data.topics import topics

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from sp_train.cli import main

RECIPE = Path(__file__).parents[1] / "recipes/smollm2-135m-yarn.yaml"
MODEL, TRAINED_LENGTH, PAST = "HuggingFaceTB/SmolLM2-135M", 8192, 1280
STEPS, TOKENS = 8, 512  # of training


@torch.no_grad()
def losses(model: torch.nn.Module, ids: torch.Tensor) -> str:
    logits = model(ids[None], logits_to_keep=2 * PAST + 1, use_cache=False).logits[0, :-1].float()
    inside, past = torch.nn.functional.cross_entropy(logits, ids[-2 * PAST :], reduction="none").view(2, PAST).mean(1)
    return f"{inside:.2f} on the last {PAST} tokens inside {TRAINED_LENGTH}, {past:.2f} on the first {PAST} past it"


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    folder.mkdir(parents=True)
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    ids = tokenizer("\n".join(topics[name] for name in sorted(topics)), return_tensors="pt").input_ids[0]
    held_out = ids[: TRAINED_LENGTH + PAST]
    rows = [{"text": tokenizer.decode(window)} for window in ids[-STEPS * TOKENS :].split(TOKENS)]
    (folder / "train.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))

    flags = "--size 1 --bf16 --gradient-accumulation-steps 1 --warmup-steps 0 --activation-checkpointing false"
    paths = ["--data", str(folder / "train.jsonl"), "--output", str(folder / "model"), "--save-strategy", "no"]
    if code := main(["finetune", str(RECIPE), *paths, *flags.split()]):
        sys.exit(code)

    extended = AutoConfig.from_pretrained(folder / "model")
    for title, name, config in [
        ("published", MODEL, None),
        ("with YaRN, untrained", MODEL, extended),
        (f"with YaRN, after {STEPS} steps", folder / "model", None),
    ]:
        model = AutoModelForCausalLM.from_pretrained(name, config=config, dtype=torch.bfloat16)
        print(f"{title}: {losses(model, held_out)}", flush=True)
