"""What sp_train changes in transformers' vision and audio towers, and the private names of theirs that it relies on."""

import inspect
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from copy import copy
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import nn
from transformers import AttentionInterface, PreTrainedConfig, PreTrainedModel

from sp_train.compat.patching import intercept, on_undo

# Under a name with "flash" in it, the towers of Qwen and GLM hand over all their windows and frames in one call.
_VARLEN = "sp_train_tower_flash"


def use_varlen_attention(parts: Sequence[nn.Module], attention: Callable[..., Any]) -> None:
    """Has a tower's layers call `attention` in place of a loop over `sdpa`. Another choice of the user's is kept."""
    if _VARLEN not in AttentionInterface():
        AttentionInterface.register(_VARLEN, attention)
        on_undo(partial(AttentionInterface._global_mapping.pop, _VARLEN, None))
    for layer in _attention_layers(parts):
        if layer.config._attn_implementation == "sdpa":
            on_undo(partial(_restore_config, weakref.ref(layer), layer.config))
            layer.config = copy(layer.config)  # the model's own is saved and validated
            layer.config._attn_implementation_internal = _VARLEN


def can_use_varlen_attention(parts: Sequence[nn.Module]) -> bool:
    names = {layer.config._attn_implementation for layer in _attention_layers(parts)}
    return bool(names) and names <= {"sdpa", _VARLEN}


def has_attention_layers(parts: Sequence[nn.Module]) -> bool:
    """Of a kind that may take `use_varlen_attention`."""
    return any(True for _ in _attention_layers(parts))


def _attention_layers(parts: Sequence[nn.Module]) -> Iterator[Any]:
    for part in parts:
        for layer in part.modules():
            if type(layer).__name__.endswith(("VisionAttention", "AudioAttention")) and hasattr(layer, "config"):
                yield layer


def _restore_config(reference: weakref.ref[nn.Module], config: PreTrainedConfig) -> None:
    if (layer := reference()) is not None:
        layer.config = config


@dataclass(frozen=True)
class _EncodedAudio:
    outputs: object


def as_input_features(backbone: nn.Module, outputs: object) -> object:
    """An `input_features` for which the backbone's `get_audio_features` returns `outputs`, and runs no tower.

    transformers takes ready features of images and video as `mm_encoder_outputs`, but none of audio.
    """
    intercept(backbone, _audio_features, "get_audio_features")
    return _EncodedAudio(outputs)


def _audio_features(backbone: nn.Module, own: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    given = next((value for value in (*args, *kwargs.values()) if isinstance(value, _EncodedAudio)), None)
    return given.outputs if given else own(*args, **kwargs)


def has_forward_pre_hook(module: nn.Module, hook: Callable[..., Any]) -> bool:
    return hook in module._forward_pre_hooks.values()


def omni_audio_tokens(tower: Any, frames: Sequence[int]) -> list[int]:
    """How many features the audio tower of a Qwen Omni makes of clips with these numbers of frames."""
    lengths = torch.tensor(frames, device="cpu")
    if hasattr(tower, "_get_feat_extract_output_lengths"):
        return tower._get_feat_extract_output_lengths(lengths)[1].tolist()
    # FSDP gives the tower a class of its own, but leaves its forward.
    module: Any = inspect.getmodule(inspect.unwrap(type(tower).forward))
    return module._get_feat_extract_output_lengths(lengths, tower.n_window).tolist()


def checkpoints_reentrantly(layer: nn.Module) -> bool:
    """Of a layer with checkpointing on. Unless it is told otherwise, torch's checkpoint is reentrant."""
    return getattr(layer._gradient_checkpointing_func, "keywords", {}).get("use_reentrant", True)


def input_embeddings_in(module: nn.Module) -> Iterator[nn.Module]:
    """Those that `enable_input_require_grads` hooks."""
    for part in module.modules():
        if isinstance(part, PreTrainedModel):
            with suppress(NotImplementedError):
                if isinstance(embedding := part.get_input_embeddings(), nn.Module):
                    yield embedding
