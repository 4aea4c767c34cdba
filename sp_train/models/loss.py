"""The language model's forward when it is given labels: a tiled loss on the labelled tokens, shared evenly."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers.loss.loss_utils import ForCausalLMLoss

from sp_train.batch.unpadded import IGNORED
from sp_train.comm.collectives import all_reduce
from sp_train.errors import SequenceParallelError
from sp_train.integrations.patching import shadowed
from sp_train.layout.placement import Placement
from sp_train.memory.tiles import tile_tokens, tiled, tiled_sum
from sp_train.models.context import ForwardContext
from sp_train.models.experts import balances_experts, with_local_routing
from sp_train.models.layers import tiles_freely
from sp_train.models.logits import DeferredLogits, deferring, is_hooked, vocabulary_of
from sp_train.models.sharding import Sharding, accepts

# (fp32 logits [tokens, vocabulary], their targets [tokens]) -> a value, or a row of values, for each token
Measure = Callable[[Tensor, Tensor], Tensor]

_measure: ContextVar[Measure | None] = ContextVar("sp_train_measure", default=None)


def measure_tokens(model: nn.Module, batch: Mapping[str, Any], measure: Measure) -> Tensor:
    """`[batch, tokens, ...]` on every rank: `measure` at each position that predicts a label, and 0 elsewhere.

    It goes through `model(...)`, and its result comes back as the logits, so that DDP, FSDP and ZeRO all see it.
    """
    token = _measure.set(measure)
    try:
        return model(**{**batch, "return_dict": True}).logits
    finally:
        _measure.reset(token)


@contextmanager
def keeping_logits(sharding: Sharding) -> Iterator[None]:
    with shadowed(sharding, "settings", replace(sharding.settings, keep_logits=True)):
        yield


def run_language_model(sharding: Sharding, model: Any, forward: Callable[..., Any], inputs: dict[str, Any]) -> Any:
    if inputs.get("fused_lm_head"):  # the forward inside is TRL's, which measures the labels itself: see trl.py
        return forward(**inputs)
    with sharding.context(inputs) as context:
        keep_logits = inputs.pop("keep_logits", sharding.settings.keep_logits)
        if inputs.get("labels") is None and inputs.get("shift_labels") is None:
            if (
                inputs.get("use_cache") and context.cached_mask is None
            ):  # a decoding loop would lose its context unawares
                raise SequenceParallelError("use_cache=True gives no cache here. Decode with model.generate instead.")
            context.last_columns = _last_columns(model, inputs)
            return forward(**inputs)
        targets, measure = context.partition.unpadded.targets(inputs), _measure.get()
        as_tuple = inputs.get("return_dict", model.config.return_dict) not in (True, None)

        device = (inputs["labels"] if inputs.get("shift_labels") is None else inputs["shift_labels"]).device
        count = label_count(inputs, targets)
        inputs = inputs | {"return_dict": True, "labels": _unshifted(targets).to(device)}
        inputs.pop("ignore_index", None)

        tileable = sharding.adapter.tiled_loss and not is_hooked(model.get_output_embeddings())
        if not tileable or (not measure and (keep_logits or model.loss_function is not ForCausalLMLoss)):
            outputs = _with_whole_logits(model, forward, inputs, targets.to(device), count, measure)
            if not keep_logits and not measure:
                outputs = _with_logits(outputs, None)
        else:
            outputs = _with_tiles(sharding, context, forward, inputs, targets, count, measure)
        return outputs.to_tuple() if as_tuple else outputs


def label_count(inputs: Mapping[str, Any], targets: Tensor) -> Tensor:
    """What the summed loss is divided by. Never 0: a batch with no labels has no loss."""
    given = inputs.get("num_items_in_batch")
    count = torch.as_tensor((targets != IGNORED).sum() if given is None else given)
    return torch.where(count > 0, count, 1)


def share_labels(sharding: Sharding, context: ForwardContext, targets: Tensor) -> Tensor:
    """Has the backbone deal the labelled tokens' states out evenly. Returns the targets of this rank's."""
    # Checked on all ranks. Otherwise the one that is dealt a bad label would fail, and the others wait for it.
    vocabulary = vocabulary_of(sharding.parts.model.get_output_embeddings())
    if len(bad := targets[(targets != IGNORED) & ((targets < 0) | (targets >= vocabulary))]):
        raise SequenceParallelError(f"The label {int(bad[0])} is neither {IGNORED} nor one of the {vocabulary} ids.")
    partition, targets = context.partition, targets.flatten()[context.partition.unpadded.flat_index]
    # In the order in which the ranks hold them, so that only a rank's surplus moves.
    held = torch.cat(partition.placement.owned)
    context.wanted = Placement(held[targets[held] != IGNORED].tensor_split(partition.group.size))
    return targets[context.wanted.owned[partition.group.rank]]


def _last_columns(model: Any, inputs: dict[str, Any]) -> int:
    """How many of each row's last states the model reads, or 0 for all."""
    keep = inputs.get("logits_to_keep") if accepts(model, "logits_to_keep") else None
    all_states = inputs.get("output_hidden_states", model.config.output_hidden_states)
    return keep if isinstance(keep, int) and keep > 0 and not all_states else 0


def _with_tiles(
    sharding: Sharding,
    context: ForwardContext,
    forward: Callable[..., Any],
    inputs: dict[str, Any],
    targets: Tensor,
    count: Tensor,
    measure: Measure | None,
) -> Any:
    """The model's own forward runs on, so whatever it adds to the loss, such as a router's term, is added."""
    model, partition = sharding.parts.model, context.partition
    head, mine = model.get_output_embeddings(), share_labels(sharding, context, targets)
    measured = []

    def loss_function(logits: Tensor, *_: Any, **__: Any) -> Tensor:
        values = _measure_tiles(sharding, head, logits, mine, measure or _cross_entropy)
        if measure:
            measured.append(values)
            return values.new_zeros(())
        return all_reduce(values.sum(), partition.group) / count.to(values.device)

    inputs.pop("logits_to_keep", None)
    if sharding.adapter.lean and balances_experts(model, inputs):
        forward = partial(with_local_routing, context, forward)
    with deferring(model, head), shadowed(model, "_loss_function", loss_function):
        outputs = forward(**inputs)
    assert context.wanted is not None
    return _with_logits(outputs, partition.collect(measured[0], context.wanted) if measure else None)


def _measure_tiles(sharding: Sharding, head: nn.Module, logits: Tensor, targets: Tensor, measure: Measure) -> Tensor:
    if not isinstance(logits, DeferredLogits):  # the model has used the output layer's weight, and not the layer
        return measure(_at_least_fp32(logits.flatten(0, -2)[: len(targets)]), targets.to(logits.device))
    hidden, finish, project = logits.hidden, logits.finish, head.forward
    # A rank with no labels measures its filler, since ZeRO waits for a gradient of the weights from every rank.
    padded = (targets if len(targets) else targets.new_zeros(1)).to(hidden.device, non_blocking=True)

    def measure_tile(tile: Tensor, rows: slice) -> Tensor:
        return measure(_at_least_fp32(finish(project(tile[None])).flatten(0, -2)), padded[rows])

    def forward(hidden: Tensor) -> Tensor:
        tokens = sharding.settings.tile_tokens or tile_tokens(vocabulary_of(head), hidden.device.type)
        if not tiles_freely(head):
            return measure_tile(hidden.squeeze(0), slice(None))
        run = tiled_sum if measure is _cross_entropy and head.training else tiled  # the loss needs only the sum
        return run(measure_tile, hidden.squeeze(0), head.parameters(), tokens)

    with shadowed(head, "forward", forward), sharding.independent_dropout(head):
        return head(hidden)[: len(targets)]


def _with_whole_logits(
    model: Any,
    forward: Callable[..., Any],
    inputs: dict[str, Any],
    targets: Tensor,
    count: Tensor,
    measure: Measure | None,
) -> Any:
    """Every rank computes every logit, and the model's own loss."""
    if measure:
        outputs = forward(**{name: value for name, value in inputs.items() if not name.endswith("labels")})
        labelled = targets != IGNORED
        values = measure(_at_least_fp32(outputs.logits[labelled]), targets[labelled])
        return _with_logits(outputs, values.new_zeros(*targets.shape, *values.shape[1:]).index_put((labelled,), values))

    own = model.loss_function
    exact = {"shift_labels": targets, "num_items_in_batch": count} if own is ForCausalLMLoss else {}
    with shadowed(model, "_loss_function", lambda *args, **kwargs: own(*args, **kwargs | exact)):
        return forward(**inputs)


def _with_logits(outputs: Any, logits: Tensor | None) -> Any:
    # Setting a field of a ModelOutput to None would leave its old entry in the mapping.
    return type(outputs)(**{**outputs, "logits": logits})


def _cross_entropy(logits: Tensor, targets: Tensor) -> Tensor:
    return nn.functional.cross_entropy(logits.float(), targets, reduction="none")  # as transformers does, also in fp64


def _at_least_fp32(logits: Tensor) -> Tensor:
    return logits.to(torch.promote_types(logits.dtype, torch.float32))


def _unshifted(targets: Tensor) -> Tensor:
    return nn.functional.pad(targets[:, :-1], (1, 0), value=IGNORED)
