"""Needle in a haystack: hides one fact in a long text or video, asks for it, and maps accuracy by length and depth.

    torchrun --nproc-per-node 2 recipes/needle.py text HuggingFaceTB/SmolLM2-135M-Instruct --lengths 1024 4096
    torchrun --nproc-per-node 2 recipes/needle.py video HuggingFaceTB/SmolVLM2-256M-Video-Instruct --lengths 4 16

The ranks of a group share each prompt and its cache. Several groups share out the trials.
"""

import argparse
import json
import random
import re
from itertools import product
from pathlib import Path
from statistics import mean

import numpy as np
import torch
import torch.distributed as dist
from matplotlib.figure import Figure
from PIL import Image, ImageDraw, ImageFont
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText, AutoProcessor, AutoTokenizer

import sp_train

WHO = ("The baker", "A sailor", "My neighbour", "The old teacher", "A tired courier", "The gardener", "Her cousin")
DID = ("painted", "looked for", "walked past", "repaired", "wrote about", "forgot", "asked about", "measured")
WHAT = ("the wooden gate", "a blue kettle", "the north bridge", "an empty barn", "the harbour wall", "a torn map")
WHEN = ("at dawn", "before the rain", "last winter", "after lunch", "on market day", "late at night")
WORDS = ("APPLE", "TIGER", "RIVER", "PIANO", "ROCKET", "CANDLE", "WINTER", "GARDEN", "LEMON", "BRIDGE", "HORSE")
SIDE = 512  # of a frame, in pixels


class TextHaystack:
    """A five-digit code in one sentence among many. A length counts the whole prompt's tokens, to within a few."""

    auto_model, unit = AutoModelForCausalLM, "tokens"
    question = "\n\nWhat is the secret code? Answer with the number only."

    def __init__(self, model, source):
        self.tokenizer = AutoTokenizer.from_pretrained(model)
        self.source = source and self.encode(source.read_text(encoding="utf-8"))

    def encode(self, text):
        return self.tokenizer.encode(text, add_special_tokens=False, verbose=False)

    def prompt(self, text):
        if self.tokenizer.chat_template is None:  # a base model
            return self.tokenizer(f"{text}{self.question}\nThe secret code is", return_tensors="pt")
        turns = [{"role": "user", "content": text + self.question}]
        return self.tokenizer.apply_chat_template(turns, add_generation_prompt=True, return_tensors="pt")

    def trial(self, length, depth, rng):
        secret = str(rng.randrange(10_000, 100_000))
        needle = f" The secret code is {secret}."
        room = length - self.prompt(needle)["input_ids"].shape[1]
        if room < 1:
            raise SystemExit(f"The needle and the question alone take {length - room} tokens. Raise --lengths.")
        sentences = (f" {' '.join(map(rng.choice, (WHO, DID, WHAT, WHEN)))}." for _ in range(room // 6 + 1))
        hay = self.source or self.encode("".join(sentences))
        text = self.tokenizer.decode((hay * -(-room // len(hay)))[:room])
        gaps = [0, *(found.end() for found in re.finditer(r"[.!?](?=\s)|[\n。]", text)), len(text)]
        place = min(gaps, key=lambda gap: abs(gap - depth * len(text)))
        return self.prompt(text[:place] + needle + text[place:]), secret


class VideoHaystack:
    """A word written on one frame among many. A length counts frames, at one a second."""

    auto_model, unit = AutoModelForImageTextToText, "frames"
    question = "One frame of the video shows a word. What is the word?"

    def __init__(self, model, source):
        self.processor = AutoProcessor.from_pretrained(model)
        self.tokenizer = self.processor.tokenizer
        self.source = source and sorted(source.iterdir())

    def hay(self, index, rng):
        if self.source:
            return Image.open(self.source[index % len(self.source)]).convert("RGB").resize((SIDE, SIDE))
        frame = Image.new("RGB", (SIDE, SIDE), tuple(rng.choices(range(256), k=3)))
        for _ in range(6):
            centre, colour = rng.choices(range(SIDE), k=2), tuple(rng.choices(range(256), k=3))
            ImageDraw.Draw(frame).regular_polygon((*centre, rng.randrange(30, 120)), rng.randrange(3, 7), fill=colour)
        return frame

    def trial(self, length, depth, rng):
        secret, frames = rng.choice(WORDS), [self.hay(index, rng) for index in range(length)]
        draw = ImageDraw.Draw(frames[round(depth * (length - 1))])
        draw.rectangle((0, 0.35 * SIDE, SIDE, 0.65 * SIDE), fill="white")
        draw.text((SIDE / 2, SIDE / 2), secret, fill="black", font=ImageFont.load_default(SIDE // 5), anchor="mm")

        turns = [{"role": "user", "content": [{"type": "video"}, {"type": "text", "text": self.question}]}]
        text = self.processor.apply_chat_template(turns, add_generation_prompt=True, tokenize=False)
        timing = {"total_num_frames": length, "fps": 1.0, "duration": length, "frames_indices": list(range(length))}
        video = {"videos": [np.stack(frames)], "video_metadata": [timing], "do_sample_frames": False}
        return self.processor(text=[text], **video, add_special_tokens=False, return_tensors="pt"), secret


HAYSTACKS = {"text": TextHaystack, "video": VideoHaystack}


def run_trial(model, haystack, args, length, depth, repeat):
    inputs, secret = haystack.trial(length, depth, random.Random(f"{args.seed} {length} {depth} {repeat}"))
    # Pixels stay on the host, where each rank picks out its own frames.
    inputs = {name: value if "pixel" in name else value.to(model.device) for name, value in inputs.items()}
    tokens = inputs["input_ids"].shape[1]
    output = model.generate(**inputs, max_new_tokens=args.max_new_tokens, do_sample=False, use_cache=True)
    answer = haystack.tokenizer.decode(output[0, tokens:], skip_special_tokens=True).strip()
    found = re.search(rf"\b{secret}\b", answer, re.IGNORECASE) is not None
    return {"length": length, "depth": depth, "tokens": tokens, "secret": secret, "answer": answer, "found": found}


def accuracy_of(trials, lengths, depths):
    """`[depth][length]`"""
    return [
        [mean(float(t["found"]) for t in trials if (t["length"], t["depth"]) == (length, depth)) for length in lengths]
        for depth in depths
    ]


def heat_map(accuracy, lengths, depths, unit, title):
    figure = Figure(figsize=(max(5.5, 2 + 0.7 * len(lengths)), max(3, 1.3 + 0.4 * len(depths))), layout="constrained")
    axes = figure.subplots()
    figure.colorbar(axes.imshow(accuracy, cmap="viridis", vmin=0, vmax=1, aspect="auto"), label="accuracy")
    for (row, column), value in np.ndenumerate(accuracy):
        axes.text(column, row, f"{value:.0%}", ha="center", va="center", color="black" if value > 0.6 else "white")
    axes.set_xticks(range(len(lengths)), [f"{length:,}" for length in lengths])
    axes.set_yticks(range(len(depths)), [f"{depth:.0%}" for depth in depths])
    axes.set(xlabel=f"length in {unit}", ylabel="depth of the needle")
    axes.set_title(title, fontsize="medium")
    return figure


def parse_arguments(argv):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("kind", choices=HAYSTACKS)
    parser.add_argument("model", help="a name on the hub, or a folder")
    parser.add_argument("--lengths", type=int, nargs="+", required=True, help="in tokens, or in frames")
    parser.add_argument("--depths", type=float, nargs="+", default=[0, 0.25, 0.5, 0.75, 1], help="0 is the start")
    parser.add_argument("--trials", type=int, default=1, help="for each length and depth")
    parser.add_argument("--haystack", type=Path, help="a UTF-8 text file, or a folder of frames (default: made up)")
    parser.add_argument("--max-new-tokens", type=int, default=16)
    parser.add_argument("--size", type=int, help="ranks in a group (default: all)")
    parser.add_argument("--prefill-chunk", type=int, help="tokens that the group prefills at a time (default: all)")
    parser.add_argument("--attention", default="sp_auto", choices=["sp_auto", "sp_ulysses", "sp_allgather", "sp_ring"])
    parser.add_argument("--dtype", default="auto", choices=["auto", "float32", "bfloat16", "float16"])
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--output", type=Path, default=Path("outputs/needle"), help="gets KIND.png and KIND.json")
    parser.add_argument("--local_rank", help=argparse.SUPPRESS)  # from the deepspeed launcher
    args = parser.parse_args(argv)
    if min(*args.lengths, args.trials, args.max_new_tokens) < 1 or not all(0 <= depth <= 1 for depth in args.depths):
        parser.error("--lengths, --trials and --max-new-tokens must be above 0, and --depths from 0 to 1")
    if source := args.haystack:
        text = args.kind == "text"
        if not (source.is_file() and source.stat().st_size if text else source.is_dir() and any(source.iterdir())):
            parser.error(f"--haystack {source} must be a {'text file' if text else 'folder of frames'}, and not empty")
    args.lengths, args.depths = sorted(set(args.lengths)), sorted(set(args.depths))
    return args


def main(argv=None):
    args = parse_arguments(argv)
    args.output.mkdir(parents=True, exist_ok=True)
    sp_train.enable(size=args.size, prefill_chunk=args.prefill_chunk)
    size, rank = args.size or dist.get_world_size(), dist.get_rank()
    device = "cpu" if dist.get_backend() == "gloo" else torch.accelerator.current_accelerator()

    haystack = HAYSTACKS[args.kind](args.model, args.haystack)
    model = haystack.auto_model.from_pretrained(args.model, attn_implementation=args.attention, dtype=args.dtype)
    model = sp_train.parallelize(model.to(device))

    trials = []
    for done, length in enumerate(args.lengths, 1):
        cells = list(product(args.depths, range(args.trials)))[rank // size :: dist.get_world_size() // size]
        everyone = [None] * dist.get_world_size()
        dist.all_gather_object(everyone, [run_trial(model, haystack, args, length, *cell) for cell in cells])
        new = sorted((trial for group in everyone[::size] for trial in group), key=lambda trial: trial["depth"])
        trials += new
        if rank == 0:  # after each length, so that running out of memory at the next loses nothing
            lengths, name = args.lengths[:done], args.output / args.kind
            accuracy = accuracy_of(trials, lengths, args.depths)
            results = {"model": args.model, "lengths": lengths, "depths": args.depths, "accuracy": accuracy}
            name.with_suffix(".json").write_text(json.dumps(results | {"trials": trials}, indent=1))
            title = f"{Path(args.model).name}, {args.trials} trial(s) a cell"
            heat_map(accuracy, lengths, args.depths, haystack.unit, title).savefig(name.with_suffix(".png"), dpi=110)
            found = sum(trial["found"] for trial in new)
            print(f"{length} {haystack.unit}: found {found} of {len(new)}. See {name}.png", flush=True)


if __name__ == "__main__":
    main()
    dist.destroy_process_group()
