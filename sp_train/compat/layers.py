"""The private names of a transformers layer: its checkpoint, the outputs that it records, and its parts."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any

from torch import Tensor, nn
from transformers.utils import output_capturing

from sp_train.compat.patching import shadowed

NGRAM_CONVOLUTION = "_short_conv"  # a method of the layer that adds Qwen4's n-gram embedding


def is_divided_experts(module: nn.Module) -> bool:
    """Whether transformers has left this rank only some of these experts, and exchanges tokens at each call."""
    return vars(module).get("_is_expert_parallel", False)


def checkpoint_of(layer: nn.Module) -> Callable[..., Any]:
    """`checkpoint(function, *args)`, as the user has configured it."""
    return vars(layer)["_gradient_checkpointing_func"]


def without_checkpoint(layer: nn.Module) -> AbstractContextManager[None]:
    """Inside, the layer's forward runs directly. It still counts as checkpointed."""
    return shadowed(layer, "_gradient_checkpointing_func", lambda function, *args: function(*args))


def recorded_inside_layers() -> list[str]:
    """The outputs that this forward collects from the layers' parts, such as "router_logits"."""
    collected = output_capturing._active_collector.get() or {}
    return [key for key, values in collected.items() if isinstance(values, list) and key != "hidden_states"]


def record(key: str, value: Tensor) -> None:
    output_capturing._active_collector.get()[key].append(value)


@contextmanager
def recording_apart(keys: Sequence[str]) -> Iterator[dict[str, list[Tensor]]]:
    """Inside, these outputs are collected in the dict, and nothing reaches the forward's own collection."""
    collected: dict[str, list[Tensor]] = {key: [] for key in keys}
    token = output_capturing._active_collector.set(collected)
    try:
        yield collected
    finally:
        output_capturing._active_collector.reset(token)
