"""The backbone's forward: a whole batch goes in, each rank runs its own tokens, and whole outputs come back.

The lean way hands the model's own code only this rank's ids, positions and image features. The general way lets it
embed the whole batch, and cuts where the layers begin (see layers.py).
"""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from sp_train.batch.unpadded import Stream
from sp_train.comm.routing import route
from sp_train.errors import SequenceParallelError, UnsupportedModelError
from sp_train.layout.rows import Rows
from sp_train.models.attention import with_filler, without_filler
from sp_train.models.context import Call, active_call
from sp_train.models.experts import WHOLE_MASK
from sp_train.models.logits import vocabulary_of
from sp_train.models.sharding import Sharding, accepts

# These describe the whole batch's documents, which the stream has taken in.
PACKING = ("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k", "seq_idx")
TOWER_OUTPUTS = ("image_outputs", "video_outputs")


def run_backbone(sharding: Sharding, module: Any, forward: Callable[..., Any], inputs: dict[str, Any]) -> Any:
    with sharding.call(inputs) as call:
        if call.entered or call.decoding:  # the decoder inside a backbone, or generation, has seen to everything
            return forward(**inputs)
        as_tuple = inputs.get("return_dict", module.config.return_dict) not in (True, None)
        if WHOLE_MASK in call.scratch:
            inputs = inputs | {"attention_mask": call.scratch[WHOLE_MASK]}
        call.entered, call.lean = True, sharding.adapter.lean
        with sharding.independent_dropout(module):
            outputs = forward(**_arguments(sharding, module, inputs, call))
        call.entered = False
        _restore(outputs, call)
        if sharding.adapter.media:  # they are this rank's only
            outputs = type(outputs)(**{key: value for key, value in outputs.items() if key not in TOWER_OUTPUTS})
        return outputs.to_tuple() if as_tuple else outputs


def _arguments(sharding: Sharding, module: nn.Module, inputs: dict[str, Any], call: Call) -> dict[str, Any]:
    adapter, cut, stream = sharding.adapter, call.cut, call.cut.stream
    outermost = module is sharding.anatomy.backbone
    name = "input_ids" if inputs.get("inputs_embeds") is None else "inputs_embeds"
    device = inputs[name].device

    positions = adapter.positions(module, inputs, stream) if adapter.positions and outermost else None
    if positions is None:
        positions = inputs.get("position_ids")
    if positions is None and (call.lean or stream.packed):
        positions = stream.default_positions()

    arguments = {key: value for key, value in inputs.items() if key not in PACKING}
    arguments.update(use_cache=call.cached_mask is not None, return_dict=True)
    if not call.lean:
        if stream.packed:
            _check_packing(sharding, module, stream)
            if not stream.padded:  # the model then measures chunks and windows from each document's start
                arguments["attention_mask"] = None
        return arguments if positions is None else arguments | {"position_ids": positions.to(device)}

    assert positions is not None
    if name == "input_ids":
        _check_ids(module, inputs[name])
    call.scratch["last position"] = positions.max()
    arguments |= {
        name: cut.take(inputs[name]),
        "position_ids": cut.take(positions, positions.ndim - 2).to(device),
        # With no mask, transformers would read the jumps in this rank's positions as packing.
        "attention_mask": torch.ones(1, len(cut.rows), dtype=torch.bool, device=device),
    }
    if not len(cut.own):  # the filler must be no placeholder
        arguments[name] = arguments[name] * 0 + (_plain_token(module.config) if name == "input_ids" else 0)
    return arguments | adapter.media.localize(module, inputs, cut) if adapter.media and outermost else arguments


def _check_ids(module: Any, ids: Tensor) -> None:
    """On all ranks. Otherwise the one that embeds a bad id would fail, and the others wait for it."""
    vocabulary = vocabulary_of(module.get_input_embeddings())
    for token in ids[(ids < 0) | (ids >= vocabulary)].unique().tolist():
        if token not in _special_tokens(module.config):  # some models never embed their placeholders
            raise SequenceParallelError(f"The token id {token} is not among the model's {vocabulary} embeddings.")


def _special_tokens(config: Any) -> list[Any]:
    return [value for key, value in vars(config).items() if key.endswith(("_token_id", "_token_index"))]


def _check_packing(sharding: Sharding, module: nn.Module, stream: Stream) -> None:
    if not accepts(module, "position_ids"):
        reason = "takes no position_ids, so packed documents would not start at position 0"
    elif stream.padded and getattr(sharding.anatomy.decoder.config, "attention_chunk_size", None):
        reason = "measures its attention chunks from the row's start if there is padding as well"
    else:
        return
    raise UnsupportedModelError(f"{type(module).__name__} {reason}. Give each document a row of its own.")


def _plain_token(config: Any) -> int:
    """An id that stands for no image or video."""
    taken = _special_tokens(config)
    return next(token for token in range(len(taken) + 1) if token not in taken)


def _restore(outputs: Any, call: Call) -> None:
    cut, stream = call.cut, call.cut.stream

    def whole(states: Tensor | None) -> Tensor | None:
        if states is not None and states.shape[:2] == (1, len(cut.rows)):
            return cut.gather(states[0])
        if states is None or not stream.padded:
            return states
        return states * stream.real.to(states.device).view(*stream.shape, *[1] * (states.ndim - 2))

    last = outputs["last_hidden_state"]
    if columns := call.last_columns:
        outputs["last_hidden_state"] = cut.gather_last(last[0], columns) if call.lean else whole(last)
    elif call.wanted is None:
        outputs["last_hidden_state"] = whole(last)
    elif call.lean:
        share = route(without_filler(last, len(cut.own)), cut.placement.owned, call.wanted.owned, cut.group)
        outputs["last_hidden_state"] = with_filler(share)[None]
    else:
        share = Rows(stream.slots[call.wanted.owned[cut.group.rank]]).take(last.flatten(0, 1))
        outputs["last_hidden_state"] = with_filler(share)[None]

    if outputs.get("hidden_states"):
        outputs["hidden_states"] = tuple(whole(states) for states in outputs["hidden_states"])
    if outputs.get("router_logits") and WHOLE_MASK not in call.scratch:  # [tokens, experts] for each layer
        gathered = (cut.gather(logits.reshape(len(cut.rows), -1)) for logits in outputs["router_logits"])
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
    if (call := active_call()) is None or not call.lean:
        return None

    def extended(positions: Tensor) -> Tensor:
        return torch.cat([positions, call.scratch["last position"].to(positions).expand(*positions.shape[:-1], 1)], -1)

    if "position_ids" in kwargs:
        return args, kwargs | {"position_ids": extended(kwargs["position_ids"])}
    return (args[0], extended(args[1]), *args[2:]), kwargs


def _drop_last_position(module: nn.Module, args: tuple, tables: Any) -> Any:
    if (call := active_call()) is None or not call.lean:
        return None
    return tables[..., :-1, :] if isinstance(tables, Tensor) else tuple(table[..., :-1, :] for table in tables)
