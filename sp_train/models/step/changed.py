"""The loss of a model whose forward is a user's: a subclass, a patch, or a hook on the backbone.

Such code may change the labels, the mask or the positions, call the backbone twice, and read its states. So nothing is
fixed from the outer call. Each call of the backbone places its own tokens and returns whole states, and each call of
the loss function takes its targets from its own arguments. The output layer and the loss still run by tiles.
"""

from collections.abc import Callable, Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any

from torch import Tensor

from sp_train.batch.partition import with_dummy_token
from sp_train.batch.unpadded import unpad
from sp_train.compat.patching import shadowed
from sp_train.compat.transformers import has_standard_loss, using_loss_function
from sp_train.layout.rows import Rows
from sp_train.models.context import ForwardContext
from sp_train.models.loss import language_model as loss
from sp_train.models.loss.lazy import LazyLogits
from sp_train.models.loss.logits import deferring
from sp_train.models.loss.router import balancing_by_document
from sp_train.models.parts import output_layer
from sp_train.models.sharding import Inputs, Sharding
from sp_train.models.step.refusals import require_agreement


def run_changed_model(
    sharding: Sharding, forward: Callable[..., Any], inputs: Inputs, options: loss.LossOptions
) -> Any:
    model, calls = sharding.parts.model, list[ForwardContext]()
    require_agreement(sharding, inputs)
    labelled = any(inputs.get(name) is not None for name in ("labels", "shift_labels"))
    arguments, head = dict(inputs), output_layer(model)
    if options.per_token:
        arguments = {name: value for name, value in inputs.items() if not name.endswith("labels")}
    elif labelled and not sharding.adapter.tiled_loss:  # the model has a loss of its own, which knows no documents
        arguments = loss.with_labels(inputs, unpad(inputs).targets(inputs))
    elif labelled and inputs.get("labels") is None:
        arguments["labels"] = inputs["shift_labels"]

    with ExitStack() as stack:
        stack.enter_context(shadowed(sharding, "backbone_calls", calls))
        if labelled and not loss.needs_whole_logits(sharding, options):
            stack.enter_context(deferring(model, head, LazyLogits.of))
        if labelled:
            stack.enter_context(balancing_by_document(sharding, inputs, lambda: calls[-1]))
        stand_in = partial(_loss_function, calls, options, model.loss_function, has_standard_loss(model))
        stack.enter_context(using_loss_function(model, stand_in))
        outputs = forward(**arguments)

    if options.per_token:
        targets = calls[-1].partition.unpadded.targets(inputs)
        return loss.with_logits(outputs, _per_token(calls[-1], outputs["logits"], targets, options))
    if labelled and not options.keep_logits and isinstance(outputs, Mapping) and "logits" in outputs:
        return loss.with_logits(outputs, None)
    return outputs


def _loss_function(
    calls: list[ForwardContext],
    options: loss.LossOptions,
    own: Callable[..., Tensor],
    is_standard: bool,
    logits: Tensor,
    labels: Any = None,
    *args: Any,
    **kwargs: Any,
) -> Tensor:
    """Padding and documents are those of the backbone's latest call, if the logits have its shape."""
    given = dict(zip(("vocab_size", "num_items_in_batch", "ignore_index", "shift_labels"), args, strict=False))
    given |= kwargs | {"labels": labels}
    named = given["labels" if given.get("shift_labels") is None else "shift_labels"]
    if not calls or named is None or not logits.shape[:-1] == named.shape == calls[-1].partition.unpadded.shape:
        return own(logits, labels, *args, **kwargs)
    context = calls[-1]
    require_agreement(context.sharding, {"labels": named})
    targets = context.partition.unpadded.targets(given)
    count = loss.label_count(given, targets)
    if not (is_standard or options.smoothing):
        return loss.users_loss(own, labels, targets, logits, labels, *args, **kwargs)
    if not _is_lazy(logits):
        return loss.whole_loss(targets, count, options.smoothing, logits)
    return _by_tiles(context, logits, targets, options) / count.to(logits.device)


def _per_token(context: ForwardContext, logits: Tensor, targets: Tensor, options: loss.LossOptions) -> Tensor:
    assert options.per_token is not None
    if _is_lazy(logits):
        return _by_tiles(context, logits, targets, options)
    return loss.per_token_of_whole(logits, targets, options.per_token)


def _is_lazy(logits: Tensor) -> bool:
    return isinstance(logits, LazyLogits) and logits.made is None


def _by_tiles(context: ForwardContext, logits: Any, targets: Tensor, options: loss.LossOptions) -> Tensor:
    """Every rank holds the whole states, and takes those of its share of the labels."""
    partition, shares = context.partition, loss.share_labels(context, targets)
    rows = Rows(partition.flat_index[shares.positions[partition.group.rank]])
    hidden = with_dummy_token(rows.take(logits.hidden.flatten(0, 1)))[None]
    return loss.over_shares(context, shares, options, logits.head, hidden, logits.finish)
