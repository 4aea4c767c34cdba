"""What sp_train has to know of transformers' vision towers beyond their public interface."""

from collections.abc import Iterator
from contextlib import suppress

from torch import nn
from transformers import PreTrainedModel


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
