"""The loss of a language model: by tiles on this rank's share of the labels, or else on whole logits."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.loss.loss_utils import ForCausalLMLoss
from transformers.utils import ModelOutput

from sp_train.batch.labels import LabelShares
from sp_train.batch.unpadded import IGNORED
from sp_train.comm.collectives import all_reduce
from sp_train.compat.patching import shadowed
from sp_train.compat.transformers import using_loss_function
from sp_train.compat.zero import gathers_once, with_watched_input
from sp_train.errors import SequenceParallelError
from sp_train.memory.cross_entropy import cross_entropy
from sp_train.memory.tiles import tile_tokens, tiled, tiled_sum
from sp_train.models.context import ForwardContext, LabelledTokens
from sp_train.models.loss.logits import DeferredLogits, deferring, is_hooked, vocabulary_of
from sp_train.models.loss.router import with_local_routing
from sp_train.models.sharding import Inputs, Sharding
from sp_train.profiling import stage

# (fp32 logits [tokens, vocabulary], their targets [tokens]) -> a value, or a row of values, for each token
Measure = Callable[[Tensor, Tensor], Tensor]
# A model that is handed a `Measure` under this name returns its values as `.logits`: `[batch, tokens, ...]`, with 0
# where nothing is predicted. It goes through `model(...)` like that so that DDP, FSDP and ZeRO all see it.
MEASURE = "sp_train_measure"
SMOOTHING = "label_smoothing"  # an argument of the model's forward, as torch's cross-entropy takes it


def needs_whole_logits(sharding: Sharding, keep_logits: bool, measure: Measure | None) -> bool:
    model = sharding.parts.model
    if not sharding.adapter.tiled_loss or is_hooked(model.get_output_embeddings()):
        return True
    return measure is None and (keep_logits or model.loss_function is not ForCausalLMLoss)


def label_count(inputs: Inputs, targets: Tensor) -> Tensor:
    """What the summed loss is divided by. Never 0: a batch with no labels has no loss."""
    given = inputs.get("num_items_in_batch")
    count = torch.as_tensor((targets != IGNORED).sum() if given is None else given)
    return torch.where(count > 0, count, 1)


def share_labels(context: ForwardContext, targets: Tensor) -> LabelShares:
    # Checked on all ranks. Otherwise the one that is given a bad label would fail, and the others wait for it.
    vocabulary = vocabulary_of(context.sharding.parts.model.get_output_embeddings())
    if len(bad := targets[(targets != IGNORED) & ((targets < 0) | (targets >= vocabulary))]):
        raise SequenceParallelError(f"The label {int(bad[0])} is neither {IGNORED} nor one of the {vocabulary} ids.")
    return LabelShares.of(context.partition, targets)


def loss_by_tiles(
    sharding: Sharding,
    labelled: LabelledTokens,
    forward: Callable[..., ModelOutput],
    inputs: Inputs,
    targets: Tensor,
    measure: Measure | None,
) -> ModelOutput:
    """The model's own forward runs on, so whatever it adds to the loss, such as a router's term, is added."""
    model, shares, count = sharding.parts.model, labelled.shares, label_count(inputs, targets)
    head, measured, smoothing = model.get_output_embeddings(), [], inputs.pop(SMOOTHING, 0.0)

    def loss_function(logits: Tensor, *_: Any, **__: Any) -> Tensor:
        with stage("loss"):
            values = _measure_tiles(sharding, head, logits, shares, measure, smoothing)
            if measure:
                measured.append(shares.collect(values))
                return values.new_zeros(())
            return all_reduce(values.sum(), sharding.group) / count.to(values.device)

    inputs = _with_labels(inputs, targets)
    inputs.pop("logits_to_keep", None)
    if labelled.local_routing:
        forward = partial(with_local_routing, shares.partition, forward)
    with deferring(model, head), using_loss_function(model, loss_function):
        return _with_logits(forward(**inputs), measured[0] if measure else None)


def loss_on_whole_logits(
    model: PreTrainedModel,
    forward: Callable[..., ModelOutput],
    inputs: Inputs,
    targets: Tensor,
    measure: Measure | None,
    keep_logits: bool,
) -> ModelOutput:
    """Every rank computes every logit, and the model's own loss."""
    smoothing = inputs.pop(SMOOTHING, 0.0)
    own, count, arguments = model.loss_function, label_count(inputs, targets), _with_labels(inputs, targets)
    targets = targets.to(arguments["labels"].device)
    if measure:
        outputs = forward(**{name: value for name, value in arguments.items() if not name.endswith("labels")})
        labelled = targets != IGNORED
        values = measure(_at_least_fp32(outputs.logits[labelled]), targets[labelled])
        return _with_logits(outputs, values.new_zeros(*targets.shape, *values.shape[1:]).index_put((labelled,), values))

    def standard(logits: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        if smoothing:
            labelled = targets != IGNORED
            return cross_entropy(logits[labelled], targets[labelled], smoothing).sum() / count.to(logits.device)
        return own(logits, *args, **kwargs | {"shift_labels": targets, "num_items_in_batch": count})

    loss_function: Callable[..., Tensor]
    if smoothing:
        loss_function = standard
    elif own is not ForCausalLMLoss and inputs.get("labels") is not None:
        given, shifted = inputs["labels"], arguments["labels"]
        arguments = inputs | {"return_dict": True}
        loss_function = partial(_users_loss, own, given, torch.where(_lost(given, shifted), IGNORED, given))
    else:
        loss_function = standard if own is ForCausalLMLoss else own
    with using_loss_function(model, loss_function):
        outputs = forward(**arguments)
    return outputs if keep_logits else _with_logits(outputs, None)


def _lost(given: Tensor, kept: Tensor) -> Tensor:
    """The labels that would be predicted from padding, or from the document before."""
    return nn.functional.pad(((kept == IGNORED) & (given >= 0))[:, 1:], (1, 0))


def _users_loss(
    own: Callable[..., Tensor], given: Tensor, safe: Tensor, logits: Tensor, labels: Tensor, *args: Any, **kwargs: Any
) -> Tensor:
    """A loss that shifts must not see the `given` labels that `safe` lacks, and one that does not shift must.

    It shifts if the last column's logits play no part, which is tried only in a batch where it matters.
    """
    if labels.shape == given.shape and not torch.equal(given, safe) and "shift_labels" not in kwargs:
        with torch.inference_mode(False), torch.enable_grad():
            trial = logits.detach().clone().requires_grad_()
            (gradient,) = torch.autograd.grad(own(trial, torch.zeros_like(given), *args, **kwargs).sum(), trial)
        labels = labels if gradient[:, -1].any() else safe
    return own(logits, labels, *args, **kwargs)


def _measure_tiles(
    sharding: Sharding, head: nn.Module, logits: Tensor, shares: LabelShares, measure: Measure | None, smoothing: float
) -> Tensor:
    """`measure` for each of this rank's entries. With none, values that add up to this rank's part of the loss."""
    entries, device = len(shares.targets), logits.device
    # A rank with no labels measures its dummy token, since ZeRO waits for a gradient of the weights from every rank.
    targets, weights = (
        (values if entries else values.new_zeros(1)).to(device, non_blocking=True)
        for values in (shares.targets, shares.weights)
    )

    def measure_rows(logits: Tensor, rows: slice) -> Tensor:
        if measure:
            return measure(_at_least_fp32(logits), targets[rows])
        # In fp32, as transformers takes it, also for an fp64 model.
        return cross_entropy(logits, targets[rows], smoothing) * weights[rows]

    if not isinstance(logits, DeferredLogits):  # the model has used the output layer's weight, and not the layer
        return measure_rows(logits.flatten(0, -2), slice(None))[:entries]
    finish, project = logits.finish, head.forward

    def measure_tile(tile: Tensor, rows: slice) -> Tensor:
        return measure_rows(finish(project(tile[None])).flatten(0, -2), rows)

    def forward(hidden: Tensor) -> Tensor:
        if not gathers_once(head):
            return measure_tile(hidden.squeeze(0), slice(None))
        tokens = sharding.settings.tile_tokens or tile_tokens(vocabulary_of(head), device.type)
        run = tiled_sum if measure is None and head.training else tiled
        return run(measure_tile, hidden.squeeze(0), head.parameters(), tokens)

    with shadowed(head, "forward", forward), sharding.independent_dropout(head):
        arguments, _ = with_watched_input(head, (logits.hidden,), {})
        return head(*arguments)[:entries]


def _with_labels(inputs: Inputs, targets: Tensor) -> Inputs:
    """The arguments, with `labels` that give just these `targets` when shifted."""
    device = inputs["labels" if inputs.get("shift_labels") is None else "shift_labels"].device
    labels = nn.functional.pad(targets[:, :-1], (1, 0), value=IGNORED).to(device)
    return {name: x for name, x in inputs.items() if name != "ignore_index"} | {"return_dict": True, "labels": labels}


def _with_logits(outputs: ModelOutput, logits: Tensor | None) -> ModelOutput:
    # Setting a field of a ModelOutput to None would leave its old entry in the mapping.
    return type(outputs)(**{**outputs, "logits": logits})


def _at_least_fp32(logits: Tensor) -> Tensor:
    return logits.to(torch.promote_types(logits.dtype, torch.float32))
