"""What sp_train changes in transformers' models, and the private names of theirs that it relies on."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any

from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedConfig, PreTrainedModel
from transformers.loss import loss_utils
from transformers.modeling_flash_attention_utils import _flash_attention_forward

from sp_train.compat.origins import is_foreign
from sp_train.compat.patching import on_undo, patch, shadowed, surrounded

ATTENTION_NAMES = {f"sp_{strategy}": strategy for strategy in ("auto", "ulysses", "allgather", "ring")}
# What a plain model may call in place of our attention, besides the eager function in its own file.
PLAIN_ATTENTION = (
    *(AttentionInterface()[name] for name in ("sdpa", "flex_attention", "flash_attention_2")),
    _flash_attention_forward,
)


def register_attention(attention: Callable[..., Any], mask: Callable[..., Any]) -> None:
    """Puts these two behind the `sp_` names. No model with another attention name is touched."""
    for interface, function in ((AttentionInterface, attention), (AttentionMaskInterface, mask)):
        for name in ATTENTION_NAMES:
            interface.register(name, function)
            on_undo(partial(interface._global_mapping.pop, name, None))
    patch(PreTrainedModel, "get_correct_attn_implementation", _attention_name)


def attention_name(config: PreTrainedConfig) -> str | None:
    return config._attn_implementation


def use_local_attention(module: nn.Module) -> None:
    """Gives a part of a model the attention that it would have by default."""
    config: PreTrainedConfig = module.config
    config._attn_implementation = "sdpa" if getattr(module, "_supports_sdpa", True) else "eager"


def has_standard_loss(model: PreTrainedModel) -> bool:
    """Whether the model's loss is transformers' cross-entropy, with no patch on any function on the way to it."""
    functions = model.loss_function, loss_utils.fixed_cross_entropy, nn.functional.cross_entropy
    return model.loss_function is loss_utils.ForCausalLMLoss and not any(map(is_foreign, functions))


def using_loss_function(model: PreTrainedModel, function: Callable[..., Tensor]) -> AbstractContextManager[None]:
    return shadowed(model, "_loss_function", function)


@contextmanager
def steering_generation(
    model: PreTrainedModel, configure: Callable[..., Any], encode: Callable[..., Any], stop: Callable[..., Any]
) -> Iterator[None]:
    """Inside, `generate` calls these in place of three of its own steps. Each is handed the step's own method first."""
    with (
        surrounded(model, "_prepare_generation_config", configure),
        surrounded(model, "_maybe_prepare_encoder_kwargs_for_generation", encode),
        surrounded(model, "_get_stopping_criteria", stop),
    ):
        yield


def _attention_name(original: Callable[..., str], model: PreTrainedModel, *args: Any, **kwargs: Any) -> str:
    """Older models look their attention class up by name. They get the eager one, and the check judges the result."""
    name = original(model, *args, **kwargs)
    if name in ATTENTION_NAMES:
        for key, classes in getattr(inspect.getmodule(type(model)), "__dict__", {}).items():
            if key.endswith("ATTENTION_CLASSES") and "eager" in classes and name not in classes:
                classes[name] = classes["eager"]
                on_undo(partial(classes.pop, name))
    return name
