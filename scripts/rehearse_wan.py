"""Predicts the memory of recipes/wan_lora.py, by playing one rank's step on tensors that have shapes but no values.

    python scripts/rehearse_wan.py --seconds 60 --height 720 --width 1280 --ranks 8

It needs no accelerator. The model has the sizes of Wan-14B.
"""

import argparse
from pathlib import Path
from typing import NamedTuple

import torch
from diffusers import WanTransformer3DModel
from peft import LoraConfig

from sp_train.comm.simulated import SimulatedGroup
from sp_train.diffusion.model import shard_transformer
from sp_train.diffusion.tensor import DiffusionSharding
from sp_train.planning.rehearsal.device import meta_accelerator
from sp_train.settings import parse_settings, read_config

CONFIG = Path(__file__).parents[1] / "recipes/wan-lora.json"
ADAPTED = ["to_q", "to_k", "to_v", "to_out.0", "ffn.net.0.proj", "ffn.net.2"]
LAYERS, FPS, PER_NODE, GB = 40, 16, 8, 1e9
STATE_BYTES = 18  # of a trained weight: bf16, and an fp32 copy, gradient and two moments


class Prediction(NamedTuple):
    tokens: int
    activations: float  # the most bytes on the device during the step
    weights: float  # under ZeRO-3: the rank's share, with the optimizer's, and two gathered blocks
    host: float
    seconds: float  # of computing, on a modelled H100


def rehearse(seconds, height, width, ranks, settings, kernel="cudnn", layers=LAYERS):
    with torch.device("meta"):
        model = WanTransformer3DModel(num_layers=layers).requires_grad_(False)
        model.add_adapter(LoraConfig(r=32, target_modules=ADAPTED))
    for weight in model.parameters():
        weight.data = weight.data.bfloat16()
    model.enable_gradient_checkpointing()
    peers = SimulatedGroup(0, [rank // PER_NODE for rank in range(ranks)])
    shard_transformer(model, DiffusionSharding(peers.group, settings))
    block = sum(weight.nbytes for weight in model.blocks[0].parameters())
    state = sum(w.numel() * STATE_BYTES if w.requires_grad else w.nbytes for w in model.parameters())

    shape = 1, 16, seconds * FPS // 4 + 1, height // 8, width // 8
    with meta_accelerator(kernel) as meter:
        video, noise, text = (torch.empty(size, device="meta") for size in (shape, shape, (1, 512, 4096)))
        velocity = model(video.lerp(noise, 0.5).bfloat16(), torch.empty(1, device="meta"), text.bfloat16()).sample
        torch.nn.functional.mse_loss(velocity.float(), noise - video).backward()
    host = meter.peak["cpu"]
    return Prediction(video[0, 0].numel() // 4, meter.peak["meta"], state / ranks + 2 * block, host, meter.work.seconds)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for flag, default in ("seconds", 60), ("height", 720), ("width", 1280), ("ranks", 8):
        parser.add_argument(f"--{flag}", type=int, default=default, help="(default: %(default)s)")
    parser.add_argument("--deepspeed", default=CONFIG, help='a DeepSpeed JSON, for its "sp_train" section')
    parser.add_argument("--kernel", default="cudnn", choices=["cudnn", "flash3", "torch_cuda", "ascend"])
    args = parser.parse_args()
    settings = parse_settings(read_config(args.deepspeed), {})
    tokens, activations, weights, host, seconds = rehearse(
        args.seconds, args.height, args.width, args.ranks, settings, args.kernel
    )
    print(f"A prediction for {tokens:,} tokens, on each of {args.ranks} ranks:")
    print(f"  device: {(activations + weights) / GB:.1f} GB, of which weights and optimizer take {weights / GB:.1f}")
    print(f"  host:   {host / GB:.1f} GB")
    print(f"  a step: {seconds:.0f} s on a modelled H100, without communication")


if __name__ == "__main__":
    main()
