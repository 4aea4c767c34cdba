"""Questions about real video files, and what stock transformers makes of them in one process, one at a time."""

import argparse
import json
from contextlib import contextmanager
from functools import partial
from unittest import mock

import pytest
import torch
import transformers
from transformers import video_processing_utils
from transformers.video_utils import load_video

from sp_train.cli import evaluate as command
from tests.support.training import fresh_engines
from tests.support.videos import write_video

NEW = 5
ANIMALS = {"A": "owl", "B": "cod", "C": "elk"}


def evaluate(*words):
    """The command, on ranks that are already up."""
    fresh_engines()
    parser = argparse.ArgumentParser()
    command.add_arguments(parser)
    return command.evaluate_recipe(parser.parse_args([*map(str, words), "--max-new-tokens", str(NEW)]))


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def read_records(folder):
    return [json.loads(line) for line in (folder / "predictions.jsonl").read_text().splitlines()]


def text_rows(count):
    return [{"id": f"q{n}", "question": "Count " * (n + 1), "answer": str(n), "parity": n % 2} for n in range(count)]


def video_rows(folder):
    """Two videos whose rows alternate, with free, multiple-choice and unanswered questions, and a row with no video."""
    write_video(folder / "short.mp4", range(40))
    write_video(folder / "long.mp4", range(100, 180))
    rows = []
    for number, video in enumerate(["short.mp4", "long.mp4"] * 3):
        row = {"id": f"v{number}", "video": video, "question": f"What happens at {number} s{'?' * number}"}
        kinds = [{"answer": "Nothing at all."}, {"options": [*ANIMALS.values()], "answer": "ABC"[number % 3]}, {}]
        rows.append(row | kinds[number // 2] | {"kind": {"name": ["free", "choice", "open"][number // 2]}})
    return [*rows, {"question": "And with no video?", "answer": "Less."}]


@contextmanager
def decoding_with_pyav():
    """By default transformers decodes with torchcodec, which needs a system's FFmpeg."""

    def fetch(self, videos, sample_indices_fn=None):
        if isinstance(videos, list):
            return list(zip(*(fetch(self, video, sample_indices_fn) for video in videos), strict=True))
        return load_video(videos, backend="pyav", sample_indices_fn=sample_indices_fn)

    with mock.patch.object(video_processing_utils.BaseVideoProcessor, "fetch_videos", fetch):
        yield


def stock_inputs(processor, folder, row, answer=None):
    text = "\n".join([row["question"], *(f"{letter}. {ANIMALS[letter]}" for letter in ANIMALS if "options" in row)])
    has_media = hasattr(processor, "tokenizer")
    video = [{"type": "video", "video": str(folder / row["video"])}] if "video" in row else []
    turns = [("user", video, text), *([("assistant", [], answer)] if answer else [])]
    messages = [
        {"role": role, "content": [*media, {"type": "text", "text": said}] if has_media else said}
        for role, media, said in turns
    ]
    with decoding_with_pyav():
        return processor.apply_chat_template(
            messages, add_generation_prompt=not answer, tokenize=True, return_dict=True, return_tensors="pt"
        )


@torch.no_grad()
def stock_record(model, processor, folder, row):
    tokenizer, inputs_for = getattr(processor, "tokenizer", processor), partial(stock_inputs, processor, folder, row)
    prompt = inputs_for()
    length = prompt["input_ids"].shape[1]
    new = model.generate(**prompt, max_new_tokens=NEW, do_sample=False, eos_token_id=tokenizer.eos_token_id)[0, length:]
    record = {"tokens": length, "prediction": tokenizer.decode(new, skip_special_tokens=True)}

    def logprobs(answer):
        """Of its tokens, and then of the end token."""
        inputs = inputs_for(answer)
        ids = inputs["input_ids"][0]
        end = length + ids[length:].tolist().index(tokenizer.eos_token_id) + 1
        return model(**inputs).logits[0, length - 1 : end - 1].log_softmax(-1).gather(1, ids[length:end, None])

    if "answer" in row:
        record["loss"] = -logprobs(row["answer"]).mean().item()
    if "options" in row:
        record["option_logprobs"] = {letter: logprobs(letter)[:-1].sum().item() for letter in ANIMALS}
    return record


def assert_as_stock(output, model, folder, rows, processor=None):
    """`model` is a folder or a model."""
    processor = transformers.AutoProcessor.from_pretrained(processor or model)
    if not isinstance(model, torch.nn.Module):
        has_media = hasattr(processor, "tokenizer")
        auto = transformers.AutoModelForImageTextToText if has_media else transformers.AutoModelForCausalLM
        model = auto.from_pretrained(model)
    records = read_records(output)
    assert [(record["row"], record["id"]) for record in records] == [(n, r.get("id")) for n, r in enumerate(rows, 1)]
    for record, row in zip(records, rows, strict=True):
        wanted = stock_record(model.eval(), processor, folder, row)
        assert (record["tokens"], record["prediction"]) == (wanted["tokens"], wanted["prediction"])
        assert record["reference"] == row.get("answer")
        assert record["scores"].get("loss", 0) == pytest.approx(wanted.get("loss", 0), rel=1e-5), (record, wanted)
        assert record.get("option_logprobs", {}) == pytest.approx(wanted.get("option_logprobs", {}), rel=1e-5)
        if options := wanted.get("option_logprobs"):
            assert record["scores"]["choice_logprob"] == (max(options, key=options.get) == row["answer"])
    return records
