"""Small diffusers models, and their comparison with the plain ones."""

import torch
import torch.distributed as dist

from sp_train.diffusion.model import SHARDING
from sp_train.verify.diffusion.shrink import shrink_transformer

WAN = "WanTransformer3DModel"


def small(name, **config):
    import diffusers

    return shrink_transformer(getattr(diffusers, name), config, seed=1)


def output_and_gradients(model, inputs):
    """Of a loss that weighs every value of the output differently. An engine averages a sharded model's gradients."""
    output = torch.cat([x.flatten() for x in model(**inputs, return_dict=False)]).float()
    (output * torch.arange(len(output), device=output.device).cos()).sum().backward()
    gradients = {name: p.grad.float() for name, p in model.named_parameters() if p.grad is not None}
    model.zero_grad()
    flat = torch.cat([gradient.flatten() for gradient in gradients.values()])
    if SHARDING in vars(model):
        dist.all_reduce(flat.div_(dist.get_world_size()))
    parts = flat.split([gradient.numel() for gradient in gradients.values()])
    return {"output": output.detach()}, dict(zip(gradients, parts, strict=True))
