"""What has to be mended in transformers and peft for a model or an adapter to load in shards."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn
from transformers.core_model_loading import Transpose

from sp_train.compat.patching import patch
from sp_train.compat.zero import whole_shape


def gather_token_rows_on_any_device() -> None:
    """Under ZeRO-3, peft reads the embedding's rows for `trainable_token_indices` in a way that needs CUDA."""
    from peft.tuners.trainable_tokens import TrainableTokensLayer

    patch(TrainableTokensLayer, "_collect_token_weights", _token_rows)


def _token_rows(original: Callable[..., Tensor], layer: nn.Module, weight: Tensor, rows: Any, width: int) -> Tensor:
    import deepspeed

    with deepspeed.zero.GatheredParameters([weight]):
        return weight[rows].clone()


def transpose_experts_by_their_whole_shape() -> None:
    """Qwen3-VL-MoE's experts are stored either way round. transformers tells which by a shape that sharding changes."""
    patch(Transpose, "convert", _transposed)


def _transposed(original: Callable[..., Any], op: Transpose, given: dict[str, Any], *args: Any, **kwargs: Any) -> Any:
    converted = original(op, given, *args, **kwargs)
    if op.check_dims:
        wanted = whole_shape(kwargs["model"].get_parameter(kwargs["full_layer_name"]))
        (stored,) = (value[0] if isinstance(value, list) else value for value in given.values())
        if all(stored.shape[dim] == wanted[dim] for dim in (op.dim0, op.dim1)):
            return dict.fromkeys(converted, stored)
    return converted
