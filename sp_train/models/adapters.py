"""What sp_train needs to know about a family of models, beyond what it can see."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol

from torch import Tensor, nn

from sp_train.batch.partition import Partition
from sp_train.batch.unpadded import UnpaddedBatch


class Media(Protocol):
    """Divides a family's images and videos among the group."""

    @property
    def host_keys(self) -> tuple[str, ...]:
        """The batch's pixel tensors, which may stay on the host."""

    def prepare(self, backbone: nn.Module) -> None:
        """Hooks the towers. It is called again whenever the model has been changed."""

    def localize(self, backbone: nn.Module, inputs: Mapping[str, Any], partition: Partition) -> dict[str, Any]:
        """The backbone's arguments to replace, so that its own code merges just this rank's features."""

    def identities(self, backbone: nn.Module, inputs: Mapping[str, Any], unpadded: UnpaddedBatch) -> Tensor:
        """`[real tokens]`, int64, alike on all ranks. Placeholders have equal ones only if they get equal features."""


@dataclass(frozen=True, kw_only=True)
class Adapter:
    """By default the model embeds the whole batch, which is sharded at the first layer and gathered after the last."""

    # The backbone treats each token alone outside attention, given its position. So it can be handed a rank's own.
    lean: bool = False
    # The model passes its output layer's result, changed only element by element, to `self.loss_function`.
    tiled_loss: bool = True
    # The model counts positions by `position_ids`, so documents that share a row get what each would get alone.
    packing: bool = True
    # The model's arguments that would not be sharded exactly, such as "pixel_values". Passing one is an error.
    refused_inputs: tuple[str, ...] = ()
    # `(backbone, its arguments, the unpadded batch) -> position_ids` for the whole batch, or None for the usual ones.
    positions: Callable[[nn.Module, Mapping[str, Any], UnpaddedBatch], Tensor | None] | None = None
    media: Media | None = None
    # Shown to give a token the same states whatever follows it, so that rows which begin alike can share them.
    shares_prefixes: bool = False
    # Shown to give the same result when a layer's forward runs on tiles of tokens, twice on each. See tiled_layer.py.
    tiled_layers: bool = False
    # By class name, the layers that mix tokens outside attention, and the function that shards one in place.
    mixers: Mapping[str, Callable[[nn.Module], None]] = field(default_factory=dict)


_registered: dict[str, Adapter] = {}


def register_adapter(model_type: str, adapter: Adapter) -> None:
    """Says how to shard models whose `config.model_type` is this, in place of what sp_train knows or would check."""
    _registered[model_type] = adapter


def registered_adapter(model_type: str) -> Adapter | None:
    return _registered.get(model_type)
