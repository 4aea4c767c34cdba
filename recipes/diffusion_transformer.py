"""Trains a small text-conditioned diffusion transformer, with each image's tokens split over all ranks.

    torchrun --nproc-per-node 2 recipes/diffusion_transformer.py

The model calls `sp_train.attention` and knows nothing else of ranks. `PLAN` does the sharding.
"""

import argparse

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

import sp_train

# Between these two points a rank holds only its share of the image. The prompt stays whole.
PLAN = {
    "patches": [sp_train.Split("image", at="pixels"), sp_train.Split("image", at="places", dim=0)],
    "head": sp_train.Gather("image"),
}
PATCH, WORDS, WIDTH, HEADS = 12, 16, 48, 3


class Patches(nn.Module):
    def __init__(self):
        super().__init__()
        self.content, self.place = nn.Linear(PATCH, WIDTH), nn.Linear(2, WIDTH)

    def forward(self, pixels, places):
        return self.content(pixels) + self.place(places).sin()


class Stream(nn.Module):
    """One modality's half of a block."""

    def __init__(self):
        super().__init__()
        self.modulation, self.qkv = nn.Linear(WIDTH, 2 * WIDTH), nn.Linear(WIDTH, 3 * WIDTH)
        self.out = nn.Linear(WIDTH, WIDTH)
        self.mlp = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, WIDTH), nn.GELU(), nn.Linear(WIDTH, WIDTH))

    def project(self, x, time):
        shift, scale = self.modulation(time)[:, None].chunk(2, dim=2)
        x = nn.functional.layer_norm(x, [WIDTH]) * (1 + scale) + shift
        return self.qkv(x).unflatten(2, (3, HEADS, -1)).unbind(2)

    def update(self, x, attended):
        x = x + self.out(attended.flatten(2))
        return x + self.mlp(x)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.image, self.text = Stream(), Stream()

    def forward(self, image, text, time):
        attended = sp_train.attention(*self.image.project(image, time), joint=self.text.project(text, time))
        of_text, of_image = attended.split([text.shape[1], image.shape[1]], dim=1)
        return self.image.update(image, of_image), self.text.update(text, of_text)


class DiffusionTransformer(nn.Module):
    def __init__(self, layers=2):
        super().__init__()
        self.patches, self.words, self.time = Patches(), nn.Embedding(WORDS, WIDTH), nn.Linear(1, WIDTH)
        self.blocks = nn.ModuleList(Block() for _ in range(layers))
        self.head = nn.Linear(WIDTH, PATCH)
        for unused in self.blocks[-1].text.out, self.blocks[-1].text.mlp:  # nothing reads the last block's text
            unused.requires_grad_(False)

    def forward(self, pixels, places, prompt, time):
        image, text, time = self.patches(pixels, places), self.words(prompt), self.time(time[:, None]).sin()
        for block in self.blocks:
            image, text = checkpoint(block, image, text, time, use_reentrant=False)
        return self.head(image)


def flow_matching_loss(model, step, side, device):
    """On made-up images, stripes whose frequency the prompt gives. Seeded by step, so all ranks draw the same."""
    generator = torch.Generator().manual_seed(step)
    places = torch.cartesian_prod(torch.arange(side), torch.arange(side)) / side
    prompt = torch.randint(WORDS, (2, 5), generator=generator)
    image = (places[:, :1] * prompt[:, :1, None] + torch.arange(PATCH)).sin()
    noise, time = torch.randn(image.shape, generator=generator), torch.rand(2, generator=generator)
    noisy = torch.lerp(image, noise, time[:, None, None])
    velocity = model(*(x.to(device) for x in (noisy, places, prompt, time)))
    return nn.functional.mse_loss(velocity, (noise - image).to(device))


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--side", type=int, default=31, help="patches along each side of an image")
    parser.add_argument("--steps", type=int, default=20)
    args = parser.parse_args(argv)

    sp_train.enable()
    device = "cpu" if dist.get_backend() == "gloo" else torch.accelerator.current_accelerator()
    torch.manual_seed(0)
    model = sp_train.apply_plan(DiffusionTransformer().to(device), PLAN)
    # Every rank has the whole loss, so the plain average that DDP takes is the gradient of one big device.
    trained = DistributedDataParallel(model)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for step in range(args.steps):
        optimizer.zero_grad()
        loss = flow_matching_loss(trained, step, args.side, device)
        loss.backward()
        optimizer.step()
        if dist.get_rank() == 0:
            print(f"step {step + 1}: loss {loss.item():.4f}")
    return model


if __name__ == "__main__":
    main()
    dist.destroy_process_group()
