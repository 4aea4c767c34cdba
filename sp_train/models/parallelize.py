"""Hooks one model instance."""

from collections.abc import Iterable
from typing import Any

from torch import nn
from transformers import PreTrainedModel

from sp_train.comm.groups import Group, current_group
from sp_train.errors import SequenceParallelError, UnsupportedModelError
from sp_train.integrations.transformers import ATTENTION_NAMES
from sp_train.models.adapters import Adapter, registered_adapter
from sp_train.models.backbone import hook_rotary, run_backbone
from sp_train.models.families import tested_adapter
from sp_train.models.generation.generate import hook_generate
from sp_train.models.layers import hook_layers
from sp_train.models.loss import run_language_model
from sp_train.models.parts import ModelParts, find_parts, find_sharded
from sp_train.models.sharding import Sharding, predicts_tokens, sharding_of
from sp_train.settings import Settings, current_settings
from sp_train.verify.verdict import UNTRIED, checked_adapter

MIXER_WORDS = ("mamba", "deltanet", "rwkv", "recurrent", "linearattention", "lightningattention", "shortconv", "lstm")


def find_and_shard(model: nn.Module) -> None:
    group = current_group()
    if sharding_of(model):
        return
    found = find_sharded(model)
    if found is None:
        raise SequenceParallelError(
            f"{type(model).__name__} holds no transformers model with an sp_ attention name. Load it with "
            f'attn_implementation="sp_auto" (or {", ".join(list(ATTENTION_NAMES)[1:])}) after sp_train.enable().'
        )
    shard(found, _adapter_for(find_parts(found)), current_settings(), group)


def _adapter_for(parts: ModelParts) -> Adapter:
    model_type = parts.model.config.model_type
    if adapter := registered_adapter(model_type):
        return adapter
    if (adapter := tested_adapter(parts.model.config)) and not _has_foreign_code(parts):
        return adapter
    refuse_unsharded_parts(parts, UNTRIED)
    return checked_adapter(parts, shard)


def _has_foreign_code(parts: ModelParts) -> bool:
    """Remote code and subclasses often keep the model_type of a family that they differ from."""

    def packages(modules: Iterable[nn.Module]) -> set[str]:
        return {type(module).__module__.partition(".")[0] for module in modules}

    authors = packages([parts.model, parts.backbone, parts.decoder, *parts.layers]) - {"transformers", "torch"}
    return bool(authors & packages(parts.backbone.modules()))


def shard(model: PreTrainedModel, adapter: Adapter, settings: Settings, group: Group) -> None:
    parts = find_parts(model)
    refuse_unsharded_parts(parts, adapter)
    sharding = Sharding(parts, adapter, settings, group)
    _keep_towers_local(parts)

    for module in {id(module): module for module in (parts.backbone, parts.decoder)}.values():
        sharding.wrap_forward(module, run_backbone)
    if model is not parts.backbone and model.get_output_embeddings() is not None and predicts_tokens(model):
        sharding.wrap_forward(model, run_language_model)
    if model.can_generate():
        hook_generate(model)
    hook_layers(sharding)
    hook_rotary(parts.decoder)
    for module in parts.decoder.modules():
        if shard_mixer := adapter.mixers.get(type(module).__name__):
            shard_mixer(module)


def refuse_unsharded_parts(parts: ModelParts, adapter: Adapter) -> None:
    if getattr(parts.decoder.config, "layerdrop", 0):
        raise UnsupportedModelError("With layerdrop, the ranks would skip different layers. Set config.layerdrop to 0.")
    names = {module: name for name, module in parts.model.named_modules()}
    waiting = list(reversed(parts.layers))
    while waiting:
        module = waiting.pop()
        kind = type(module).__name__
        if kind in adapter.mixers:
            continue
        convolves = isinstance(module, nn.Conv1d) and module.kernel_size != (1,)
        named = any(word in kind.lower() for word in MIXER_WORDS) and not kind.lower().endswith(("norm", "mlp"))
        if convolves or (named and module not in parts.layers):
            raise UnsupportedModelError(
                f"{names[module]} ({kind}) mixes tokens outside attention, and each rank would see only its own. "
                "Load the model with another attention name, or shard that layer through sp_train.register_adapter."
            )
        waiting.extend(reversed(list(module.children())))


def _keep_towers_local(parts: ModelParts) -> None:
    """transformers passes the attention name on to every part, but a vision or audio tower attends on one rank."""
    text = {id(module.config) for module in parts.decoder.modules() if hasattr(module, "config")}
    text |= {id(parts.model.config), id(parts.backbone.config), id(parts.model.config.get_text_config())}
    for module in parts.model.modules():
        config: Any = getattr(module, "config", None)
        if id(config) not in text and getattr(config, "_attn_implementation", None) in ATTENTION_NAMES:
            config._attn_implementation = "sdpa" if getattr(module, "_supports_sdpa", True) else "eager"
