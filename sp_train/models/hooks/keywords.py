"""Our attention and mixers stand in for functions that take `**kwargs`. None that matters may be dropped unread."""

import inspect
from collections.abc import Callable, Collection, Iterable, Mapping
from functools import cache
from typing import Any

from torch import nn

from sp_train.errors import UnsupportedModelError
from sp_train.models.context import active_context

# What the mask and the partition say already, and options that models hand down to all of their parts.
HARMLESS = frozenset(
    """attn_implementation cache cache_position cu_seq_lens_k cu_seq_lens_q cu_seqlens deterministic kernel_options
    layer_idx max_length_k max_length_q output_attentions output_hidden_states output_router_logits position_ids
    return_dict seq_idx sliding_window use_cache""".split()  # noqa: SIM905
)


def refuse_unread(module: nn.Module, keywords: Mapping[str, Any], read: Collection[str] | None = None) -> None:
    """`keywords` are those that our function was handed by `module`, and does not apply.

    `read` names all that the plain model's functions would read, if that is known. Otherwise only those pass that
    the model's caller gave, and the rotary tables, since the model hands them to all of its parts alike.
    """
    context = active_context()
    if context is None:  # a recomputation, whose forward has passed
        return
    for name, value in keywords.items():
        matters = name not in (*context.keywords, "position_embeddings") if read is None else name in read
        if matters and value is not None and name not in HARMLESS:
            raise UnsupportedModelError(
                f"{type(module).__name__} passes on the argument {name}, which its sharded form would ignore. Leave "
                "it out, or load the model with another attention name."
            )


def keywords_read(functions: Iterable[Callable[..., Any]]) -> frozenset[str]:
    """The names of these functions' parameters, and of whatever they might look up in their `**kwargs`."""
    return frozenset().union(*map(_keywords_read, functions))


@cache
def _keywords_read(function: Callable[..., Any]) -> frozenset[str]:
    constants = getattr(getattr(inspect.unwrap(function), "__code__", None), "co_consts", ())
    return frozenset([*inspect.signature(function).parameters, *(x for x in constants if isinstance(x, str))])
