"""One step of a parallelized model, from top to bottom. Every rank of a group is handed the same whole batch.

    run_language_model                  wraps the model's forward
      notice_changes                    a model that its user has changed is admitted again: see changes.py
      begin                             the ranks agree, drop padding, fold shared prefixes and place the tokens
      LabelShares                       the labelled tokens are shared evenly
      the model's own forward
        run_backbone                    wraps the backbone's forward
          backbone_inputs               this rank's ids, positions and image features
          the backbone's own forward
            masks.sharded_mask          the model's mask function becomes a plan, once for all layers
            the layers                  on [1, this rank's tokens, hidden]
          probing                       a user's code in the layers is tried once, for whether it mixes tokens
          backbone_outputs              states go to the ranks that hold their labels, or to all
        loss_by_tiles                   in place of the output layer and the loss function
      the whole batch's loss, on every rank

Inside a layer, the files of hooks/ act in this order. The context reaches them inside the layer's mask.

    layers                              takes this rank's tokens, if the model has embedded the whole batch
    recomputation                       opens the checkpoint, and offloads what it keeps
      tiled_layer                       runs the layer's own forward on one tile at a time
        fusion                          norms, the rotary function and gated activations are compiled
        latent                          holds back the expansion of keys and values, so that latents travel
        attention                       the ranks exchange queries, keys and values; ../mixers/ do likewise
        tiling, experts                 the MLP runs by tiles if the layer does not; so do divided experts

No modelling code is copied, so a model's own forward is sometimes left by an exception that is no error. A tile leaves
its layer where it reaches attention, a mixer or divided experts (`_EndOfPass` in hooks/tiled_layer.py). A run on two
tokens ends at its first mask (`_StopForward` in step/jumps.py). Torch's checkpoint ends a recomputation likewise.
Whatever a hook sets up must therefore be undone by `with`.

Backward needs no code here: each collective's backward is its adjoint.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from torch import Tensor
from transformers import PreTrainedModel

from sp_train.batch.unpadded import UnpaddedBatch, unpad
from sp_train.compat.liger import without_fused_loss
from sp_train.errors import SequenceParallelError
from sp_train.models.context import (
    AllTokens,
    Decoding,
    ForwardContext,
    LabelledTokens,
    LastColumns,
    Prefill,
    activate,
    active_context,
)
from sp_train.models.hooks.experts import agree_on_tiles
from sp_train.models.hooks.gradient_hooks import warn_of_gradient_hooks
from sp_train.models.hooks.probing import probing
from sp_train.models.hooks.rotary import scales_by_length
from sp_train.models.hooks.tiling import may_tile_layers, tiles_layers, tiling_embedding_and_norm
from sp_train.models.loss import language_model as loss
from sp_train.models.loss.router import balances_experts, balancing_by_document
from sp_train.models.sharding import Inputs, Sharding, accepts
from sp_train.models.step import refusals
from sp_train.models.step.changed import run_changed_model
from sp_train.models.step.inputs import backbone_inputs, with_own_deepstack
from sp_train.models.step.jumps import attends_across_jumps
from sp_train.models.step.outputs import backbone_outputs, decoder_outputs
from sp_train.models.step.placing import place_tokens
from sp_train.models.step.prefixes import shared_prefixes
from sp_train.profiling import stage


def run_language_model(sharding: Sharding, model: PreTrainedModel, forward: Callable[..., Any], inputs: Inputs) -> Any:
    """Ids and labels in, the loss out. `forward` is the model's own."""
    if inputs.get("fused_lm_head"):  # TRL's forward computes the per-token loss itself: see trainers/trl_head.py
        return forward(**inputs)
    options = loss.LossOptions.take(sharding, inputs)
    inputs = without_fused_loss(model, inputs)
    labelled = inputs.get("labels") is not None or inputs.get("shift_labels") is not None
    if not _is_running(sharding):  # `generate` has seen to all this, and has made a context
        if inputs.get("use_cache") and not labelled:  # a decoding loop would lose its past
            raise SequenceParallelError("use_cache=True gives no cache here. Decode with model.generate instead.")
        sharding.notice_changes()
        if sharding.changes.around_backbone:
            return run_changed_model(sharding, forward, inputs, options)

    context = context_for(sharding, model, inputs)
    if not labelled:
        with activate(replace(context, output=_states_read(context, model, inputs))):
            return forward(**inputs)

    targets = context.partition.unpadded.targets(inputs)
    if loss.needs_whole_logits(sharding, options):
        with activate(context), balancing_by_document(sharding, inputs, lambda: context):
            outputs = loss.loss_on_whole_logits(sharding, forward, inputs, targets, options)
    else:
        local_routing = sharding.embeds_own_tokens(inputs) and balances_experts(model, inputs)
        context = replace(context, output=LabelledTokens(loss.share_labels(context, targets), local_routing))
        with activate(context), balancing_by_document(sharding, inputs, lambda: context):
            outputs = loss.loss_by_tiles(context, forward, inputs, targets, options)
    return _as_asked(outputs, model, inputs)


def run_backbone(sharding: Sharding, module: PreTrainedModel, forward: Callable[..., Any], inputs: Inputs) -> Any:
    """Ids and pixels in, hidden states out. `module` is the backbone, or the language model inside it."""
    if not _is_running(sharding):
        sharding.notice_changes()
    context = context_for(sharding, module, inputs)
    if context.embedding or isinstance(context.mode, Decoding):  # sharded by the backbone around it, or not at all
        return decoder_outputs(context, forward(**with_own_deepstack(context, inputs)))
    if sharding.backbone_calls is not None:
        sharding.backbone_calls.append(context)

    with sharding.independent_dropout(module):
        with activate(context):
            arguments, embedding = backbone_inputs(context, module, inputs)
        context = replace(context, embedding=embedding, keywords=frozenset(arguments))
        with probing(context), activate(context), tiling_embedding_and_norm(context):
            outputs = forward(**arguments)
    return _as_asked(backbone_outputs(context, outputs), module, inputs)


def context_for(sharding: Sharding, module: PreTrainedModel, inputs: Inputs) -> ForwardContext:
    """The context in force, or a new one if the user has called this very `module`."""
    context = active_context()
    return context if context is not None and context.sharding is sharding else begin(sharding, module, inputs)


def _is_running(sharding: Sharding) -> bool:
    context = active_context()
    return context is not None and context.sharding is sharding


def begin(sharding: Sharding, module: PreTrainedModel, inputs: Inputs) -> ForwardContext:
    with stage("plan"):
        unpadded = read_batch(sharding, inputs)
        warn_of_gradient_hooks(sharding)
        if len(unpadded.jumps):
            unpadded = replace(unpadded, attends_across_jumps=attends_across_jumps(sharding, module, inputs))
        # A shared token could not be scaled by the length of each of its documents.
        apart = sharding.per_sample and scales_by_length(sharding)
        tree = None if apart else shared_prefixes(sharding, module, inputs, unpadded)
        tiled, expert_tiles = tiles_layers(sharding, unpadded), 0
        if sharding.changes.divided_experts and may_tile_layers(sharding):
            expert_tiles = agree_on_tiles(sharding, tiled, len(unpadded) / sharding.group.size)
            tiled = expert_tiles > 0
        return ForwardContext(
            sharding, place_tokens(sharding, unpadded, tree, tiled), tiled=tiled, expert_tiles=expert_tiles
        )


def read_batch(sharding: Sharding, inputs: Inputs) -> UnpaddedBatch:
    # First of all: once the ranks are known to agree, any later error is raised on all of them.
    refusals.require_agreement(sharding, inputs)
    unpadded = unpad(inputs)
    refusals.refuse_unsupported(sharding, inputs, unpadded)
    return unpadded


def _states_read(context: ForwardContext, model: PreTrainedModel, inputs: Inputs) -> AllTokens | LastColumns:
    keep: int | Tensor | None = inputs.get("logits_to_keep") if accepts(model, "logits_to_keep") else None
    if isinstance(context.mode, Prefill) and context.sharding.adapter.media:  # Qwen's Omni has no such argument
        keep = 1
    all_states = inputs.get("output_hidden_states", model.config.output_hidden_states)
    return LastColumns(keep) if isinstance(keep, int) and keep > 0 and not all_states else AllTokens()


def _as_asked(outputs: Any, module: PreTrainedModel, inputs: Inputs) -> Any:
    return outputs if inputs.get("return_dict", module.config.return_dict) in (True, None) else outputs.to_tuple()
