"""One step of a parallelized model, from top to bottom. Every rank of a group is handed the same whole batch.

    run_language_model                  wraps the model's forward
      begin                             the ranks agree, drop padding, fold shared prefixes and place the tokens
      LabelShares                       the labelled tokens are shared evenly
      the model's own forward
        run_backbone                    wraps the backbone's forward
          backbone_inputs               this rank's ids, positions and image features
          the backbone's own forward
            masks.sharded_mask          the model's mask function becomes a plan, once for all layers
            the layers                  [1, this rank's tokens, hidden], checkpointed and tiled by recomputation.py
              attention.sharded_attention    the ranks exchange queries, keys and values; mixers do likewise
          backbone_outputs              states go to the ranks that measure their labels, or to all
        loss_by_tiles                   in place of the output layer and the loss function
      the whole batch's loss, on every rank

Backward needs no code here: each collective's backward is its adjoint.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from torch import Tensor
from transformers import PreTrainedModel

from sp_train.batch.unpadded import UnpaddedBatch, unpad
from sp_train.errors import SequenceParallelError
from sp_train.models.context import (
    AllTokens,
    Decoding,
    ForwardContext,
    LabelledTokens,
    LastColumns,
    Prefill,
    Training,
    activate,
    active_context,
)
from sp_train.models.hooks.tiling import tiles_layers, tiling_the_ends
from sp_train.models.loss import language_model as loss
from sp_train.models.loss.router import balances_experts
from sp_train.models.sharding import Inputs, Sharding, accepts
from sp_train.models.step import refusals
from sp_train.models.step.inputs import backbone_inputs, with_own_deepstack
from sp_train.models.step.jumps import attends_across_jumps
from sp_train.models.step.outputs import backbone_outputs
from sp_train.models.step.placing import place_tokens
from sp_train.models.step.prefixes import shared_prefixes
from sp_train.profiling import stage


def run_language_model(sharding: Sharding, model: PreTrainedModel, forward: Callable[..., Any], inputs: Inputs) -> Any:
    """Ids and labels in, the loss out. `forward` is the model's own."""
    if inputs.get("fused_lm_head"):  # TRL's forward measures the labels itself: see trainers/trl_head.py
        return forward(**inputs)
    context = context_for(sharding, model, inputs)
    keep_logits = inputs.pop("keep_logits", sharding.settings.keep_logits)
    measure: loss.Measure | None = inputs.pop(loss.MEASURE, None)  # from `token_logprobs`, in place of the loss

    if inputs.get("labels") is None and inputs.get("shift_labels") is None:
        if inputs.get("use_cache") and isinstance(context.mode, Training):  # a decoding loop would lose its past
            raise SequenceParallelError("use_cache=True gives no cache here. Decode with model.generate instead.")
        with activate(replace(context, output=_states_read(context, model, inputs))):
            return forward(**inputs)

    targets = context.partition.unpadded.targets(inputs)
    if loss.needs_whole_logits(sharding, keep_logits, measure):
        with activate(context):
            outputs = loss.loss_on_whole_logits(model, forward, inputs, targets, measure, keep_logits)
    else:
        local_routing = sharding.adapter.lean and balances_experts(model, inputs)
        labelled = LabelledTokens(loss.share_labels(context, targets), local_routing)
        with activate(replace(context, output=labelled)):
            outputs = loss.loss_by_tiles(sharding, labelled, forward, inputs, targets, measure)
    return _as_asked(outputs, model, inputs)


def run_backbone(sharding: Sharding, module: PreTrainedModel, forward: Callable[..., Any], inputs: Inputs) -> Any:
    """Ids and pixels in, hidden states out. `module` is the backbone, or the language model inside it."""
    context = context_for(sharding, module, inputs)
    if context.embedding or isinstance(context.mode, Decoding):  # sharded by the backbone around it, or not at all
        return forward(**with_own_deepstack(context, inputs))

    with sharding.independent_dropout(module):
        with activate(context):
            arguments, embedding = backbone_inputs(context, module, inputs)
        context = replace(context, embedding=embedding, keywords=frozenset(arguments))
        with activate(context), tiling_the_ends(context):
            outputs = forward(**arguments)
    return _as_asked(backbone_outputs(context, outputs), module, inputs)


def context_for(sharding: Sharding, module: PreTrainedModel, inputs: Inputs) -> ForwardContext:
    """The context in force, or a new one if the user has called this very `module`."""
    context = active_context()
    return context if context is not None and context.sharding is sharding else begin(sharding, module, inputs)


def begin(sharding: Sharding, module: PreTrainedModel, inputs: Inputs) -> ForwardContext:
    with stage("plan"):
        unpadded = read_batch(sharding, inputs)
        if len(unpadded.jumps):
            unpadded = replace(unpadded, attends_across_jumps=attends_across_jumps(sharding, module, inputs))
        tree = shared_prefixes(sharding, module, inputs, unpadded)
        tiled = tiles_layers(sharding, unpadded)
        return ForwardContext(sharding, place_tokens(sharding, unpadded, tree, tiled), tiled=tiled)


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
