"""Checks the peft methods that wrap a model from outside, and so leave no mark on it."""

from collections.abc import Callable
from types import ModuleType
from typing import Any

from sp_train.compat.imports import when_imported
from sp_train.compat.patching import patch, reclaim
from sp_train.compat.transformers import ATTENTION_NAMES, attention_name
from sp_train.models.families.peft_methods import refuse_inexact_configs
from sp_train.models.sharding import sharding_of


def install() -> None:
    when_imported("peft", _patch_peft)


def _patch_peft(peft: ModuleType) -> None:
    # Prompt methods leave no mark on the model that they wrap. The wrapper's forward calls one of these two.
    patch(peft.PeftModel, "get_prompt", _check_wrapper)
    patch(peft.PeftModel, "_enable_peft_forward_hooks", _check_wrapper)


def _check_wrapper(original: Callable[..., Any], wrapper: Any, /, *args: Any, **kwargs: Any) -> Any:
    config: Any = getattr(wrapper, "config", None)  # peft also wraps models that are not from transformers
    if hasattr(config, "get_text_config") and str(attention_name(config.get_text_config())) in ATTENTION_NAMES:
        refuse_inexact_configs(wrapper.peft_config.values())
        if sharding := sharding_of(wrapper):  # peft calls the model's forward directly, whatever has been put there
            reclaim(sharding.parts.model)
    return original(wrapper, *args, **kwargs)
