"""The backbone's forward: a whole batch goes in, each rank runs its own tokens, and whole outputs come back.

The lean way hands the model's own code only this rank's ids, positions and image features. The general way lets it
embed the whole batch, and cuts where the layers begin (see layers.py).
"""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from sp_train.batch.unpadded import UnpaddedBatch
from sp_train.comm.routing import route
from sp_train.errors import SequenceParallelError, UnsupportedModelError
from sp_train.layout.rows import Rows
from sp_train.models.attention import with_dummy_token, without_dummy_token
from sp_train.models.context import ForwardContext, active_context
from sp_train.models.experts import WHOLE_MASK
from sp_train.models.logits import vocabulary_of
from sp_train.models.sharding import Sharding, accepts

# These describe the whole batch's documents, which the stream has taken in.
PACKING = ("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k", "seq_idx")
TOWER_OUTPUTS = ("image_outputs", "video_outputs")


def run_backbone(sharding: Sharding, module: Any, forward: Callable[..., Any], inputs: dict[str, Any]) -> Any:
    with sharding.context(inputs) as context:
        if context.entered or context.decoding:  # the decoder inside a backbone, or generation, has seen to everything
            return forward(**inputs)
        as_tuple = inputs.get("return_dict", module.config.return_dict) not in (True, None)
        if WHOLE_MASK in context.scratch:
            inputs = inputs | {"attention_mask": context.scratch[WHOLE_MASK]}
        context.entered, context.lean = True, sharding.adapter.lean
        with sharding.independent_dropout(module):
            outputs = forward(**_arguments(sharding, module, inputs, context))
        context.entered = False
        _restore(outputs, context)
        if sharding.adapter.media:  # they are this rank's only
            outputs = type(outputs)(**{key: value for key, value in outputs.items() if key not in TOWER_OUTPUTS})
        return outputs.to_tuple() if as_tuple else outputs


def _arguments(
    sharding: Sharding, module: nn.Module, inputs: dict[str, Any], context: ForwardContext
) -> dict[str, Any]:
    adapter, partition, unpadded = sharding.adapter, context.partition, context.partition.unpadded
    outermost = module is sharding.parts.backbone
    name = "input_ids" if inputs.get("inputs_embeds") is None else "inputs_embeds"
    device = inputs[name].device

    positions = adapter.positions(module, inputs, unpadded) if adapter.positions and outermost else None
    if positions is None:
        positions = inputs.get("position_ids")
    if positions is None and (context.lean or unpadded.packed):
        positions = unpadded.default_positions()

    arguments = {key: value for key, value in inputs.items() if key not in PACKING}
    arguments.update(use_cache=context.cached_mask is not None, return_dict=True)
    if not context.lean:
        if unpadded.packed:
            _check_packing(sharding, module, unpadded)
            if not unpadded.padded:  # the model then measures chunks and windows from each document's start
                arguments["attention_mask"] = None
        return arguments if positions is None else arguments | {"position_ids": positions.to(device)}

    assert positions is not None
    if name == "input_ids":
        _check_ids(module, inputs[name])
    context.scratch["last position"] = positions.max()
    arguments |= {
        name: partition.take(inputs[name]),
        "position_ids": partition.take(positions, positions.ndim - 2).to(device),
        # With no mask, transformers would read the jumps in this rank's positions as packing.
        "attention_mask": torch.ones(1, len(partition.rows), dtype=torch.bool, device=device),
    }
    if not len(partition.own):  # the filler must be no placeholder
        arguments[name] = arguments[name] * 0 + (_plain_token(module.config) if name == "input_ids" else 0)
    return arguments | adapter.media.localize(module, inputs, partition) if adapter.media and outermost else arguments


def _check_ids(module: Any, ids: Tensor) -> None:
    """On all ranks. Otherwise the one that embeds a bad id would fail, and the others wait for it."""
    vocabulary = vocabulary_of(module.get_input_embeddings())
    for token in ids[(ids < 0) | (ids >= vocabulary)].unique().tolist():
        if token not in _special_tokens(module.config):  # some models never embed their placeholders
            raise SequenceParallelError(f"The token id {token} is not among the model's {vocabulary} embeddings.")


def _special_tokens(config: Any) -> list[Any]:
    return [value for key, value in vars(config).items() if key.endswith(("_token_id", "_token_index"))]


def _check_packing(sharding: Sharding, module: nn.Module, unpadded: UnpaddedBatch) -> None:
    if not accepts(module, "position_ids"):
        reason = "takes no position_ids, so packed documents would not start at position 0"
    elif unpadded.padded and getattr(sharding.parts.decoder.config, "attention_chunk_size", None):
        reason = "measures its attention chunks from the row's start if there is padding as well"
    else:
        return
    raise UnsupportedModelError(f"{type(module).__name__} {reason}. Give each document a row of its own.")


def _plain_token(config: Any) -> int:
    """An id that stands for no image or video."""
    taken = _special_tokens(config)
    return next(token for token in range(len(taken) + 1) if token not in taken)


def _restore(outputs: Any, context: ForwardContext) -> None:
    partition, unpadded = context.partition, context.partition.unpadded

    def whole(states: Tensor | None) -> Tensor | None:
        if states is not None and states.shape[:2] == (1, len(partition.rows)):
            return partition.gather(states[0])
        if states is None or not unpadded.padded:
            return states
        return states * unpadded.real.to(states.device).view(*unpadded.shape, *[1] * (states.ndim - 2))

    last = outputs["last_hidden_state"]
    if columns := context.last_columns:
        outputs["last_hidden_state"] = partition.gather_last(last[0], columns) if context.lean else whole(last)
    elif context.wanted is None:
        outputs["last_hidden_state"] = whole(last)
    elif context.lean:
        share = route(
            without_dummy_token(last, len(partition.own)),
            partition.placement.owned,
            context.wanted.owned,
            partition.group,
        )
        outputs["last_hidden_state"] = with_dummy_token(share)[None]
    else:
        share = Rows(unpadded.flat_index[context.wanted.owned[partition.group.rank]]).take(last.flatten(0, 1))
        outputs["last_hidden_state"] = with_dummy_token(share)[None]

    if outputs.get("hidden_states"):
        outputs["hidden_states"] = tuple(whole(states) for states in outputs["hidden_states"])
    if outputs.get("router_logits") and WHOLE_MASK not in context.scratch:  # [tokens, experts] for each layer
        gathered = (partition.gather(logits.reshape(len(partition.rows), -1)) for logits in outputs["router_logits"])
        outputs["router_logits"] = tuple(logits.flatten(0, 1) for logits in gathered)


def hook_rotary(decoder: nn.Module) -> None:
    """Length-dependent rotary scaling goes by the highest position, so each rank adds the whole batch's to its own."""
    for module in decoder.modules():
        kinds = getattr(module, "rope_type", "")
        if any("dynamic" in kind or kind == "longrope" for kind in _values(kinds)):
            module.register_forward_pre_hook(_add_last_position, with_kwargs=True)
            module.register_forward_hook(_drop_last_position)


def _values(kinds: str | Mapping[str, str]) -> list[str]:
    return [kinds] if isinstance(kinds, str) else list(kinds.values())


def _add_last_position(module: nn.Module, args: tuple, kwargs: dict[str, Any]) -> tuple[tuple, dict[str, Any]] | None:
    if (context := active_context()) is None or not context.lean:
        return None

    def extended(positions: Tensor) -> Tensor:
        return torch.cat(
            [positions, context.scratch["last position"].to(positions).expand(*positions.shape[:-1], 1)], -1
        )

    if "position_ids" in kwargs:
        return args, kwargs | {"position_ids": extended(kwargs["position_ids"])}
    return (args[0], extended(args[1]), *args[2:]), kwargs


def _drop_last_position(module: nn.Module, args: tuple, tables: Any) -> Any:
    if (context := active_context()) is None or not context.lean:
        return None
    return tables[..., :-1, :] if isinstance(tables, Tensor) else tuple(table[..., :-1, :] for table in tables)
