"""The loss of a language model: by tiles on this rank's share of the labels, or else on whole logits."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers.utils import ModelOutput

from sp_train.batch.labels import LabelShares
from sp_train.batch.unpadded import IGNORED
from sp_train.comm.collectives import all_reduce
from sp_train.compat.patching import shadowed
from sp_train.compat.transformers import has_standard_loss, using_loss_function
from sp_train.compat.zero import require_input_grad
from sp_train.errors import SequenceParallelError, UnsupportedModelError
from sp_train.memory.cross_entropy import cross_entropy
from sp_train.memory.tiles import tile_tokens, tiled, tiled_sum
from sp_train.models.context import ForwardContext, LabelledTokens
from sp_train.models.hooks.probing import probe_head
from sp_train.models.loss.logits import DeferredLogits, deferring, is_hooked, vocabulary_of
from sp_train.models.loss.router import with_local_routing
from sp_train.models.parts import output_layer
from sp_train.models.sharding import Inputs, Sharding, accepts
from sp_train.profiling import stage

# (fp32 logits [tokens, vocabulary], their targets [tokens]) -> a value, or a row of values, for each token
PerTokenFn = Callable[[Tensor, Tensor], Tensor]
# A model that is handed a `PerTokenFn` under this name returns its values as `.logits`: `[batch, tokens, ...]`, with 0
# where nothing is predicted. It goes through `model(...)` like that so that DDP, FSDP and ZeRO all see it.
PER_TOKEN_FN = "sp_train_per_token_fn"


@dataclass(frozen=True)
class LossOptions:
    """What the caller asks of the loss, by arguments that the model's own forward does not know."""

    keep_logits: bool
    smoothing: float  # as `label_smoothing` in torch's cross-entropy
    per_token: PerTokenFn | None  # from `token_logprobs`, in place of the loss

    @classmethod
    def take(cls, sharding: Sharding, inputs: Inputs) -> "LossOptions":
        """Takes those arguments out of `inputs`."""
        smoothing = 0.0 if accepts(sharding.parts.model, "label_smoothing") else inputs.pop("label_smoothing", 0.0)
        if not 0 <= smoothing <= 1:
            raise SequenceParallelError(f"label_smoothing={smoothing} must be between 0 and 1.")
        if smoothing and not sharding.adapter.tiled_loss:
            raise UnsupportedModelError(
                f"{type(sharding.parts.model).__name__} computes its loss itself, so label_smoothing would be ignored. "
                "Leave it out."
            )
        return cls(inputs.pop("keep_logits", sharding.settings.keep_logits), smoothing, inputs.pop(PER_TOKEN_FN, None))


def needs_whole_logits(sharding: Sharding, options: LossOptions) -> bool:
    model = sharding.parts.model
    if not sharding.adapter.tiled_loss or is_hooked(output_layer(model)):
        return True
    return options.per_token is None and (options.keep_logits or not (options.smoothing or has_standard_loss(model)))


def label_count(inputs: Inputs, targets: Tensor) -> Tensor:
    """What the summed loss is divided by. Never 0: a batch with no labels has no loss."""
    given = inputs.get("num_items_in_batch")
    count = torch.as_tensor((targets != IGNORED).sum() if given is None else given)
    return torch.where(count > 0, count, 1)


def share_labels(context: ForwardContext, targets: Tensor) -> LabelShares:
    # Checked on all ranks. Otherwise the one that is given a bad label would fail, and the others wait for it.
    vocabulary = vocabulary_of(output_layer(context.sharding.parts.model))
    if len(bad := targets[(targets != IGNORED) & ((targets < 0) | (targets >= vocabulary))]):
        raise SequenceParallelError(f"The label {int(bad[0])} is neither {IGNORED} nor one of the {vocabulary} ids.")
    return LabelShares.of(context.partition, targets)


def loss_by_tiles(
    context: ForwardContext, forward: Callable[..., ModelOutput], inputs: Inputs, targets: Tensor, options: LossOptions
) -> ModelOutput:
    """The model's own forward runs on, so whatever it adds to the loss, such as a router's term, is added."""
    model, labelled, count = context.sharding.parts.model, context.output, label_count(inputs, targets)
    assert isinstance(labelled, LabelledTokens)
    head, results = output_layer(model), []

    def loss_function(logits: Tensor, *_: Any, **__: Any) -> Tensor:
        if isinstance(logits, DeferredLogits):
            results.append(over_shares(context, labelled.shares, options, head, logits.hidden, logits.finish))
        else:  # the model has used the output layer's weight, and not the layer
            results.append(over_shares(context, labelled.shares, options, None, logits))
        return results[-1].new_zeros(()) if options.per_token else results[-1] / count.to(logits.device)

    inputs = with_labels(inputs, targets)
    inputs.pop("logits_to_keep", None)
    if labelled.local_routing:
        forward = partial(with_local_routing, context.partition, forward)
    with deferring(model, head, DeferredLogits.of), using_loss_function(model, loss_function):
        outputs = forward(**inputs)
    if not results:
        raise UnsupportedModelError(
            f"{type(model).__name__} never called its loss_function, so its loss is that of one rank's tokens. "
            "Register an Adapter with tiled_loss=False for it, or set keep_logits=True in sp_train.enable."
        )
    return with_logits(outputs, results[0] if options.per_token else None)


def over_shares(
    context: ForwardContext,
    shares: LabelShares,
    options: LossOptions,
    head: nn.Module | None,
    hidden: Tensor,
    finish: Callable[[Tensor], Tensor] = lambda logits: logits,
) -> Tensor:
    """The summed loss of the whole batch, or the per-token values as `[batch, tokens, ...]`.

    `hidden` has the states of this rank's share of the labels, or with no `head` their logits.
    """
    sharding, entries, device = context.sharding, len(shares.targets), hidden.device
    # A rank with no labels runs its dummy token, since ZeRO waits for a gradient of the weights from every rank.
    targets, weights = (
        (values if entries else values.new_zeros(1)).to(device, non_blocking=True)
        for values in (shares.targets, shares.weights)
    )

    def of_rows(logits: Tensor, rows: slice) -> Tensor:
        if options.per_token:
            return options.per_token(_at_least_fp32(logits.flatten(0, -2)), targets[rows])
        # In fp32, as transformers takes it, also for an fp64 model.
        return cross_entropy(logits.flatten(0, -2), targets[rows], options.smoothing) * weights[rows]

    def by_tiles(head: nn.Module, own: Callable[[Tensor], Tensor], hidden: Tensor) -> Tensor:
        """Stands in for the output layer's forward, so that an engine's hooks on the layer fire once."""
        probe_head(context, own, hidden)
        if not sharding.may_tile(head):
            return of_rows(finish(own(hidden)), slice(None))
        tokens = sharding.settings.tile_tokens or tile_tokens(vocabulary_of(head), device.type)
        run = tiled_sum if options.per_token is None and head.training else tiled
        with shadowed(head, "forward", own):
            return run(
                lambda tile, rows: of_rows(finish(head.forward(tile[None])), rows),
                hidden.squeeze(0),
                head.parameters(),
                tokens,
                head,
                foreign=head in sharding.changes.with_code,
            )

    with stage("loss"):
        if head is None:
            values = of_rows(hidden, slice(None))[:entries]
        else:
            with shadowed(head, "forward", partial(by_tiles, head, head.forward)), sharding.independent_dropout(head):
                values = head(*require_input_grad(head, (hidden,), {})[0])[:entries]
        return shares.collect(values) if options.per_token else all_reduce(values.sum(), sharding.group)


def loss_on_whole_logits(
    sharding: Sharding, forward: Callable[..., ModelOutput], inputs: Inputs, targets: Tensor, options: LossOptions
) -> ModelOutput:
    """Every rank computes every logit, and the model's own loss."""
    model, count, arguments = sharding.parts.model, label_count(inputs, targets), with_labels(inputs, targets)
    if options.per_token:
        outputs = forward(**{name: value for name, value in arguments.items() if not name.endswith("labels")})
        return with_logits(outputs, per_token_of_whole(outputs.logits, targets, options.per_token))

    loss_function = model.loss_function
    if options.smoothing or has_standard_loss(model):
        loss_function = partial(whole_loss, targets, count, options.smoothing)
    elif inputs.get("labels") is not None:
        arguments = inputs | {"return_dict": True}
        loss_function = partial(users_loss, loss_function, inputs["labels"], targets)
    with using_loss_function(model, loss_function):
        outputs = forward(**arguments)
    return outputs if options.keep_logits else with_logits(outputs, None)


def whole_loss(targets: Tensor, count: Tensor, smoothing: float, logits: Tensor, *_: Any, **__: Any) -> Tensor:
    rows, ids = logits.float().flatten(0, -2), targets.flatten().to(logits.device)
    total = nn.functional.cross_entropy(rows, ids, ignore_index=IGNORED, reduction="sum", label_smoothing=smoothing)
    return total / count.to(logits.device)


def per_token_of_whole(logits: Tensor, targets: Tensor, function: PerTokenFn) -> Tensor:
    targets = targets.to(logits.device)
    labelled = targets != IGNORED
    values = function(_at_least_fp32(logits[labelled]), targets[labelled])
    return values.new_zeros(*targets.shape, *values.shape[1:]).index_put((labelled,), values)


def users_loss(
    own: Callable[..., Tensor],
    given: Tensor,
    targets: Tensor,
    logits: Tensor,
    labels: Tensor,
    *args: Any,
    **kwargs: Any,
) -> Tensor:
    """Of the `given` labels, some would be predicted from padding or from the document before, and are no `targets`.

    A loss that shifts must not see those, and one that does not shift must. It shifts if the last column's logits play
    no part, which is tried only in a batch where it matters.
    """
    if kwargs.get("shift_labels") is None and labels.shape == given.shape:
        lost = nn.functional.pad((targets[:, :-1] == IGNORED).to(given.device) & (given[:, 1:] >= 0), (1, 0))
        if lost.any():
            with torch.inference_mode(False), torch.enable_grad():
                trial = logits.detach().clone().requires_grad_()
                (gradient,) = torch.autograd.grad(own(trial, torch.zeros_like(given), *args, **kwargs).sum(), trial)
            labels = labels if gradient[:, -1].any() else given.masked_fill(lost, IGNORED)
    return own(logits, labels, *args, **kwargs)


def with_labels(inputs: Inputs, targets: Tensor) -> Inputs:
    """The arguments, with `labels` that give just these `targets` when shifted."""
    device = inputs["labels" if inputs.get("shift_labels") is None else "shift_labels"].device
    labels = nn.functional.pad(targets[:, :-1], (1, 0), value=IGNORED).to(device)
    return {name: x for name, x in inputs.items() if name != "ignore_index"} | {"return_dict": True, "labels": labels}


def with_logits(outputs: ModelOutput, logits: Tensor | None) -> ModelOutput:
    # Setting a field of a ModelOutput to None would leave its old entry in the mapping.
    return type(outputs)(**{**outputs, "logits": logits})


def _at_least_fp32(logits: Tensor) -> Tensor:
    return logits.to(torch.promote_types(logits.dtype, torch.float32))
