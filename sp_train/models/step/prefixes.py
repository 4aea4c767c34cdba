"""Decides whether a batch's rows may share their beginnings, and what has to be equal for that."""

import torch
from torch import Tensor
from transformers import PreTrainedModel

from sp_train.batch.media import has_media
from sp_train.batch.paths import padding_before
from sp_train.batch.prefixes import PrefixTree, find_tree, may_share
from sp_train.batch.unpadded import UnpaddedBatch
from sp_train.comm.groups import Group
from sp_train.models.adapters import Adapter, registered_adapter
from sp_train.models.families.tested import tested_adapter
from sp_train.models.mixers.layer import reads_left_padding
from sp_train.models.parts import find_parts
from sp_train.models.sharding import Inputs, Sharding
from sp_train.models.step.inputs import PACKING, whole_positions
from sp_train.settings import Settings

# Arguments that change no token's hidden state, or only through its position and its document.
_ACCOUNTED_FOR = {
    *PACKING,
    "attention_mask",
    "labels",
    "logits_to_keep",
    "num_items_in_batch",
    "position_ids",
    "shift_labels",
}


def shared_prefixes(
    sharding: Sharding, module: PreTrainedModel, inputs: Inputs, unpadded: UnpaddedBatch
) -> PrefixTree | None:
    """The batch's tree, or None where sharing would not be exact or would not pay."""
    ids = inputs.get("input_ids")
    if not sharding.settings.share_prefixes or ids is None:
        return None
    if len(unpadded.cu_seqlens) < 3 or not may_share(unpadded.pick(ids), unpadded.cu_seqlens):
        return None
    if why_not_shared(sharding) or inputs.get("is_causal") is False:
        return None
    if (features := token_features(sharding, module, inputs, unpadded)) is None:
        return None
    tree = find_tree(features, unpadded.cu_seqlens, _continues_media(inputs, unpadded))
    if tree:
        message = f"shared prefixes save {tree.saving:.0%} of a batch's {len(unpadded)} tokens"
        sharding.log_once(f"saving {tree.saving:.1f}", message)
    return tree


def why_not_shared(sharding: Sharding) -> str | None:
    """What keeps the model, in the mode that it is in, from sharing any batch's prefixes. None if nothing does."""
    adapter, config = sharding.adapter, sharding.parts.decoder.config
    if not sharding.settings.share_prefixes:
        return "share_prefixes is off"
    if not adapter.shares_prefixes or adapter.mixers:
        return "sharing has not been shown to be exact for this model"
    bidirectional = getattr(config, "use_bidirectional_attention", None) in (True, "all")
    if bidirectional or getattr(config, "is_causal", None) is False:
        return "attention sees later tokens"
    return "dropout is on" if sharding.drops_out(sharding.parts.backbone) else None


def why_model_cannot_share(model: PreTrainedModel, share_prefixes: bool = True) -> str | None:
    """`why_not_shared`, before the model is parallelized. A type that is yet to be checked is taken to pass."""
    config = model.config
    adapter = registered_adapter(config.model_type) or tested_adapter(config) or Adapter(shares_prefixes=True)
    parts, settings = find_parts(model), Settings(share_prefixes=share_prefixes)
    return why_not_shared(Sharding(parts, adapter, settings, Group(), lambda _: None, adapter, frozenset()))


def repeated_rows(sharding: Sharding, inputs: Inputs, unpadded: UnpaddedBatch, copies: int) -> Tensor:
    """For each row of a prompt, the first that is the same. Each run of `copies` rows is known to be."""
    rows, model = torch.arange(unpadded.shape[0]), sharding.parts.model
    if not sharding.settings.share_prefixes or sharding.drops_out(sharding.parts.backbone):
        return rows
    rows, ids = rows // copies * copies, inputs.get("input_ids")
    if ids is None or torch.equal(_first_equal(ids), rows):
        return rows
    features = token_features(sharding, model, inputs, unpadded)
    if features is None:
        return rows
    return _first_equal(unpadded.spread(torch.nn.functional.pad(features, (0, 1), value=1)))[rows]  # padding is all 0


def _first_equal(rows: Tensor) -> Tensor:
    firsts: dict[bytes, int] = {}
    return torch.tensor([firsts.setdefault(row.tobytes(), index) for index, row in enumerate(rows.cpu().numpy())])


def token_features(
    sharding: Sharding, module: PreTrainedModel, inputs: Inputs, unpadded: UnpaddedBatch
) -> Tensor | None:
    """`[real tokens, any]`: all that the model knows of each token. None if it is handed more than can be compared."""
    tensors = {name: x for name, x in inputs.items() if isinstance(x, Tensor) and name not in _ACCOUNTED_FOR}
    per_token = [x for x in tensors.values() if x.shape == unpadded.shape and not x.is_floating_point()]
    media = sharding.adapter.media if module is not sharding.parts.decoder else None
    if any(x.requires_grad for x in tensors.values()) or inputs.get("inputs_embeds") is not None:
        return None  # each row's gradient is its own
    if media is None and (len(per_token) < len(tensors) or has_media(inputs)):
        return None

    positions = whole_positions(sharding, module, inputs, unpadded)
    positions = unpadded.pick(unpadded.default_positions() if positions is None else positions)
    # A window is measured in columns, padding inside a document included.
    columns = unpadded.flat_index - unpadded.per_token(unpadded.flat_index[unpadded.cu_seqlens[:-1]])
    features = [*(unpadded.pick(x).long() for x in per_token), columns]
    features += positions.double().view(torch.int64).view(-1, len(unpadded))
    if any(map(reads_left_padding, sharding.mixers)):
        features.append(padding_before(unpadded, "left"))
    if media is not None:
        features.append(media.identities(sharding.parts.backbone, inputs, unpadded))
    return torch.stack(features, 1)


def _continues_media(inputs: Inputs, unpadded: UnpaddedBatch) -> Tensor | None:
    """Which tokens go on with the image before them. In some models, an image's tokens all see each other."""
    types = [x for name, x in inputs.items() if name.endswith("token_type_ids") and isinstance(x, Tensor)]
    types = [unpadded.pick(x) != 0 for x in types if x.shape == unpadded.shape]
    if not types:
        return None
    marked = torch.stack(types).any(0)
    return marked & marked.roll(1)
