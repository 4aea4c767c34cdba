"""Hooks one model instance, and hooks it again whenever its user has changed it."""

from dataclasses import replace
from itertools import chain

from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel

from sp_train.comm.groups import Group
from sp_train.compat.patching import reclaim
from sp_train.compat.torch import module_hooks
from sp_train.compat.transformers import ATTENTION_NAMES, attention_name, use_local_attention
from sp_train.errors import UnsupportedModelError
from sp_train.models.adapters import Adapter, registered_adapter
from sp_train.models.changes import Changes, Snapshot, code_of, find_changes
from sp_train.models.forward import run_backbone, run_language_model
from sp_train.models.generation.generate import hook_generate
from sp_train.models.hooks.fusion import hook_fusion
from sp_train.models.hooks.latent import hook_latent_attention
from sp_train.models.hooks.layers import hook_layers
from sp_train.models.hooks.picture_experts import hook_picture_experts
from sp_train.models.hooks.rebinding import names_used
from sp_train.models.hooks.rotary import hook_rotary
from sp_train.models.hooks.temperature import hook_temperature
from sp_train.models.hooks.tiling import refuse_untried_tiling
from sp_train.models.mixers.known import find_mixers, hand_over_context
from sp_train.models.parts import ModelParts, find_parts, output_layer, strategy_of
from sp_train.models.sharding import Sharding, predicts_tokens
from sp_train.models.step.inputs import hook_media
from sp_train.settings import Settings

MIXER_WORDS = ("mamba", "deltanet", "rwkv", "recurrent", "linearattention", "lightningattention", "shortconv", "lstm")


def shard(
    model: PreTrainedModel,
    adapter: Adapter,
    settings: Settings,
    group: Group,
    trusted_code: frozenset[object] | None = None,
) -> None:
    """`trusted_code` is what the adapter covers, besides its family's own code. By default, every class there."""
    trusted_code = code_of(model) if trusted_code is None else trusted_code
    sharding = Sharding(find_parts(model), adapter, settings, group, _readmit, adapter, trusted_code)
    refuse_untried_tiling(sharding)
    _readmit(sharding)


def _readmit(sharding: Sharding) -> None:
    """Hooks whatever is new. A refusal leaves the old snapshot, so the next call is refused too."""
    model, snapshot = sharding.parts.model, sharding.snapshot
    same_code = snapshot is not None and snapshot.same_code()
    if snapshot is not None and same_code and snapshot.same_hooks():
        return
    parts = sharding.parts if same_code else find_parts(model)
    if not same_code:
        refuse_unsharded_parts(parts, sharding.admitted)
        for module in model.modules():
            reclaim(module)
    changes = find_changes(parts, sharding.trusted_code)
    changes.harmless = sharding.changes.harmless.intersection(chain(changes.of_head, *changes.in_decoder.values()))
    adapter = _adapter_for(changes, parts, sharding.admitted)
    sharding.parts, sharding.adapter, sharding.changes = parts, adapter, changes
    if not same_code:
        _hook(sharding)
    sharding.snapshot = Snapshot(model)


def _adapter_for(changes: Changes, parts: ModelParts, adapter: Adapter) -> Adapter:
    # A registered adapter speaks for how its media are merged.
    if changes.of_backbone and not (adapter.media and adapter is registered_adapter(parts.model.config.model_type)):
        return replace(adapter, lean=False, shares_prefixes=False, media=None)
    if changes.in_tower and adapter.media:
        return replace(adapter, media=replace(adapter.media, whole_tower=True))  # type: ignore[type-var]
    return adapter


def _hook(sharding: Sharding) -> None:
    """Each step leaves alone what it has hooked before."""
    parts, model = sharding.parts, sharding.parts.model
    _keep_towers_local(parts)
    hook_fusion(model)
    if sharding.adapter.media:
        hook_media(parts, sharding.adapter.media)
    for module in (parts.backbone, parts.decoder):
        sharding.wrap_forward(module, run_backbone)
    if model is not parts.backbone and output_layer(model) is not None and predicts_tokens(model):
        sharding.wrap_forward(model, run_language_model)
    if model.can_generate():
        hook_generate(model)

    mixers = find_mixers(parts.decoder, sharding.adapter)
    for module, shard_mixer in mixers.items():
        if module not in sharding.mixers:
            shard_mixer(module)
    sharding.mixers = list(mixers)
    hook_layers(sharding)
    hook_rotary(parts.decoder)
    hook_temperature(parts.decoder)
    hook_picture_experts(parts.layers)
    hook_latent_attention(parts.layers, sharding.mixers)
    for layer in parts.layers:
        if any(module in mixers for module in layer.modules()) and hand_over_context not in module_hooks(layer):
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
        attends = "ALL_ATTENTION_FUNCTIONS" in names_used(module) and hasattr(module, "config")
        name = attention_name(module.config) if attends else None
        if strategy_of(parts.model) and name and name not in ATTENTION_NAMES:
            raise UnsupportedModelError(
                f'{names[module]} ({type(module).__name__}) has the attention "{name}", and each rank would see only '
                "its own tokens. Build it from the config of the model that it is put into."
            )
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
    # Phi-4 keeps its towers inside its language model.
    text -= {id(getattr(parts.decoder.config, name, None)) for name in ("vision_config", "audio_config")}
    text |= {id(parts.model.config), id(parts.backbone.config), id(parts.model.config.get_text_config())}
    for module in parts.model.modules():
        config = getattr(module, "config", None)
        if (
            isinstance(config, PreTrainedConfig)
            and id(config) not in text
            and attention_name(config) in ATTENTION_NAMES
        ):
            use_local_attention(module)
