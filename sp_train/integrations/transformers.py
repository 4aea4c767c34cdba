"""What sp_train changes in transformers' models, and the private names of theirs that it relies on."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel

from sp_train.integrations.patching import on_undo, patch
from sp_train.layout.cost import STRATEGIES

ATTENTION_NAMES = {f"sp_{strategy}": strategy for strategy in STRATEGIES}


def register_attention(attention: Callable[..., Any], mask: Callable[..., Any]) -> None:
    """Puts these two behind the `sp_` names. No model with another attention name is touched."""
    for interface, function in ((AttentionInterface, attention), (AttentionMaskInterface, mask)):
        for name in ATTENTION_NAMES:
            interface.register(name, function)
            on_undo(partial(interface._global_mapping.pop, name, None))
    patch(PreTrainedModel, "get_correct_attn_implementation", _attention_name)


def _attention_name(original: Callable[..., str], model: PreTrainedModel, *args: Any, **kwargs: Any) -> str:
    """Older models look their attention class up by name. They get the eager one, and the check judges the result."""
    name = original(model, *args, **kwargs)
    if name in ATTENTION_NAMES:
        for key, classes in getattr(inspect.getmodule(type(model)), "__dict__", {}).items():
            if key.endswith("ATTENTION_CLASSES") and "eager" in classes and name not in classes:
                classes[name] = classes["eager"]
                on_undo(partial(classes.pop, name))
    return name
