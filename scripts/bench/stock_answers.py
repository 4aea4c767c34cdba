"""Answers questions one at a time, as a user of transformers would:  stock_answers.py FOLDER DEVICE DTYPE CORES

It imports nothing of sp_train, and computes no loss.
"""

import json
import sys
from pathlib import Path
from unittest import mock

import torch
import transformers
from transformers.video_utils import load_video

NEW_TOKENS = 16


def fetch_videos(self, paths, sample_indices_fn):
    """transformers' default decoder needs a system's FFmpeg. This is its other one."""
    return zip(*(load_video(path, backend="pyav", sample_indices_fn=sample_indices_fn) for path in paths), strict=True)


@mock.patch.object(transformers.BaseVideoProcessor, "fetch_videos", fetch_videos)
def main(folder, device, dtype, cores):
    folder = Path(folder)
    torch.set_num_threads(int(cores))
    processor = transformers.AutoProcessor.from_pretrained(folder / "model")
    model = transformers.AutoModelForImageTextToText.from_pretrained(folder / "model", dtype=dtype).to(device)
    answers = []
    for line in (folder / "questions.jsonl").read_text().splitlines():
        user, _ = json.loads(line)["messages"]
        user["content"][0]["video"] = str(folder / user["content"][0]["video"])
        inputs = processor.apply_chat_template(
            [user], add_generation_prompt=True, tokenize=True, return_dict=True, return_tensors="pt"
        ).to(device)
        end = processor.tokenizer.eos_token_id
        tokens = model.generate(
            **inputs, max_new_tokens=NEW_TOKENS, do_sample=False, eos_token_id=end, pad_token_id=end
        )
        answers.append(processor.decode(tokens[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True))
    (folder / "stock.json").write_text(json.dumps(answers))


if __name__ == "__main__":
    main(*sys.argv[1:])
