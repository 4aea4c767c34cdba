"""Fine-tunes Wan with LoRA by flow matching, with each video's tokens divided among the ranks.

    deepspeed recipes/wan_lora.py --model Wan-AI/Wan2.1-T2V-14B-Diffusers --data videos.jsonl --output wan-lora

Each row of the data is {"video": "clips/a.mp4", "caption": "..."}. Run the same command again to resume.
docs/diffusion.md has the details.
"""

import argparse
import gc
import hashlib
import json
import shutil
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import NamedTuple

import deepspeed
import numpy as np
import torch
import torch.distributed as dist
from diffusers import AutoencoderKLWan, WanPipeline, WanTransformer3DModel
from peft import LoraConfig, get_peft_model_state_dict
from PIL import Image, ImageOps
from safetensors.torch import load_file, save_file

import sp_train
from sp_train.comm.device import current_device
from sp_train.comm.failures import on_every_rank
from sp_train.data.cache import digest
from sp_train.data.errors import BadRow, DataError
from sp_train.data.fingerprint import media_version
from sp_train.data.media.files import Finder
from sp_train.data.media.frames import decode
from sp_train.data.media.videos import open_videos
from sp_train.data.options import DataOptions
from sp_train.data.rows.references import Medium, PartOptions
from sp_train.data.sources import all_rows, open_sources
from sp_train.settings import read_config

ADAPTED = ["to_q", "to_k", "to_v", "to_out.0", "ffn.net.0.proj", "ffn.net.2"]
CAPTIONS = ("caption", "prompt", "text")  # the first of these keys counts
TEXT_TOKENS = 512  # as the pipeline pads a prompt
MAY_CHANGE = ("steps", "save_every", "output", "cache", "data", "deepspeed", "local_rank")  # when a run resumes


def parse_arguments(argv):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)

    def add(flag, default, about, **more):
        parser.add_argument(flag, default=default, type=type(default), help=f"{about} (default: {default})", **more)

    parser.add_argument("--model", required=True, help="a text-to-video Wan pipeline, by its name or folder")
    parser.add_argument("--data", required=True, help="a JSON Lines, CSV or Parquet file of videos and captions")
    parser.add_argument("--output", required=True, type=Path, help="the folder for the adapter and the checkpoint")
    parser.add_argument("--cache", type=Path, help="the folder for latents (default: OUTPUT/latents)")
    parser.add_argument("--size", type=int, help="ranks that share each video (default: all)")
    parser.add_argument("--local_rank", help=argparse.SUPPRESS)  # the launcher passes it
    add("--deepspeed", str(Path(__file__).with_name("wan-lora.json")), "the DeepSpeed JSON")
    add("--part", "transformer", "which of Wan 2.2's two experts", choices=["transformer", "transformer_2"])
    add("--frames", 81, "the most frames taken from the start of a video")
    add("--fps", 16.0, "frames taken from each second")
    add("--height", 480, "of a landscape video")
    add("--width", 832, "of a landscape video")
    add("--lora-rank", 32, "of the adapter")
    add("--learning-rate", 1e-4, "of AdamW")
    add("--shift", 3.0, "above 1, more of the training is at high noise")
    add("--steps", 1000, "of the optimizer")
    add("--save-every", 100, "steps between checkpoints")
    add("--seed", 0, "of the adapter, the order and the noise")
    args = parser.parse_args(argv)
    for name in ("frames", "fps", "height", "width", "lora_rank", "learning_rate", "shift", "steps", "save_every"):
        if not getattr(args, name) > 0:
            parser.error(f"--{name.replace('_', '-')} must be above 0")
    args.cache = args.cache or args.output / "latents"
    return args


class Clip(NamedTuple):
    medium: Medium
    finder: Finder
    caption: str


def read_rows(args):
    rows = list(all_rows(open_sources(args.data, DataOptions())[0]))
    if not rows:
        raise DataError(f"{args.data} has no rows.")
    return [row._replace(load=partial(row.source.read, row.place)) for row in rows]  # a row may hold its video


def read_clip(row):
    values = row.load()
    values = values if isinstance(values, dict) else {}
    video, caption = values.get("video"), next((values[key] for key in CAPTIONS if key in values), None)
    video = video.get("bytes") or video.get("path") if isinstance(video, dict) else video  # as in Parquet
    if not (video and isinstance(video, str | bytes) and isinstance(caption, str)):
        raise BadRow('it needs a "video", which is a path, and a "caption", which is text')
    times = {key: float(values[key]) for key in ("video_start", "video_end") if values.get(key) not in (None, "")}
    return Clip(Medium("video", video, PartOptions(**times)), Finder(row.source.folders), caption)


def for_row(work, row):
    try:
        return work(read_clip(row))
    except (BadRow, ValueError) as error:
        raise DataError(f"{row}: {error}") from error


def latents_file(args, clip):
    """It is named by all that the latents depend on. A video counts by its content, so it may be moved or copied."""
    video, part = clip.medium.reference, clip.medium.options
    content = (
        hashlib.sha256(video).hexdigest() if isinstance(video, bytes) else media_version([video], clip.finder).contents
    )
    sizes = args.frames, args.fps, args.height, args.width
    return (
        args.cache
        / f"{digest([content, part.video_start, part.video_end, clip.caption, args.model, sizes])}.safetensors"
    )


def read_pixels(clip, args, frames_per_latent):
    """`[3, frames, height, width]`, from -1 to 1. A portrait video stays one. The rest is cropped at the centre."""
    (video,) = open_videos(clip.medium, clip.finder, args.fps)
    count = min(args.frames, int((len(video.numbers) - 1) * args.fps / video.fps + 1e-6) + 1)
    count -= (count - 1) % frames_per_latent
    frames = decode(video.frame(video.numbers[round(index * video.fps / args.fps)]) for index in range(count))
    pictures = []
    for frame in frames:
        size = (args.height, args.width) if frame.shape[0] > frame.shape[1] else (args.width, args.height)
        pictures.append(np.asarray(ImageOps.fit(Image.fromarray(frame), size, Image.Resampling.LANCZOS)))
    return torch.from_numpy(np.stack(pictures)).to(current_device()).permute(3, 0, 1, 2).float().div_(127.5).sub_(1)


@dataclass
class Encoder:
    """The VAE and the text encoder, which are loaded only if some latents are missing."""

    args: argparse.Namespace

    @cached_property
    def pipeline(self):
        vae = AutoencoderKLWan.from_pretrained(self.args.model, subfolder="vae", dtype=torch.float32)
        parts = {"vae": vae, "transformer": None, "transformer_2": None}
        return WanPipeline.from_pretrained(self.args.model, dtype=torch.bfloat16, **parts).to(current_device())

    @torch.no_grad()
    def encode(self, file, clip):
        vae = self.pipeline.vae
        if any(
            side % (multiple := 2 * vae.config.scale_factor_spatial) for side in (self.args.height, self.args.width)
        ):
            raise DataError(f"--height and --width must be multiples of {multiple} for this model.")
        pixels = read_pixels(clip, self.args, vae.config.scale_factor_temporal)
        latents = vae.encode(pixels[None]).latent_dist.mode().cpu()
        mean, std = (torch.tensor(x).view(-1, 1, 1, 1) for x in (vae.config.latents_mean, vae.config.latents_std))
        text, _ = self.pipeline.encode_prompt(clip.caption, None, False, max_sequence_length=TEXT_TOKENS)
        draft = file.with_suffix(f".{dist.get_rank()}")
        save_file({"video": ((latents - mean) / std).contiguous(), "text": text.cpu().contiguous()}, draft)
        draft.replace(file)


def cache_latents(args):
    """The file of each row's latents. The ranks share the work out, and an error on one is raised on all."""
    rank, world, rows, encoder = dist.get_rank(), dist.get_world_size(), [], Encoder(args)
    on_every_rank(lambda: rows.extend(read_rows(args)))
    shares = on_every_rank(lambda: [for_row(partial(latents_file, args), row) for row in rows[rank::world]])
    files = [shares[index % world][index // world] for index in range(len(rows))]
    missing = on_every_rank(lambda: [index for index, file in enumerate(files) if not file.exists()])[0]

    def encode(indices):
        args.cache.mkdir(parents=True, exist_ok=True)
        for index in indices:
            for_row(partial(encoder.encode, files[index]), rows[index])

    for start in range(0, len(missing), world):  # a round at a time, so that no rank waits long
        on_every_rank(partial(encode, missing[start : start + world][rank::world]))
    if not all(on_every_rank(lambda: all(file.exists() for file in files))):
        raise DataError(f"{args.cache} is not the same folder on every node. Pass a shared one as --cache.")
    return files


def noise_range(args):
    """Wan 2.2's first expert takes the noise above a boundary, and its second the rest. Earlier models take all."""
    pipeline = WanPipeline.load_config(args.model)
    if (kind := pipeline["_class_name"]) != "WanPipeline":
        raise sp_train.UnsupportedModelError(f"{args.model} is a {kind}. This recipe trains Wan for text-to-video.")
    boundary = pipeline.get("boundary_ratio")
    if boundary is None and args.part == "transformer_2":
        raise sp_train.SequenceParallelError(f"{args.model} has one transformer. Leave out --part.")
    return (0.0, boundary) if args.part == "transformer_2" else (boundary or 0.0, 1.0)


def flow_matching_loss(model, files, number, args, levels, dtype):
    """For the run's sample of this number. Its video, noise and time step depend on nothing else."""
    epoch, place = divmod(number, len(files))
    sample = load_file(files[np.random.default_rng([args.seed, epoch]).permutation(len(files))[place]])
    generator = np.random.default_rng([args.seed, epoch, place, 1])
    even = generator.uniform(*(level / (args.shift - (args.shift - 1) * level) for level in levels))
    level = args.shift * even / (1 + (args.shift - 1) * even)
    noise = torch.from_numpy(generator.standard_normal(sample["video"].shape, dtype=np.float32))
    video, text, noise = (x.to(current_device()) for x in (sample["video"], sample["text"], noise))
    timestep = torch.tensor([1000 * level], dtype=torch.float32, device=video.device)
    velocity = model(torch.lerp(video, noise, level).to(dtype), timestep, text.to(dtype), return_dict=False)[0]
    return torch.nn.functional.mse_loss(velocity.float(), noise - video)


def load_transformer(args, dtype):
    model = WanTransformer3DModel.from_pretrained(args.model, subfolder=args.part, dtype=dtype)
    torch.manual_seed(args.seed)
    model.requires_grad_(False)
    model.add_adapter(LoraConfig(r=args.lora_rank, lora_alpha=args.lora_rank, target_modules=ADAPTED))
    model.enable_gradient_checkpointing()
    return model.train()


def start_engine(model, args, config):
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    tables = dict(model.rope.named_buffers())
    optimizer = torch.optim.AdamW(trained, lr=args.learning_rate, weight_decay=0.0)
    engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)
    for name, table in tables.items():  # the pipeline keeps the rotary tables in fp32, and the engine may not
        setattr(model.rope, name, table.to(engine.device))
    return engine


def resume(engine, folder, run):
    """Continues from the checkpoint if there is one. `run` has all that must not change meanwhile."""
    if not (folder / "latest").exists():
        if dist.get_rank() == 0:
            folder.mkdir(parents=True, exist_ok=True)
            (folder / "run.json").write_text(json.dumps(run, indent=2), encoding="utf-8")
        return
    saved = json.loads((folder / "run.json").read_text(encoding="utf-8"))
    if changed := [name for name in run if saved[name] != run[name]]:
        raise sp_train.SequenceParallelError(
            f"{folder} is from a run with other {', '.join(changed)}. Change that back, or pass another --output."
        )
    engine.load_checkpoint(folder, load_module_strict=False)


def save(engine, folder, output):
    """A checkpoint to resume from, without the frozen weights, and the adapter as the pipeline loads it."""
    tag = f"step-{engine.global_steps}"
    latest = folder / "latest"
    if not on_every_rank(lambda: latest.exists() and latest.read_text() == tag)[0]:  # never over the only good one
        engine.save_checkpoint(folder, tag, exclude_frozen_parameters=True)
    trained = {name: weight for name, weight in engine.module.named_parameters() if weight.requires_grad}
    with deepspeed.zero.GatheredParameters(list(trained.values())):
        adapter = {name: weight.detach().cpu().clone() for name, weight in trained.items()}
    if dist.get_rank() == 0:
        WanPipeline.save_lora_weights(output, get_peft_model_state_dict(engine.module, adapter))
        for older in set(folder.glob("step-*")) - {folder / tag}:
            shutil.rmtree(older)
    dist.barrier()


def main(argv=None):
    args = parse_arguments(argv)
    config = read_config(args.deepspeed)
    sp_train.enable(config, size=args.size)
    levels, files = noise_range(args), cache_latents(args)
    gc.collect()  # the text encoder's memory is needed for training

    half = {"bf16": torch.bfloat16, "fp16": torch.float16}
    dtype = next((dtype for name, dtype in half.items() if config.get(name, {}).get("enabled")), torch.float32)
    engine = start_engine(sp_train.parallelize(load_transformer(args, dtype)), args, config)
    groups = sp_train.data_parallel_group()
    group, count = dist.get_rank(groups), dist.get_world_size(groups)
    each = engine.gradient_accumulation_steps()  # videos for each group in a step
    if engine.train_micro_batch_size_per_gpu() != 1:
        raise sp_train.SequenceParallelError("Set train_micro_batch_size_per_gpu to 1, since videos differ in length.")

    run = {f"--{name.replace('_', '-')}": value for name, value in vars(args).items() if name not in MAY_CHANGE}
    run |= {"videos or captions": digest([file.name for file in files]), "videos in a step": count * each}
    checkpoint = args.output / "checkpoint"
    resume(engine, checkpoint, run | {"ranks": dist.get_world_size()})
    for step in range(engine.global_steps, args.steps):
        total = torch.zeros((), device=engine.device)
        for number in range(step * each * count + group, (step + 1) * each * count, count):
            loss = flow_matching_loss(engine, files, number, args, levels, dtype)
            engine.backward(loss)
            engine.step()
            total += loss.detach()
        dist.all_reduce(total, group=groups)
        if not total.isfinite():
            raise sp_train.SequenceParallelError(
                f"The loss of step {step + 1} is {total.item()}. Nothing is saved. Try a lower learning rate."
            )
        if dist.get_rank() == 0:
            print(f"step {step + 1}: loss {total.item() / (count * each):.4f}", flush=True)
        if (step + 1) % args.save_every == 0 and step + 1 < args.steps:
            save(engine, checkpoint, args.output)
    save(engine, checkpoint, args.output)


if __name__ == "__main__":
    main()
    dist.destroy_process_group()
