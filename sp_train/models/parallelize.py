"""Hooks one model instance."""

from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel

from sp_train.comm.groups import Group
from sp_train.compat.transformers import ATTENTION_NAMES, attention_name, use_local_attention
from sp_train.errors import UnsupportedModelError
from sp_train.models.adapters import Adapter
from sp_train.models.forward import run_backbone, run_language_model
from sp_train.models.generation.generate import hook_generate
from sp_train.models.hooks.fusion import hook_fusion
from sp_train.models.hooks.latent import hook_latent_attention
from sp_train.models.hooks.layers import hook_layers
from sp_train.models.hooks.rebinding import names_used
from sp_train.models.hooks.rotary import hook_rotary
from sp_train.models.hooks.temperature import hook_temperature
from sp_train.models.hooks.tiling import refuse_untried_tiling
from sp_train.models.mixers.known import find_mixers, hand_over_context
from sp_train.models.parts import ModelParts, find_parts
from sp_train.models.sharding import Sharding, predicts_tokens
from sp_train.settings import Settings

MIXER_WORDS = ("mamba", "deltanet", "rwkv", "recurrent", "linearattention", "lightningattention", "shortconv", "lstm")


def shard(model: PreTrainedModel, adapter: Adapter, settings: Settings, group: Group) -> None:
    parts = find_parts(model)
    refuse_unsharded_parts(parts, adapter)
    mixers = find_mixers(parts.decoder, adapter)
    sharding = Sharding(parts, adapter, settings, group, list(mixers))
    refuse_untried_tiling(sharding)
    _keep_towers_local(parts)

    hook_fusion(model)
    for module in {id(module): module for module in (parts.backbone, parts.decoder)}.values():
        sharding.wrap_forward(module, run_backbone)
    if model is not parts.backbone and model.get_output_embeddings() is not None and predicts_tokens(model):
        sharding.wrap_forward(model, run_language_model)
    if model.can_generate():
        hook_generate(model)
    hook_layers(sharding)
    hook_rotary(parts.decoder)
    hook_temperature(parts.decoder)
    hook_latent_attention(parts.layers, sharding.mixers)
    for module, shard_mixer in mixers.items():
        shard_mixer(module)
    for layer in parts.layers:
        if any(module in mixers for module in layer.modules()):
            layer.register_forward_pre_hook(hand_over_context, with_kwargs=True)


def refuse_unsharded_parts(parts: ModelParts, adapter: Adapter) -> None:
    if getattr(parts.decoder.config, "layerdrop", 0):
        raise UnsupportedModelError("With layerdrop, the ranks would skip different layers. Set config.layerdrop to 0.")
    names = {module: name for name, module in parts.model.named_modules()}
    waiting, mixers = list(reversed(parts.layers)), find_mixers(parts.decoder, adapter)
    while waiting:
        module = waiting.pop()
        if module in mixers:
            continue
        convolves = isinstance(module, nn.Conv1d) and module.kernel_size != (1,)
        encloses = module in parts.layers or any(part in mixers for part in module.modules())
        if convolves or (_named_as_mixer(module) and not encloses):
            raise UnsupportedModelError(
                f"{names[module]} ({type(module).__name__}) mixes tokens outside attention, and each rank would see "
                "only its own. Load the model with another attention name, or shard that layer through "
                "sp_train.register_adapter."
            )
        waiting.extend(reversed(list(module.children())))


def _named_as_mixer(module: nn.Module) -> bool:
    """Some parts only carry their family's name, such as `KimiLinearAttention`, which is plain attention."""
    kind = type(module).__name__.lower()
    harmless = kind.endswith(("norm", "mlp")) or "ALL_ATTENTION_FUNCTIONS" in names_used(module)
    return any(word in kind for word in MIXER_WORDS) and not harmless


def _keep_towers_local(parts: ModelParts) -> None:
    """transformers passes the attention name on to every part, but a vision or audio tower attends on one rank."""
    text = {id(module.config) for module in parts.decoder.modules() if hasattr(module, "config")}
    text |= {id(parts.model.config), id(parts.backbone.config), id(parts.model.config.get_text_config())}
    for module in parts.model.modules():
        config = getattr(module, "config", None)
        if (
            isinstance(config, PreTrainedConfig)
            and id(config) not in text
            and attention_name(config) in ATTENTION_NAMES
        ):
            use_local_attention(module)
