"""Puts our core attention into a layer spec."""

import copy
import dataclasses
import re
from typing import Any, TypeVar

from megatron.core.transformer.spec_utils import ModuleSpec

from sp_train.arguments import ArgumentError
from sp_train.megatron.core_attention import CoreAttention
from sp_train.settings import Settings

Spec = TypeVar("Spec")
PLAIN_ATTENTION = re.compile(r"(megatron\.core|mindspeed)\..*DotProductAttention")


def parallelize_spec(spec: Spec, *, kernel: str = "auto") -> Spec:
    """A copy of a spec in which every `core_attention` is sp_train's. Parameter names do not change.

    Args:
        spec: A layer's or a block's spec, as `get_gpt_layer_local_spec` and `get_gpt_decoder_block_spec` give.
        kernel: The attention kernel, as in `sp_train.enable`.
    """
    Settings(kernel=kernel)  # checks the name
    found = []

    def rebuilt(part: Any) -> Any:
        if isinstance(part, list):
            return [rebuilt(item) for item in part]
        if not dataclasses.is_dataclass(part) or isinstance(part, type):
            return part
        part = copy.copy(part)
        for field in dataclasses.fields(part):
            is_core = field.name == "core_attention"
            found.append(is_core)
            value = getattr(part, field.name)
            setattr(part, field.name, _replacement(value, kernel) if is_core else rebuilt(value))
        return part

    result = rebuilt(spec)
    if not any(found):
        raise ArgumentError(
            "spec has no core_attention. Pass a layer or block spec, as get_gpt_layer_local_spec gives."
        )
    return result


def _replacement(core_attention: Any, kernel: str) -> ModuleSpec:
    """Sparse attention, or a model's own variant, computes something else than what would take its place."""
    module = core_attention.module if isinstance(core_attention, ModuleSpec) else core_attention
    name = f"{getattr(module, '__module__', '')}.{getattr(module, '__name__', module)}"
    if module not in (None, CoreAttention) and not PLAIN_ATTENTION.fullmatch(name):
        raise ArgumentError(
            f"The spec's core_attention is {name}, and sp_train computes only what Megatron's DotProductAttention "
            "does. If the two are the same for your model, put that one into the spec."
        )
    params = core_attention.params if isinstance(core_attention, ModuleSpec) else {}
    return ModuleSpec(module=CoreAttention, params={**params, "kernel": kernel})
