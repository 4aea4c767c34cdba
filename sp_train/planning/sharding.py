"""What `enable` and `parallelize` would do with a model, in a process that belongs to no job."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

import torch
from transformers import AttentionInterface

from sp_train.compat.patching import undo_patches
from sp_train.compat.transformers import register_attention
from sp_train.errors import UnsupportedModelError
from sp_train.models.hooks.attention import sharded_attention
from sp_train.models.hooks.masks import sharded_mask
from sp_train.models.parts import find_parts
from sp_train.planning.shape import ModelShape, model_from
from sp_train.verify.admission import adapter_for


@contextmanager
def attention_names() -> Iterator[None]:
    """Inside, transformers knows the `sp_` names."""
    if "sp_auto" in AttentionInterface():
        yield
        return
    register_attention(sharded_attention, sharded_mask)
    try:
        yield
    finally:
        undo_patches()


def verified(shape: ModelShape) -> ModelShape:
    """With the adapter that a run would use. A type outside the tested ones is checked on a shrunken copy."""
    with torch.device("meta"):
        model = model_from(shape.config, trust_remote_code=shape.trust_remote_code)
    try:
        with attention_names():
            return replace(shape, adapter=adapter_for(find_parts(model)))
    except UnsupportedModelError as error:
        raise UnsupportedModelError(
            f"Nothing is recommended, since `sp-train verify` would refuse this model. {error}"
        ) from error
