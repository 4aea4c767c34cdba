"""Runs a token-wise function by tiles, so that only one tile's wide intermediate values ever exist."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from sp_train.compat.torch import backward_keeps_graph, without_gradient_hooks
from sp_train.memory.randomness import RandomState

Rowwise = Callable[[Tensor, slice], Tensor]  # (a tile, the rows that it came from) -> a result for each row
RowwiseMany = Callable[[Sequence[Tensor], slice], Sequence[Tensor]]  # likewise, from several tensors to several

# Values in a tile's widest tensor: enough to keep an accelerator's matrix units busy, or to sit near a CPU's cache.
ACCELERATOR_TILE = 2**28
CPU_TILE = 3 * 2**20
FEWEST_TOKENS = 96  # below this, adding up the weights' gradients costs as much as computing them


def tile_tokens(width: int, device_type: str) -> int:
    return max((CPU_TILE if device_type == "cpu" else ACCELERATOR_TILE) // width, FEWEST_TOKENS)


def tiled(function: Rowwise, x: Tensor, parameters: Iterable[Tensor], tokens: int) -> Tensor:
    """`function(x[rows], rows)` for each tile of at most `tokens` rows, end to end. Backward recomputes each tile.

    `parameters` are all that `function` uses. Each gets one gradient, summed over the tiles in fp32, since ZeRO
    reduces a gradient as soon as it arrives.
    """
    if len(x) <= tokens:
        return function(holding_gradients(x, parameters), slice(0, len(x)))
    return tiled_many(lambda tiles, rows: [function(tiles[0], rows)], [x], parameters, tokens)[0]


def tiled_many(
    function: RowwiseMany, inputs: Sequence[Tensor], parameters: Iterable[Tensor], tokens: int
) -> Sequence[Tensor]:
    """`tiled`, for a function of several tensors with equally many rows. It recomputes even a single tile."""
    tiles, trained = split_into_tiles(inputs[0], tokens), _trained(parameters)
    if not torch.is_grad_enabled() or not (_trained(inputs) or trained):
        return _by_tiles(function, inputs, tiles)
    saved = _Save.apply(torch.empty(0, device=inputs[0].device, requires_grad=True), *inputs)
    return _Tiled.apply(function, tiles, trained, saved, *inputs, *_in_turn(trained))


def tiled_sum(function: Rowwise, x: Tensor, parameters: Iterable[Tensor], tokens: int) -> Tensor:
    """The sum of `tiled`'s values, as `[1]`. A sum's gradient is known but for one factor, so nothing is recomputed:
    each tile takes its gradients in forward, and backward scales them.
    """
    kind, trained = x.device.type, _trained(parameters)
    dtype = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else x.dtype
    # In fp16, gradients stay in range only under the loss scale, which forward does not know.
    if len(x) <= tokens or dtype == torch.float16 or not torch.is_grad_enabled() or not (x.requires_grad or trained):
        return tiled(function, x, trained, tokens).sum()[None]
    return _TiledSum.apply(x, function, split_into_tiles(x, tokens), trained, *_in_turn(trained))


def holding_gradients(x: Tensor, parameters: Iterable[Tensor]) -> Tensor:
    """`x`, for work that is not tiled. The gradients of `parameters` then arrive as if it were: last, and in turn."""
    return _Together.apply(x, *_in_turn(_trained(parameters)))


def _trained(tensors: Iterable[Tensor]) -> list[Tensor]:
    return [tensor for tensor in tensors if tensor.requires_grad]


def _in_turn(parameters: list[Tensor]) -> list[Tensor]:
    """Aliases, through which gradients that are made together arrive in a fixed order. Autograd breaks ties by chance.

    One rank may need tiles where another does not, and ZeRO-2 lays out its buckets by order of arrival.
    """
    return [parameter.view_as(parameter) for parameter in parameters]


def split_into_tiles(x: Tensor, tokens: int) -> list[slice]:
    rows = len(x)
    count = -(-rows // tokens)
    return [slice(rows * tile // count, rows * (tile + 1) // count) for tile in range(count)]


def _by_tiles(function: RowwiseMany, inputs: Sequence[Tensor], tiles: list[slice]) -> tuple[Tensor, ...]:
    results: tuple[Tensor, ...] = ()
    for rows in tiles:
        parts = function([x[rows] for x in inputs], rows)
        results = results or tuple(part.new_empty(len(inputs[0]), *part.shape[1:]) for part in parts)
        for result, part in zip(results, parts, strict=True):
            result[rows] = part
    return results


class _Together(torch.autograd.Function):
    """Holds the parameters' gradients back until the input's is done, as a tiled run does."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, *parameters: Tensor) -> Tensor:
        return x.view_as(x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return grad, *[None] * (len(ctx.needs_input_grad) - 1)


class _Save(torch.autograd.Function):
    """Saves the inputs *before* the work. A checkpoint stops recomputing at its last saved tensor, so it skips that."""

    @staticmethod
    def forward(ctx: Any, anchor: Tensor, *inputs: Tensor) -> Tensor:
        ctx.save_for_backward(*inputs)
        ctx.set_materialize_grads(False)
        return anchor.clone()

    @staticmethod
    def backward(ctx: Any, _: Tensor | None) -> tuple[None, ...]:
        return (None,) * len(ctx.needs_input_grad)


class _Tiled(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, function: RowwiseMany, tiles: list[slice], parameters: list[Tensor], saved: Tensor, *tensors: Tensor
    ) -> tuple[Tensor, ...]:
        inputs, kind = tensors[: len(tensors) - len(parameters)], saved.device.type
        ctx.saver, ctx.function, ctx.tiles, ctx.parameters = saved.grad_fn, function, tiles, parameters
        ctx.wanted = [x.requires_grad for x in inputs]
        ctx.random = RandomState(saved.device)
        ctx.autocast = kind, torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind)
        ctx.set_materialize_grads(False)
        return _by_tiles(function, inputs, tiles)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        inputs = ctx.saver.saved_tensors
        dinputs = [torch.zeros_like(x) if wanted else None for x, wanted in zip(inputs, ctx.wanted, strict=True)]
        totals: list[Tensor | None] = [None] * len(ctx.parameters)

        def backward_tile(rows: slice) -> None:
            tiles = [x[rows].detach().requires_grad_(wanted) for x, wanted in zip(inputs, ctx.wanted, strict=True)]
            with torch.enable_grad(), torch.autocast(*ctx.autocast):
                results = ctx.function(tiles, rows)
            pairs = zip(results, grads, strict=True)
            if not (used := [(y, grad[rows]) for y, grad in pairs if grad is not None and y.requires_grad]):
                return
            outputs, doutputs = zip(*used, strict=True)
            terms = iter(torch.autograd.grad(outputs, (*_trained(tiles), *ctx.parameters), doutputs, allow_unused=True))
            for dx in dinputs:
                if dx is not None and (term := next(terms)) is not None:
                    dx[rows] = term
            totals[:] = [_add(total, term) for total, term in zip(totals, terms, strict=True)]

        with ctx.random.replayed(), without_gradient_hooks(ctx.parameters):
            for rows in ctx.tiles:
                backward_tile(rows)
        return None, None, None, None, *dinputs, *totals


class _TiledSum(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, function: Rowwise, tiles: list[slice], parameters: list[Tensor], *_: Any
    ) -> Tensor:
        dx, sums = torch.empty_like(x), []
        totals: list[Tensor | None] = [None] * len(parameters)
        for rows in tiles:
            tile = x[rows].detach().requires_grad_()
            with torch.enable_grad():
                result = function(tile, rows).sum()
            with torch.autocast(x.device.type, enabled=False), without_gradient_hooks(parameters):
                dx[rows], *terms = torch.autograd.grad(result, (tile, *parameters), allow_unused=True)
            totals = [_add(total, term) for total, term in zip(totals, terms, strict=True)]
            sums.append(result.detach())
            del terms
        ctx.save_for_backward(dx, *totals)
        return torch.stack(sums).sum()[None]

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        # `grad` is `[1]`, and not a scalar, so that the product is in fp32 and the factor is not rounded.
        scale = Tensor.mul if backward_keeps_graph() else Tensor.mul_
        dx, *totals = (None if saved is None else scale(saved, grad) for saved in ctx.saved_tensors)
        return dx, None, None, None, *totals


def _add(total: Tensor | None, term: Tensor | None) -> Tensor | None:
    if term is None:
        return total
    return term.to(torch.promote_types(term.dtype, torch.float32)) if total is None else total.add_(term)
