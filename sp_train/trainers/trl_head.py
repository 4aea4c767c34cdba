"""TRL replaces a model's forward by one that calls the backbone and measures the labels itself, by chunks.

Left alone it would be exact, on whole-length hidden states and on every rank. Here it is handed just this rank's share
of the labelled tokens, as if they were the batch, and its per-token results are put back in place.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from torch import Tensor, nn

from sp_train.batch.unpadded import IGNORED
from sp_train.models.context import LabelledTokens, activate
from sp_train.models.forward import context_for
from sp_train.models.loss.language_model import label_count, share_labels
from sp_train.models.sharding import Sharding

WHOLE_LENGTH_OPTIONS = ("support_ids", "score_ids")


def run_fused_head(sharding: Sharding, model: nn.Module, forward: Callable[..., Any], inputs: dict[str, Any]) -> Any:
    if not inputs.get("fused_lm_head") or any(inputs.get(name) is not None for name in WHOLE_LENGTH_OPTIONS):
        return forward(**inputs)
    sharding.notice_changes()
    if sharding.changes.around_backbone:  # a user's code may read the states
        return forward(**inputs)
    context = context_for(sharding, model, inputs)
    targets = context.partition.unpadded.targets(inputs)
    shares, count = share_labels(context, targets), label_count(inputs, targets)
    own = shares.targets if len(shares.targets) else shares.targets.new_zeros(1)  # for the dummy token
    with activate(replace(context, output=LabelledTokens(shares))):
        outputs = forward(**inputs | {"shift_labels": own[None], "num_items_in_batch": count})
    columns = slice(None if inputs.get("shift_labels") is not None else -1)

    def in_place(values: Tensor) -> Tensor:
        movable = values[0] if values.is_floating_point() else values[0].int()
        return shares.collect(movable)[:, columns].to(values.dtype)

    per_token = {name: values for name, values in outputs.items() if values.ndim > 1 and name != "label_mask"}
    whole = {name: in_place(values) for name, values in per_token.items()}
    # What is left of TRL's loss without this rank's tokens is the router's term.
    loss = outputs.loss + outputs.log_probs.sum() / count - whole["log_probs"].sum() / count
    labelled = (targets != IGNORED)[:, columns].to(loss.device)
    return type(outputs)(**{**outputs, **whole, "loss": loss, "label_mask": labelled})
