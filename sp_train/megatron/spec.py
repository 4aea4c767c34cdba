"""Puts our core attention into a layer spec."""

import copy
import dataclasses
from typing import Any, TypeVar

from megatron.core.transformer.spec_utils import ModuleSpec

from sp_train.megatron.core_attention import CoreAttention
from sp_train.operator.arguments import ArgumentError
from sp_train.settings import Settings

Spec = TypeVar("Spec")


def parallelize_spec(spec: Spec, *, kernel: str = "auto") -> Spec:
    """A copy of a layer's or a block's spec in which every `core_attention` is sp_train's."""
    Settings(kernel=kernel)  # checks the name
    ours = ModuleSpec(module=CoreAttention, params={"kernel": kernel})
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
            setattr(part, field.name, ours if is_core else rebuilt(getattr(part, field.name)))
        return part

    result = rebuilt(spec)
    if not any(found):
        raise ArgumentError(
            "spec has no core_attention. Pass a layer or block spec, as get_gpt_layer_local_spec gives."
        )
    return result
