"""The peft methods that tests show to be exact on a shard of the tokens. Any other is refused, by name."""

import dataclasses
import functools
from collections.abc import Iterable
from typing import Any

from torch import nn

from sp_train.errors import UnsupportedModelError

# By `peft_type`. tests/trainers/test_peft.py compares each with the plain model.
EXACT_METHODS = frozenset(
    """ADALORA BEFT BOFT C3A DEFT DELORA FOURIERFT FROD GLORA GRALORA HIRA HRA IA3 LN_TUNING LOHA LOKR LORA
    MISS MULTITASK_PROMPT_TUNING OFT OSF PACA PEANUT PROMPT_TUNING PSOFT P_TUNING RANDLORA ROAD SHIRA SUPERTUNING
    TINYLORA TRAINABLE_TOKENS UNILORA VBLORA VERA WAVEFT""".split()  # noqa: SIM905
)
# Of the options that give LoRA's layers another forward.
EXACT_VARIANTS = frozenset({"use_dora", "use_bdlora", "kasa_config", "mica"})

_PREFIX = "puts learnt keys and values before each row's own, and a sharded attention takes none from outside"
_REASONS = {
    "PREFIX_TUNING": _PREFIX,
    "CARTRIDGE": _PREFIX,
    "CPT": "computes a loss of its own from the logits, which a call with labels does not return",
    "LILY": "averages over the tokens, and each rank would average over its own",
    "alora_invocation_tokens": "counts tokens from the row's end, and each rank would count from its own",
    "layer_replication": "changes the stack of layers",
}
# These drop parts of the weights, once for a whole call. Each shard and each tile would drop other parts.
_WEIGHT_DROPOUTS = {
    "BOFT": ("boft_dropout",),
    "LOHA": ("rank_dropout", "module_dropout"),
    "LOKR": ("rank_dropout", "module_dropout"),
    "OFT": ("module_dropout",),
}


def refuse_inexact_methods(model: nn.Module) -> None:
    """For the adapters that peft has put into this transformers model. It reads only their configs, so it is cheap."""
    refuse_inexact_configs(vars(model).get("peft_config", {}).values())


def refuse_inexact_configs(configs: Iterable[Any]) -> None:
    for config in configs:
        method, name = config.peft_type, type(config).__name__
        if method not in EXACT_METHODS:
            raise UnsupportedModelError(
                f"peft's {name.removesuffix('Config')} {_reason(method)}. Use LoRA, or load the model with another "
                "attention name."
            )
        for option in _options_in_use(config):
            if option not in EXACT_VARIANTS:
                raise UnsupportedModelError(
                    f"{option} in peft's {name} {_reason(option)}. Unset it, or load the model with another attention "
                    "name."
                )


def _reason(method_or_option: str) -> str:
    if method_or_option.endswith("_dropout"):
        return "draws one mask over the weights for a whole batch, and each rank would draw its own"
    return _REASONS.get(method_or_option, "has not been shown to be exact when each rank sees only its own tokens")


def _options_in_use(config: Any) -> list[str]:
    """Those that change how a method treats the tokens."""
    config_class: type = type(config)
    switches, initializations = _variants(config_class)
    options = (*switches, *_WEIGHT_DROPOUTS.get(config.peft_type, ()), "layer_replication")
    used = [option for option in options if getattr(config, option, None)]
    return used + [name for name in initializations if config.init_lora_weights == name]


@functools.cache
def _variants(config_class: type) -> tuple[list[str], list[str]]:
    """peft marks the fields that select a variant of LoRA, and lists the values of `init_lora_weights` that do."""
    fields = dataclasses.fields(config_class)
    switches = [field.name for field in fields if field.metadata.get("is_lora_variant")]
    return switches, [name for field in fields for name in field.metadata.get("lora_variants", ())]
