"""Keeps the inputs that place tokens, such as a video's times, out of the engines' casts to bf16.

The Trainer under DeepSpeed and FSDP2's mixed precision both cast every float input. bf16 has 8 bits, so the frames of a
long video would get other positions than they get when the model is served.
"""

import inspect
import re
from collections.abc import Callable, Mapping
from types import ModuleType
from typing import Any

from torch import Tensor, nn

from sp_train.compat.imports import when_imported
from sp_train.compat.patching import patch
from sp_train.models.sharding import sharding_of

# Inputs that go through layers or into a loss, and so need the model's dtype.
_CONTENT = re.compile(r"labels|mask|values|features|embed|states|patches|images")


def install() -> None:
    when_imported("torch.distributed.fsdp", _patch_fsdp)


def placing_inputs(model: nn.Module, inputs: Mapping[str, Any]) -> dict[str, Tensor]:
    """The float inputs that a parallelized model names and that are not content. An unknown one keeps its precision."""
    floats = {
        name: value
        for name, value in inputs.items()
        if isinstance(value, Tensor)
        and value.is_floating_point()
        and (name == "position_ids" or (value.ndim <= 2 and not _CONTENT.search(name)))
    }
    if not floats or (sharding := sharding_of(model)) is None:
        return {}
    kinds = type(sharding.parts.model), type(sharding.parts.backbone)
    methods = [getattr(kind, name) for kind in kinds for name in ("forward", "get_rope_index") if hasattr(kind, name)]
    named = {name for method in methods for name in inspect.signature(method).parameters}
    return {name: value for name, value in floats.items() if name in named}


def _patch_fsdp(fsdp: ModuleType) -> None:
    patch(fsdp._fully_shard._fsdp_state.FSDPState, "_pre_forward", _before_forward)


def _before_forward(
    original: Callable[..., Any], state: Any, module: nn.Module, args: tuple, kwargs: dict[str, Any]
) -> tuple[tuple, dict[str, Any]]:
    kept = placing_inputs(module, kwargs)
    args, kwargs = original(state, module, args, kwargs)
    return args, {**kwargs, **{name: value.to(kwargs[name].device) for name, value in kept.items()}}
