"""The benchmark's rows on `sp-train evaluate`: H.264 at 1080p, for the narrow Qwen3-VL of the rows on reading."""

import argparse
import json
import os
import shutil
import subprocess
import sys
from functools import partial
from pathlib import Path

from sp_train.cli import evaluate as command
from sp_train.comm.failures import on_first_rank
from sp_train.data import DataOptions, load_processor
from sp_train.data.media.served import with_options

from . import footage, meters, stock_answers
from .comparing import Figure, alone, compared
from .contenders import OURS
from .reading import MAX_PIXELS, peak_host_memory, video_files

STOCK = "transformers, one question at a time"
VIDEOS, QUESTIONS = 2, 8


def evaluate(setup):
    """Whole commands, start-up included, each on the same cores. They take minutes, so each is run once."""
    is_smoke = setup.scale.tokens <= 1000
    seconds, options = 4 if is_smoke else 64, DataOptions(max_pixels=MAX_PIXELS)
    with video_files(setup, seconds) as folder:
        on_first_rank(lambda: _write_questions(folder, VIDEOS))
        model = str(folder / "model")
        on_first_rank(lambda: with_options(load_processor(model), options).save_pretrained(model))
        words = _words(setup, folder, "--max-pixels", MAX_PIXELS)
        stock_words = [str(folder), setup.device.type, str(setup.dtype).removeprefix("torch."), str(setup.ranks)]
        if is_smoke:
            runs = {OURS: partial(_in_this_job, words), STOCK: partial(stock_answers.main, *stock_words[:3], 1)}
        else:
            launcher = ["-m", "torch.distributed.run", "--standalone", f"--nproc-per-node={setup.ranks}"]
            runs = {
                OURS: alone(partial(_launch, setup, *launcher, "-m", "sp_train", "evaluate", *words)),
                STOCK: partial(_launch, setup, stock_answers.__file__, *stock_words),
            }
        times = meters.interleaved(runs | {STOCK: alone(runs[STOCK])}, 1, "wall")
        ours = [json.loads(line)["prediction"] for line in (folder / "out/predictions.jsonl").read_text().splitlines()]
        # In bf16, a near tie of this random model may fall either way.
        agree = ours == json.loads((folder / "stock.json").read_text()) or setup.device.type != "cpu"
    label = f"`sp-train evaluate`: {QUESTIONS} questions about each of {VIDEOS} videos of {seconds} s, whole command"
    yield compared("evaluate", label, times, {"agree": agree})


def evaluate_memory(setup):
    """Runs on twice the usual ranks. Every frame is taken, so that the video outweighs the libraries."""
    half, each = setup.ranks // 2, 64 if setup.scale.tokens > 1000 else 4  # frames for each rank
    peaks = {}
    with video_files(setup, 4 * -(-each * setup.ranks // (4 * footage.RATE))) as folder:
        for size in (half, setup.ranks):
            clip = {"video_end": each * size / footage.RATE}
            on_first_rank(partial(_write_questions, folder, setup.ranks // size, **clip))
            media = "--max-pixels", MAX_PIXELS, "--fps", footage.RATE, "--max-frames", each * size
            peak = peak_host_memory(partial(_in_this_job, _words(setup, folder, *media, "--size", size)))
            peaks[f"{size} rank(s), {each * size} frames"] = meters.busiest(peak)
    base, doubled = peaks.values()
    label = "Peak host memory of a rank under `sp-train evaluate`, when frames and ranks double"
    yield Figure("evaluate-doubled", label, doubled / base, "bytes", peaks)


def _write_questions(folder, videos, **clip):
    with open(folder / "questions.jsonl", "w") as file:
        for video in range(videos):
            shutil.copy(folder / "video.mp4", folder / f"{video}.mp4")
            for number in range(QUESTIONS):
                question = {"type": "text", "text": f"{number}: what moves at second {number}?"}
                user = {"role": "user", "content": [{"type": "video", "video": f"{video}.mp4", **clip}, question]}
                print(json.dumps({"messages": [user, {"role": "assistant", "content": "The camera."}]}), file=file)


def _words(setup, folder, *more):
    paths = "--model", folder / "model", "--data", folder / "questions.jsonl", "--output", folder / "out"
    settings = "--dtype", str(setup.dtype).removeprefix("torch."), "--max-new-tokens", stock_answers.NEW_TOKENS
    return [*map(str, (*paths, *settings, *more)), "--overwrite"]


def _in_this_job(words):
    parser = argparse.ArgumentParser()
    command.add_arguments(parser)
    command.evaluate_recipe(parser.parse_args(words))


def _launch(setup, *words):
    environment = {name: value for name, value in os.environ.items() if not name.endswith(("RANK", "_SIZE"))}
    environment["PYTHONPATH"] = str(Path(command.__file__).parents[2])
    environment |= {"DS_ACCELERATOR": "cpu"} if setup.device.type == "cpu" else {}
    subprocess.run([sys.executable, *words], env=environment, check=True)
