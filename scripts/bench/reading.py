"""The benchmark's rows on reading video: H.264 at 1080p and 30 frames a second, for a narrow Qwen3-VL."""

import ctypes
import gc
import os
import tempfile
import threading
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from unittest import mock

import datasets
import psutil
import torch.distributed as dist
import transformers
from transformers.video_utils import load_video

import sp_train
from sp_train.comm.failures import on_first_rank
from sp_train.data import DataOptions, load_processor, prepare_data
from sp_train.data.media import frames
from sp_train.data.media.served import with_options
from sp_train.trainers.collator import DividedCollator
from sp_train.trainers.reading import with_pixels

from . import footage, meters, startup
from .comparing import Figure, alone, compared
from .contenders import OURS

STOCK = "transformers, on one rank"
MAX_PIXELS = 448 * 448  # as in the recipes


def video(setup):
    """A sample of one frame a second, with one thread on each rank."""
    seconds, options = 16 * setup.ranks, DataOptions(max_pixels=MAX_PIXELS, max_frames=2**20)
    with video_files(setup, seconds) as folder:
        trainer = _trainer(setup, folder, setup.ranks, options)
        processor = with_options(load_processor(str(folder / "model")), options)

        def ours():
            return list(map(with_pixels, trainer.get_train_dataloader()))

        def stock():
            choose = partial(processor.video_processor.sample_frames, fps=options.fps)
            pictures, metadata = load_video(str(folder / "video.mp4"), backend="pyav", sample_indices_fn=choose)
            inputs = {"videos": [pictures], "video_metadata": [metadata], "do_sample_frames": False}
            return processor(text=[processor.video_token], return_tensors="pt", **inputs)

        yield _decoded(ours, setup.ranks, seconds)
        times = meters.interleaved({OURS: ours, STOCK: alone(stock)}, setup.rounds, setup.clock)
    label = f"A sample of {seconds} s ready on {setup.ranks} rank(s)"
    yield (ready := compared("video-ready", label, times, {}))
    per_core = ready.value / setup.ranks
    yield Figure("video-core", "The same, for each core", per_core, "s", ready.measured, form=ready.form)
    yield from startup.start_up(setup)


def video_memory(setup):
    """Runs on twice the usual ranks. Every frame is taken, so that the pixels outweigh the libraries."""
    half, each = setup.ranks // 2, 64 if setup.scale.tokens > 1000 else 4  # frames for each rank

    def peak(size, accumulation):
        options = DataOptions(max_pixels=MAX_PIXELS, max_frames=each * size, fps=footage.RATE)
        rows = max(accumulation, 3) * setup.ranks // size
        trainer = _trainer(setup, folder, size, options, rows, accumulation, video_end=each * size / footage.RATE)
        return meters.busiest(peak_host_memory(trainer.train))

    with video_files(setup, 16 * setup.ranks) as folder:
        loader = _trainer(setup, folder, setup.ranks, DataOptions(max_frames=2**20, max_pixels=MAX_PIXELS))
        yield _decoded(lambda: list(map(with_pixels, loader.get_train_dataloader())), setup.ranks, 16 * setup.ranks)
        base = f"{half} rank(s), {each * half} frames"
        peaks = {base: peak(half, 1)}
        for key, label, name, size, accumulation in (
            (
                "video-doubled",
                "when frames and ranks double",
                f"{2 * half} ranks, {2 * each * half} frames",
                2 * half,
                1,
            ),
            ("video-accumulation", "from accumulation 1 to 8", "accumulation 8", half, 8),
        ):
            measured = peaks | {name: peak(size, accumulation)}
            label = f"Peak host memory of a rank and its workers, {label}"
            yield Figure(key, label, measured[name] / measured[base], "bytes", measured)


@contextmanager
def video_files(setup, seconds):
    # Beside the results, so that on a cluster every node sees it.
    scratch = tempfile.TemporaryDirectory(prefix=".video-", dir=".") if dist.get_rank() == 0 else None

    def write():
        folder = Path(scratch.name).absolute()
        footage.save_model(folder / "model")
        footage.write_video(folder / "video.mp4", seconds, (1920, 1080) if setup.scale.tokens > 1000 else (96, 96))
        return folder

    folder = on_first_rank(write)
    with mock.patch.object(datasets.config, "HF_DATASETS_CACHE", folder / "cache"):
        yield folder
    dist.barrier()
    if scratch:
        scratch.cleanup()


def _trainer(setup, folder, size, options, rows=1, accumulation=1, **part):
    """It reads as `finetune` does."""
    os.environ.update(MASTER_ADDR="127.0.0.1", LOCAL_WORLD_SIZE=str(setup.ranks))  # for Accelerate
    sp_train.enable(size=size)
    path = on_first_rank(lambda: footage.write_rows(folder / "rows.jsonl", "video.mp4", rows, **part))
    data = prepare_data(path, load_processor(str(folder / "model")), options)
    model = transformers.AutoModelForImageTextToText.from_pretrained(folder / "model", attn_implementation="sp_auto")
    model.model.visual.requires_grad_(False)
    arguments = transformers.TrainingArguments(
        str(folder / "run"),
        use_cpu=setup.device.type == "cpu",
        per_device_train_batch_size=1,
        gradient_accumulation_steps=accumulation,
        num_train_epochs=1,
        dataloader_num_workers=int(rows > 1),
        remove_unused_columns=False,
        save_strategy="no",
        disable_tqdm=True,
    )
    return transformers.Trainer(model, arguments, DividedCollator(data.collator, threads=1), data.dataset)


def _decoded(read, ranks, seconds):
    """Counts every frame that FFmpeg hands over, wanted or on the way."""
    stamps, decode_from = [], frames._Decoder._decode_from

    def counting(decoder, first):
        for stamp, frame in decode_from(decoder, first):
            stamps.append(stamp)
            yield stamp, frame

    with mock.patch.object(frames._Decoder, "_decode_from", counting):
        read()
    measured = {"decoded": meters.busiest(len(stamps)), "in a rank's share": seconds * footage.RATE / ranks}
    label = f"Frames that the busiest of {ranks} rank(s) decodes"
    share = measured["decoded"] / measured["in a rank's share"]
    return Figure(f"video-decoded-{ranks}", label, share, "frames", measured, form="{:.2f} of its share")


def peak_host_memory(function):
    """This process's resident bytes, sampled 50 times a second, and its workers' own, which take longer to count."""
    gc.collect()
    with suppress(AttributeError):  # glibc keeps what an earlier run has freed
        ctypes.CDLL(None).malloc_trim(0)
    process, done, samples = psutil.Process(), threading.Event(), []

    def sample():
        workers = 0
        while not done.wait(0.02):
            if len(samples) % 50 == 0:
                with suppress(psutil.Error):
                    workers = sum(child.memory_full_info().uss for child in process.children())
            samples.append(process.memory_info().rss + workers)

    sampler = threading.Thread(target=sample)
    sampler.start()
    try:
        function()
    finally:
        done.set()
        sampler.join()
    return max(samples)
