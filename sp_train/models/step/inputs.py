"""From the whole batch to the arguments that the backbone's own forward is handed.

With a `lean` adapter those are only this rank's ids, positions and image features. Otherwise, and for media that the
adapter cannot divide, the backbone embeds the whole batch, and the layers take their part of it (see layers.py).
"""

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedConfig, PreTrainedModel

from sp_train.batch.media import comes_from_our_reader, has_media
from sp_train.batch.partition import Partition
from sp_train.batch.unpadded import UnpaddedBatch
from sp_train.comm.collectives import all_reduce
from sp_train.comm.groups import Group
from sp_train.compat.patching import intercept
from sp_train.errors import SequenceParallelError, UnsupportedModelError
from sp_train.models.adapters import Media
from sp_train.models.context import Decoding, ForwardContext, LocalEmbedding, WholeEmbedding, active_context
from sp_train.models.hooks.picture_experts import KINDS, with_agreed_kinds
from sp_train.models.loss.logits import vocabulary_of
from sp_train.models.media.lockstep import tower_owner
from sp_train.models.parts import ModelParts
from sp_train.models.sharding import Inputs, Sharding, accepts, sharding_of

# These describe the whole batch's documents, which `unpad` has taken in.
PACKING = ("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k", "seq_idx")
PER_TOKEN = ("per_layer_inputs", "ple_input_ids", KINDS)  # what the layers take for each token
TOKEN_TYPES = "mm_token_type_ids"  # 0 for a token of text

# Whether the `inputs_embeds` that the backbone is handed are this rank's own already.
_embeds_locally: ContextVar[bool] = ContextVar("sp_train_embeds_locally", default=False)


def hook_media(parts: ModelParts, media: Media) -> None:
    media.prepare(owner := tower_owner(parts))
    if owner is not parts.backbone:
        intercept(owner, _merge_own_features)


def _merge_own_features(model: PreTrainedModel, forward: Callable[..., Any], *args: Any, **inputs: Any) -> Any:
    """For a model that holds its tower beside its language model, and merges the features in its outermost forward.

    That forward is handed this rank's ids and features, as a backbone would be.
    """
    sharding, context = sharding_of(model), active_context()
    assert sharding is not None and sharding.adapter.media is not None
    if args or context is None or isinstance(context.mode, Decoding) or inputs.get("inputs_embeds") is not None:
        pixels = {key: inputs[key].to(sharding.device) for key in sharding.host_keys if inputs.get(key) is not None}
        return forward(*args, **inputs | pixels)
    with sharding.independent_dropout(model):
        features = sharding.adapter.media.localize(model, inputs, context.partition)
    token = _embeds_locally.set(True)
    try:
        return forward(**inputs | features | {"input_ids": _own_tokens(context.partition, model, inputs)})
    finally:
        _embeds_locally.reset(token)


def backbone_inputs(
    context: ForwardContext, module: PreTrainedModel, inputs: Inputs
) -> tuple[Inputs, LocalEmbedding | WholeEmbedding]:
    sharding, unpadded = context.sharding, context.partition.unpadded
    if not _embeds_locally.get():
        inputs = {name: _with_whole_gradient(value, sharding) for name, value in inputs.items()}
    inputs = with_agreed_kinds(sharding, inputs, unpadded.shape)
    arguments = {name: value for name, value in inputs.items() if name not in PACKING}
    arguments.update(use_cache=inputs.get("cache") is not None, return_dict=True)
    if getattr(sharding.parts.decoder.config, "num_kv_shared_layers", 0) and accepts(
        sharding.parts.decoder, "logits_to_keep"
    ):
        # Given a number, Gemma 4 runs its last layers on that many tokens only, and slices their masks.
        arguments["logits_to_keep"] = None

    positions = whole_positions(sharding, module, inputs, unpadded)
    if not sharding.embeds_own_tokens(inputs):
        return arguments | _whole_arguments(sharding, module, inputs, unpadded, positions), WholeEmbedding()
    positions = unpadded.default_positions() if positions is None else positions
    return arguments | _local_arguments(context, module, inputs, positions), LocalEmbedding(positions.max())


def with_own_deepstack(context: ForwardContext, inputs: Inputs) -> Inputs:
    """DeepStack adds image features between the layers, where even a rank that embedded all has only its own tokens."""
    marks, levels = inputs.get("visual_pos_masks"), inputs.get("deepstack_visual_embeds")
    if not isinstance(context.embedding, WholeEmbedding) or marks is None or levels is None:
        return inputs
    own, numbers = map(context.partition.take, (marks, marks.flatten().cumsum(0).view_as(marks) - 1))
    rows = numbers[own]
    return inputs | {"visual_pos_masks": own, "deepstack_visual_embeds": [features[rows] for features in levels]}


def whole_positions(
    sharding: Sharding, module: PreTrainedModel, inputs: Inputs, unpadded: UnpaddedBatch
) -> Tensor | None:
    """The whole batch's `position_ids`, or None where the model's own count holds."""
    adapter, parts, positions = sharding.adapter, sharding.parts, None
    if adapter.positions and module in (parts.model, parts.backbone):
        positions = adapter.positions(parts.backbone, inputs, unpadded)
    if positions is None:
        positions = inputs.get("position_ids")
    elif inputs.get("position_ids") is not None and not any(map(comes_from_our_reader, inputs.values())):
        sharding.warn_once(
            "borders",
            "position_ids of shape [batch, tokens] beside images or video only mark where samples begin. Each sample "
            "gets the model's own multi-axis positions, where the plain model would put yours on every axis.",
        )
    return unpadded.default_positions() if positions is None and unpadded.packed else positions


def _own_tokens(partition: Partition, module: PreTrainedModel, inputs: Inputs) -> Tensor:
    """This rank's ids, or else its embeddings."""
    name = _tokens_name(inputs)
    if name == "input_ids":
        _check_ids(module, inputs[name])
    tokens = partition.take(inputs[name])
    if len(partition.own):
        return tokens
    return tokens * 0 + (_plain_token(module.config) if name == "input_ids" else 0)  # the dummy is no placeholder


def _local_arguments(context: ForwardContext, module: PreTrainedModel, inputs: Inputs, positions: Tensor) -> Inputs:
    partition, parts, media = context.partition, context.sharding.parts, context.sharding.adapter.media
    name = _tokens_name(inputs)
    tokens = inputs[name] if _embeds_locally.get() else _own_tokens(partition, module, inputs)
    arguments = {
        name: tokens,
        "position_ids": partition.take(positions, positions.ndim - 2).to(tokens.device),
        # With no mask, transformers would read the jumps in this rank's positions as packing.
        "attention_mask": torch.ones(1, len(partition.rows), dtype=torch.bool, device=tokens.device),
    }
    arguments |= {key: partition.take(inputs[key]) for key in PER_TOKEN if inputs.get(key) is not None}
    if _lacks_token_types(module, inputs):  # Gemma 4 would build its mask from zeros for this rank's tokens alone
        arguments[TOKEN_TYPES] = torch.zeros(partition.unpadded.shape, dtype=torch.int64, device=tokens.device)
    if media and module is parts.backbone and module is not parts.decoder:
        arguments |= media.localize(module, inputs, partition)
    return arguments


def _lacks_token_types(module: PreTrainedModel, inputs: Inputs) -> bool:
    """Whether the batch is text alone, as a tokenizer makes it, for a model whose processor would add them."""
    return accepts(module, TOKEN_TYPES) and inputs.get(TOKEN_TYPES) is None and not has_media(inputs)


def _whole_arguments(
    sharding: Sharding, module: PreTrainedModel, inputs: Inputs, unpadded: UnpaddedBatch, positions: Tensor | None
) -> Inputs:
    device = inputs[_tokens_name(inputs)].device
    arguments: Inputs = {} if positions is None else {"position_ids": positions.to(device)}
    # With no mask, the model reads borders from the positions, and measures chunks from each document's start.
    needs_mask = unpadded.padded or (len(unpadded.jumps) > 0 and unpadded.attends_across_jumps)
    if unpadded.packed:
        _check_packing(sharding, module, needs_mask)
    if needs_mask and inputs.get("attention_mask") is None:
        arguments["attention_mask"] = torch.ones(unpadded.shape, dtype=torch.int64, device=device)
    elif unpadded.packed and not needs_mask:
        arguments["attention_mask"] = None
    return arguments


def _with_whole_gradient(value: Any, sharding: Sharding) -> Any:
    if isinstance(value, Tensor) and value.requires_grad and sharding.group.size > 1:
        return _WholeGradient.apply(value, sharding.group, sharding.device)
    return value


class _WholeGradient(torch.autograd.Function):
    """For the caller's `inputs_embeds` or pixels. A rank has its share times `size`, so the mean is the whole."""

    @staticmethod
    def forward(ctx: Any, value: Tensor, group: Group, device: torch.device) -> Tensor:
        ctx.group, ctx.device = group, device
        return value.view_as(value)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return all_reduce(grad.to(ctx.device) / ctx.group.size, ctx.group).to(grad.device), None, None


def _tokens_name(inputs: Inputs) -> str:
    return "input_ids" if inputs.get("inputs_embeds") is None else "inputs_embeds"


def _check_ids(module: PreTrainedModel, ids: Tensor) -> None:
    """On all ranks. Otherwise the one that embeds a bad id would fail, and the others wait for it."""
    vocabulary = vocabulary_of(module.get_input_embeddings())
    for token in ids[(ids < 0) | (ids >= vocabulary)].unique().tolist():
        if token not in _special_tokens(module.config):  # some models never embed their placeholders
            raise SequenceParallelError(f"The token id {token} is not among the model's {vocabulary} embeddings.")


def _check_packing(sharding: Sharding, module: PreTrainedModel, masked: bool) -> None:
    if not accepts(module, "position_ids"):
        reason = "takes no position_ids, so packed documents would not start at position 0"
    elif masked and getattr(sharding.parts.decoder.config, "attention_chunk_size", None):
        reason = "measures its attention chunks from the row's start if there is padding, or a jump in the positions"
    else:
        return
    raise UnsupportedModelError(f"{type(module).__name__} {reason}. Give each document a row of its own.")


def _special_tokens(config: PreTrainedConfig) -> list[object]:
    return [value for key, value in vars(config).items() if key.endswith(("_token_id", "_token_index"))]


def _plain_token(config: PreTrainedConfig) -> int:
    """An id that stands for no image or video."""
    taken = _special_tokens(config)
    return next(token for token in range(len(taken) + 1) if token not in taken)
