"""The floating-point operations that a step needs. Recomputation is not among them."""

from collections.abc import Iterable

from sp_train.planning.shape import ModelShape


def model_flops(
    shape: ModelShape,
    lengths: Iterable[int],
    media_tokens: float = 0,
    trains_weights: bool = True,
    trains_tower: bool = True,
) -> float:
    """Of forward and backward on causal documents of these `lengths`, of which `media_tokens` come from the tower.

    It counts matrix products with weights, and the language model's attention. Frozen weights need no gradient.
    """
    passes = 3 if trains_weights else 2
    total = tower_flops(shape, media_tokens) * (3 if trains_tower else 1)
    for length in lengths:
        total += passes * 2 * shape.active_parameters * length
        for attention, layers in shape.attentions.items():
            reach = min(attention.window or length, length)
            if indexer := attention.indexer:  # it scores all earlier keys, and has no backward
                reach = min(reach, indexer.budget)
                total += layers * indexer.heads * indexer.dim * length**2 / indexer.pool
            pairs = reach * length - reach * (reach - 1) // 2
            total += 3 * 2 * layers * pairs * attention.heads * (attention.dim + attention.value_dim)
    return total


def tower_flops(shape: ModelShape, media_tokens: float) -> float:
    """Of its forward."""
    return 2 * shape.tower.parameters * shape.tower.patches * media_tokens if shape.tower else 0
