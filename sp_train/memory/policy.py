"""What each decoder layer keeps for backward, and where. The layers' hooks and the planner both read it here."""

from collections.abc import Sequence
from dataclasses import dataclass

from sp_train.memory.tiles import tile_tokens
from sp_train.settings import Settings

# Layers may be tiled by default once a token attends to this many keys for each unit of the model's width. The
# repeated projections are then under 3% of a layer's FLOPs, at Llama's proportions.
KEYS_PER_WIDTH = 16
# Tiles cost launches, and their small chunks of heads leave multiprocessors idle. So memory must be short too.
ACTIVATIONS_SHARE = 1 / 3  # of a device. The model's states are taken to need the rest
WHOLE_LAYER = 20  # hidden states that the backward of an untiled layer holds, at Llama's proportions
LARGEST_TILE = 4  # times the usual one


def memory_is_short(states: float, layers: int, device_memory: float) -> bool:
    """Whether untiled layers would crowd a device, where a rank's hidden states are so many bytes.

    Each layer keeps its input and attention's output. A `device_memory` of 0, as on a CPU, is always short.
    """
    return states * (2 * layers + WHOLE_LAYER) > ACTIVATIONS_SHARE * device_memory


def layer_tile_tokens(own_tokens: float, hidden: int, mlp: int, device_type: str) -> int:
    """The tokens in a tile of a layer or its MLP. Six tensors of the MLP's width are alive in a gated MLP's backward.

    Each tile costs an accelerator hundreds of launches. So there, the tiles of a long sequence grow until one holds
    as much as two of the rank's hidden states, which is less than attention's backward holds anyway.
    """
    usual = tile_tokens(6 * mlp, device_type)
    grown = min(int(2 * own_tokens * hidden / (6 * mlp)), LARGEST_TILE * usual)
    return usual if device_type == "cpu" else max(usual, grown)


@dataclass(frozen=True)
class LayerPolicy:
    recompute: bool  # False: it keeps all of its activations, and is neither checkpointed nor tiled
    keep_attention: bool  # these two matter only in a layer that is checkpointed
    offload: bool


def layer_policies(settings: Settings, layer_types: Sequence[str]) -> list[LayerPolicy]:
    """One for each layer. `layer_types` has transformers' names, such as "full_attention".

    The last layers keep their activations, since backward frees those first. The first are offloaded, since theirs
    are needed last. Attention is kept where it costs most to run again.
    """
    layers = range(len(layer_types))
    recomputed = layers[: max(len(layers) - settings.keep_activations, 0)]
    by_cost = sorted(recomputed, key=lambda layer: (layer_types[layer] != "full_attention", -layer))
    attending = [layer for layer in by_cost if layer_types[layer] != "linear_attention"]
    keeping = recomputed if settings.keep_attention is True else attending[: settings.keep_attention]
    offloaded = recomputed if settings.offload_activations is True else recomputed[: settings.offload_activations]
    return [LayerPolicy(layer in recomputed, layer in keeping, layer in offloaded) for layer in layers]
