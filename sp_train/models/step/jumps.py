"""What the plain model makes of `position_ids` that do not rise by one, as in PoSE or position interpolation.

transformers takes each such jump for a document's border, but only if it is shown the positions, and has neither a
mask nor a cache by then. That depends on the family, its configuration and the call, so the model is asked.
"""

from contextlib import suppress
from typing import NoReturn

import torch
from transformers import PreTrainedModel

from sp_train.batch.partition import Partition
from sp_train.models.context import Decoding, ForwardContext, MaskFunction, activate
from sp_train.models.sharding import Inputs, Sharding


class _StopForward(Exception):
    """Ends the forward before its first layer."""


def _stop(*_: object) -> NoReturn:
    raise _StopForward


def attends_across_jumps(sharding: Sharding, module: PreTrainedModel, inputs: Inputs) -> bool:
    """Runs the backbone on two tokens with a jump between them, as far as its first mask."""
    if inputs.get("attention_mask") is not None:
        return True
    parts, given = sharding.parts, inputs["position_ids"]
    backbone = module if module is parts.decoder else parts.backbone
    answers = []

    def note(context: ForwardContext, sees: MaskFunction, first_key: int, device: torch.device) -> NoReturn:
        zero = torch.zeros(1, dtype=torch.int64, device=device)
        answers.append(bool(sees(zero, zero[0], zero + 1, zero)))
        _stop()

    embeds = torch.zeros(1, 2, sharding.embedding_width, dtype=parts.decoder.dtype, device=given.device)
    positions = given.new_tensor([0, 2]).expand(*given.shape[:-2], 1, 2)
    context = ForwardContext(sharding, Partition.undivided(1, 2), Decoding(note))
    # A model with an indexer asks for no mask at all.
    with suppress(_StopForward), activate(context), parts.layers[0].register_forward_pre_hook(_stop, prepend=True):
        backbone.forward(inputs_embeds=embeds, position_ids=positions, use_cache=inputs.get("use_cache"))
    return all(answers)
