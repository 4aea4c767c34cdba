"""Latent attention: a module's `expand_kv` is held back, so that the ranks can exchange what goes into it."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from sp_train.compat.origins import ENGINES, is_foreign, packages_of
from sp_train.compat.patching import instance_patches, intercept, shadowed
from sp_train.compat.torch import module_hooks
from sp_train.models.context import Training, context_among
from sp_train.models.hooks.rebinding import names_used
from sp_train.strategies.latent import Expansion

EXPAND = "expand_kv"
Expand = Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]  # [batch, 1, tokens, width] each -> keys, values
# What plain and 4-bit layers, with or without LoRA, are made of. Another method's "Linear" need not be linear.
AFFINE = {
    "torch": ("Linear", "Identity", "ModuleDict"),
    "peft.tuners.lora": ("Linear", "Linear4bit"),
    "bitsandbytes": ("Linear4bit",),
}


def hook_latent_attention(layers: Sequence[nn.Module], mixers: Sequence[nn.Module]) -> None:
    for module in {module for layer in layers for module in layer.modules()}.difference(mixers):
        if EXPAND in names_used(module):
            intercept(module, _forward)


@torch.compiler.disable(recursive=False)
def _forward(module: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """The latents reach `sharded_attention` in place of the keys and values, and `expand_kv` beside them.

    Whether they do must not depend on the batch, since ZeRO-3 needs all groups to call their modules alike.
    """
    context = context_among((*args, *kwargs.values()))
    if context is None or not isinstance(context.mode, Training) or not expands_affinely(module):
        return forward(*args, **kwargs)
    expand = getattr(module, EXPAND)
    with shadowed(module, EXPAND, lambda *latents: latents):
        return forward(*args, **kwargs, expand_latents=expand)


def expands_affinely(module: nn.Module) -> bool:
    """Whether all tokens are known to be expanded by one affine map, and nobody watches. Dropout would spoil that."""
    if EXPAND not in names_used(module) or any(map(is_foreign, [getattr(module, EXPAND), *instance_patches(module)])):
        return False
    called = getattr(type(module), EXPAND).__code__.co_names
    parts = [part for name, child in module.named_children() if name in called for part in child.modules()]
    patched = any(is_foreign(code) for part in parts for code in (type(part).forward, *instance_patches(part)))
    watched = any(not packages_of(hook) <= ENGINES for part in parts for hook in module_hooks(part))
    return all(map(_affine, parts)) and not patched and not watched


def _affine(part: nn.Module) -> bool:
    if isinstance(part, nn.Dropout):
        return not (part.training and part.p)
    if isinstance(part, nn.ParameterDict):
        return not part
    kind = type(part)
    known = any(
        kind.__module__.startswith(f"{library}.") and kind.__name__ in names for library, names in AFFINE.items()
    )
    return known and not getattr(part, "lora_variant", None)


def read_expansion(expand: Expand, first: Tensor, second: Tensor) -> Expansion:
    """Learns the map from one call on a basis, and on zero. Gradients reach the weights through that call."""
    widths = [first.shape[-1], second.shape[-1]]
    basis = torch.eye(sum(widths) + 1, sum(widths), dtype=first.dtype, device=first.device)
    keys, values = expand(*basis[None, None].split(widths, dim=-1))
    images = torch.cat([keys, values], dim=-1)[0].transpose(0, 1)
    return Expansion(torch.cat([images[:-1] - images[-1:], images[-1:]]), keys.shape[-1])
