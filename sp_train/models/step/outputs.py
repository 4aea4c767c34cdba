"""From what the backbone's own forward returns on this rank to what its caller asked for."""

from torch import Tensor
from transformers.utils import ModelOutput

from sp_train.batch.partition import Partition, with_dummy_token, without_dummy_token
from sp_train.comm.routing import route
from sp_train.layout.rows import Rows
from sp_train.models.context import ForwardContext, LabelledTokens, LastColumns, LocalEmbedding, Training

TOWER_OUTPUTS = ("image_outputs", "video_outputs", "audio_outputs")


def backbone_outputs(context: ForwardContext, outputs: ModelOutput) -> ModelOutput:
    partition, wanted = context.partition, context.output
    outputs["last_hidden_state"] = _last_states(context, outputs["last_hidden_state"])
    if outputs.get("hidden_states"):
        outputs["hidden_states"] = tuple(None if x is None else _whole(x, partition) for x in outputs["hidden_states"])
    if outputs.get("router_logits") and not (isinstance(wanted, LabelledTokens) and wanted.local_routing):
        gathered = (partition.gather(logits.reshape(len(partition.rows), -1)) for logits in outputs["router_logits"])
        outputs["router_logits"] = tuple(logits.flatten(0, 1) for logits in gathered)  # [tokens, experts] a layer
    if context.sharding.adapter.media:  # the towers' outputs are this rank's only
        return type(outputs)(**{key: value for key, value in outputs.items() if key not in TOWER_OUTPUTS})
    return outputs


def decoder_outputs(context: ForwardContext, outputs: ModelOutput) -> ModelOutput:
    """Of the language model inside a multimodal backbone. A user's hook on it is handed whole states."""
    watched = context.sharding.changes.around_backbone and isinstance(context.mode, Training)
    if watched and isinstance(context.embedding, LocalEmbedding):
        outputs["last_hidden_state"] = context.partition.gather(outputs["last_hidden_state"][0])
    return outputs


def _last_states(context: ForwardContext, states: Tensor) -> Tensor:
    partition, wanted = context.partition, context.output
    local = isinstance(context.embedding, LocalEmbedding)  # otherwise the last layer has gathered them
    if isinstance(wanted, LastColumns) and local:
        return partition.gather_last(states[0], wanted.count)
    if not isinstance(wanted, LabelledTokens):
        return _whole(states, partition)
    positions, group = wanted.shares.positions, partition.group
    if local:
        share = route(without_dummy_token(states, len(partition.own)), partition.placement.owned, positions, group)
    else:
        share = Rows(partition.flat_index[positions[group.rank]]).take(states.flatten(0, 1))
    return with_dummy_token(share)[None]


def _whole(states: Tensor, partition: Partition) -> Tensor:
    """`[batch, tokens, ...]` with zeros for padding, from this rank's states or from whole ones."""
    unpadded = partition.unpadded
    if states.shape[:2] == (1, len(partition.rows)):
        return partition.gather(states[0])
    if not unpadded.padded:
        return states
    return states * unpadded.real.to(states.device).view(*unpadded.shape, *[1] * (states.ndim - 2))
