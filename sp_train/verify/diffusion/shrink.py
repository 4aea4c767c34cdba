"""A small copy of a diffusers model, with inputs that it accepts. Sizes and arguments are recognised by their names."""

import inspect
import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import product
from typing import Any

import torch
from torch import Tensor, nn

from sp_train.compat.diffusers import supports_checkpointing, without_npu_operators
from sp_train.compat.subclass import map_instances
from sp_train.diffusion.model import refuse_other_attention
from sp_train.verify.diffusion.families import family_of
from sp_train.verify.diffusion.inputs import HEAD_DIM, HEADS, LAYOUTS, WIDTH, InputSampler
from sp_train.verify.step import StepResult, compare, nudged_copy

_HEADS = re.compile(r".*(num|n)_?(\w+_)?heads|dit_heads")
_HEAD_DIM = re.compile(r".*(head_dim|dim_head)|d_kv")
_ROTARY_AXES = re.compile(r".*axes_dims?(_rope)?|rope_dim(_list)?|axes_dim")
_LAYERS = re.compile(r"(.*(num|n|mmdit)_(\w+_)?(layers|blocks))|.*depth")
_WIDTH = re.compile(r"(?!.*(max|sample|patch|vocab|target|image_size|codebook)).*(dim|size|channels|d_model|d_ff).*")
NARROWEST = 160  # of the widths that shrink. Latents have fewer channels.


@dataclass(frozen=True)
class SmallTransformer:
    """A shrunken plain model that is known to run."""

    model: nn.Module
    cases: dict[str, dict[str, Any]]  # its arguments, by the name of the case
    steps: dict[str, StepResult]


@without_npu_operators()
def shrink_transformer(
    kind: type, config: Mapping[str, Any], seed: int = 0, checkpointed: bool = False
) -> SmallTransformer:
    """If no copy of `config` runs, the class's defaults are tried. If they fail too, the first error is raised."""
    errors: list[Exception] = []
    # Some stock models fail under checkpointing.
    for given, recomputes in product((config, {}) if config else ({},), (True, False) if checkpointed else (False,)):
        try:
            model = build_transformer(kind, small_config(kind, given), seed)
            refuse_other_attention(model)
            if recomputes and supports_checkpointing(model):
                model.enable_gradient_checkpointing()  # type: ignore[operator]
            return SmallTransformer(model, *_working_cases(model, seed))
        except Exception as error:
            errors.append(error)
    raise errors[0]


def small_config(kind: type, config: Mapping[str, Any]) -> dict[str, Any]:
    """Three heads, so that they do not divide by two ranks, one width for everything, and two layers of each kind."""
    parameters = inspect.signature(kind.__init__).parameters.values()  # type: ignore[misc]
    small = {p.name: p.default for p in parameters if p.default is not p.empty}
    small |= {name: value for name, value in config.items() if not name.startswith("_")}
    heads = small.get("num_attention_heads", small.get("n_heads"))
    for name, value in small.items():
        if _ROTARY_AXES.fullmatch(name) and isinstance(value, tuple | list):
            small[name] = _even_parts(HEAD_DIM, len(value))
        elif type(value) is not int:
            continue
        elif _HEADS.fullmatch(name):
            small[name] = 1 if re.search("kv|key_value", name) and value != heads else HEADS
        elif _HEAD_DIM.fullmatch(name):
            small[name] = HEAD_DIM
        elif _LAYERS.fullmatch(name):
            small[name] = min(value, 2)
        elif _WIDTH.fullmatch(name) and value >= NARROWEST:
            small[name] = WIDTH
    return small | family_of(kind).config


def _even_parts(total: int, count: int) -> list[int]:
    part = total // (2 * count) * 2
    return [total - part * (count - 1), *[part] * (count - 1)]


def build_transformer(kind: type, config: Mapping[str, Any], seed: int) -> nn.Module:
    """The same weights at every call. None is zero, since a gate that starts shut would hide its block."""
    torch.default_generator.manual_seed(seed)
    model = kind.from_config(dict(config)).float()  # type: ignore[attr-defined]
    with torch.no_grad():
        for weight in model.parameters():
            if weight.squeeze().ndim > 1:
                weight.normal_(std=0.5 * max(weight[0].numel(), weight.shape[-1]) ** -0.5)
            else:
                weight.nan_to_num_().clamp_(-1, 1).add_(torch.randn_like(weight), alpha=0.2)
    return model.eval()


def _working_cases(model: Any, seed: int) -> tuple[dict[str, dict[str, Any]], dict[str, StepResult]]:
    """The cases in the first layout of the latents that the model accepts, and its results on them."""
    family, errors = family_of(type(model)), []
    for layout in [family.layout] if family.layout else LAYOUTS:
        try:
            cases = dict(_cases(model, InputSampler(model.config, layout, seed)))
            steps = {name: denoising_step(model, inputs) for name, inputs in cases.items()}
        except Exception as error:
            errors.append(error)
            continue
        if not all(math.isfinite(step.loss) for step in steps.values()):
            raise ValueError("its output is not finite")
        return cases, steps
    raise errors[0]


def _cases(model: nn.Module, sampler: InputSampler) -> Iterator[tuple[str, dict[str, Any]]]:
    family = family_of(type(model))
    usual = sampler.arguments(inspect.signature(model.forward).parameters) | family.inputs(sampler)
    yield "usual inputs", usual
    for name, changes in family.variants.items():
        yield name, usual | changes(sampler)


def denoising_step(model: nn.Module, inputs: Mapping[str, Any], loss_scale: float = 1.0) -> StepResult:
    """The output counts among the gradients, so that it is compared value by value."""
    outputs: list[Tensor] = []
    map_instances(Tensor, outputs.append, model(**map_instances(Tensor, Tensor.clone, dict(inputs))))
    output = torch.cat([x.flatten().float() for x in outputs if x.is_floating_point()])
    loss = (output - torch.arange(len(output), device=output.device).sin()).square().mean()
    (loss * loss_scale).backward()
    trained = {name: p for name, p in model.named_parameters() if p.requires_grad}
    gradients = {name: torch.zeros_like(p) if p.grad is None else p.grad / loss_scale for name, p in trained.items()}
    model.zero_grad()
    return StepResult(loss.item(), {"the output": output.detach() / len(output), **gradients})


@without_npu_operators()
def rounding(small: SmallTransformer, case: str) -> float:
    """The difference that rounding alone explains. Some models round to bf16 inside, whatever their own dtype.

    Each rank then rounds its own share of a gradient. A loss scale rounds every gradient anew in the same way.
    """
    step = denoising_step(nudged_copy(small.model), small.cases[case], loss_scale=0.7)
    return 2 * compare(step, small.steps[case]).worst
