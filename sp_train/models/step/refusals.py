"""What a forward refuses before it starts. Each check works on the whole batch, so it raises on all ranks or none."""

import torch

from sp_train.batch.media import holds_pixels
from sp_train.batch.unpadded import UnpaddedBatch
from sp_train.comm.agreement import disagreement
from sp_train.errors import BatchMismatchError, SequenceParallelError, UnsupportedModelError
from sp_train.models.families.peft_methods import refuse_inexact_methods
from sp_train.models.loss.logits import is_hooked
from sp_train.models.media.lockstep import require_same_towers, tower_owner
from sp_train.models.parts import output_layer, strategy_of
from sp_train.models.sharding import Inputs, Sharding, argument_names


def require_agreement(sharding: Sharding, inputs: Inputs) -> None:
    """One small collective, which compares the ranks' batches and modes."""
    model = sharding.parts.model
    entries = {name: value for name, value in inputs.items() if value is not None} | {
        "attn_implementation": strategy_of(model),
        "train()": model.training,
        "no_grad()": torch.is_grad_enabled(),
        "hooks on the output layer": is_hooked(output_layer(model)),
        "hooks or patches on the backbone": sharding.changes.around_backbone,
        "hooks or patches in a tower": sharding.changes.in_tower,
    }
    if difference := disagreement(entries, sharding.group):
        raise BatchMismatchError(
            f"Every rank of a group must be handed the same whole batch, but {difference}. Shard the data over "
            "groups and not ranks, as sp_train.group_sampler does, and seed any augmentation by group."
        )


def refuse_unsupported(sharding: Sharding, inputs: Inputs, unpadded: UnpaddedBatch) -> None:
    model, adapter = sharding.parts.model, sharding.adapter
    if strategy_of(model) is None:
        raise SequenceParallelError('A parallelized model must keep an "sp_" attention name. Load it anew instead.')
    if inputs.get("output_attentions", getattr(model.config, "output_attentions", False)):
        raise SequenceParallelError("output_attentions cannot be had: no rank ever holds the attention weights.")
    if any(inputs.get(name) is not None for name in ("cache", "past_key_values")):
        raise SequenceParallelError("A parallelized model takes no cache of yours. Call model.generate instead.")
    for name in adapter.refused_inputs:
        if inputs.get(name) is not None and inputs[name] is not False:
            raise UnsupportedModelError(
                f"{type(model).__name__} has not been shown to be exact with {name}. Leave it out, or say how to "
                f'shard the model with sp_train.register_adapter("{model.config.model_type}", ...).'
            )
    refuse_inexact_methods(model)
    takes_media = any(holds_pixels(name) and name not in adapter.refused_inputs for name in argument_names(type(model)))
    if takes_media and adapter.media is None:
        require_same_towers(tower_owner(sharding.parts), inputs, sharding.group)
    if unpadded.packed and not adapter.packing:
        raise UnsupportedModelError(
            f"{type(model).__name__} does not give packed documents what each would get alone. "
            "Give each document a row of its own."
        )
