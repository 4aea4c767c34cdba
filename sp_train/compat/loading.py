"""What has to be mended in transformers and peft for a model or an adapter to load in shards."""

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.core_model_loading import Split, Transpose

from sp_train.compat.patching import patch
from sp_train.compat.zero import is_partitioned, whole_shape


def gather_token_rows_on_any_device() -> None:
    """Under ZeRO-3, peft reads the embedding's rows for `trainable_token_indices` in a way that needs CUDA."""
    from peft.tuners.trainable_tokens import TrainableTokensLayer

    patch(TrainableTokensLayer, "_collect_token_weights", _token_rows)


def _token_rows(original: Callable[..., Tensor], layer: nn.Module, weight: Tensor, rows: Any, width: int) -> Tensor:
    import deepspeed

    with deepspeed.zero.GatheredParameters([weight]):
        return weight[rows].clone()


def load_by_whole_shapes() -> None:
    """While it loads, transformers goes by the shapes of the model's weights, which sharding changes.

    It converts stored tensors by them: Qwen3-VL-MoE's experts are stored either way round, and Molmo's queries, keys
    and values as one matrix. And it works out initial values from them, even for weights that it has just loaded.
    """
    patch(Transpose, "convert", _transposed)
    patch(Split, "convert", _split)
    patch(PreTrainedModel, "_initialize_weights", _unless_loaded)


def _unless_loaded(
    original: Callable[..., None], model: nn.Module, module: nn.Module, *args: Any, **kwargs: Any
) -> None:
    tensors = [*module.parameters(), *module.buffers()]
    is_loaded = all(getattr(tensor, "_is_hf_initialized", False) for tensor in tensors)
    if not (is_loaded and any(map(is_partitioned, tensors))):
        original(model, module, *args, **kwargs)


def _split(original: Callable[..., Any], op: Split, *args: Any, model: nn.Module, **kwargs: Any) -> Any:
    def whole(name: str) -> Tensor:
        return torch.empty(whole_shape(model.get_parameter(name)), device="meta")

    return original(op, *args, model=SimpleNamespace(get_parameter=whole), **kwargs)


def _transposed(original: Callable[..., Any], op: Transpose, given: dict[str, Any], *args: Any, **kwargs: Any) -> Any:
    converted = original(op, given, *args, **kwargs)
    if op.check_dims:
        wanted = whole_shape(kwargs["model"].get_parameter(kwargs["full_layer_name"]))
        (stored,) = (value[0] if isinstance(value, list) else value for value in given.values())
        if all(stored.shape[dim] == wanted[dim] for dim in (op.dim0, op.dim1)):
            return dict.fromkeys(converted, stored)
    return converted
