"""Runs a token-wise function by tiles, so that only one tile's wide intermediate values ever exist."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from sp_train.memory.randomness import RandomState

Rowwise = Callable[[Tensor, slice], Tensor]  # (a tile, the rows that it came from) -> a result for each row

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
    tiles, trained = _split(len(x), tokens), [parameter for parameter in parameters if parameter.requires_grad]
    if len(x) <= tokens:
        return function(_Together.apply(x, *_in_turn(trained)), slice(0, len(x)))
    if not torch.is_grad_enabled() or not (x.requires_grad or trained):
        return _by_tiles(function, x, tiles)
    saved = _Save.apply(x if x.requires_grad else x.detach().requires_grad_())
    return _Tiled.apply(saved, function, tiles, trained, *_in_turn(trained))


def tiled_sum(function: Rowwise, x: Tensor, parameters: Iterable[Tensor], tokens: int) -> Tensor:
    """The sum of `tiled`'s values, as `[1]`. A sum's gradient is known but for one factor, so nothing is recomputed:
    each tile takes its gradients in forward, and backward scales them.
    """
    kind, trained = x.device.type, [parameter for parameter in parameters if parameter.requires_grad]
    dtype = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else x.dtype
    # In fp16, gradients stay in range only under the loss scale, which forward does not know.
    if len(x) <= tokens or dtype == torch.float16 or not torch.is_grad_enabled() or not (x.requires_grad or trained):
        return tiled(function, x, trained, tokens).sum()[None]
    return _TiledSum.apply(x, function, _split(len(x), tokens), trained, *_in_turn(trained))


def _in_turn(parameters: list[Tensor]) -> list[Tensor]:
    """Aliases, through which gradients that are made together arrive in a fixed order. Autograd breaks ties by chance.

    One rank may need tiles where another does not, and ZeRO-2 lays out its buckets by order of arrival.
    """
    return [parameter.view_as(parameter) for parameter in parameters]


def _split(rows: int, tokens: int) -> list[slice]:
    count = -(-rows // tokens)
    return [slice(rows * tile // count, rows * (tile + 1) // count) for tile in range(count)]


def _by_tiles(function: Rowwise, x: Tensor, tiles: list[slice]) -> Tensor:
    first = function(x[tiles[0]], tiles[0])
    result = first.new_empty(len(x), *first.shape[1:])
    result[tiles[0]] = first
    for rows in tiles[1:]:
        result[rows] = function(x[rows], rows)
    return result


class _Together(torch.autograd.Function):
    """Holds the parameters' gradients back until the input's is done, as a tiled run does."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, *parameters: Tensor) -> Tensor:
        return x.view_as(x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return grad, *[None] * (len(ctx.needs_input_grad) - 1)


class _Save(torch.autograd.Function):
    """Saves the input *before* the work. A checkpoint stops recomputing at its last saved tensor, so it skips that."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        ctx.save_for_backward(x)
        return x.view_as(x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return grad


class _Tiled(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, function: Rowwise, tiles: list[slice], parameters: list[Tensor], *_: Any
    ) -> Tensor:
        kind = x.device.type
        ctx.saver, ctx.function, ctx.tiles, ctx.parameters = x.grad_fn, function, tiles, parameters
        ctx.random = RandomState(x.device)
        ctx.autocast = kind, torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind)
        return _by_tiles(function, x, tiles)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (x,) = ctx.saver.saved_tensors
        dx: list[Tensor] = []
        totals: list[Tensor | None] = [None] * len(ctx.parameters)
        with ctx.random.replayed():
            for rows in ctx.tiles:
                tile = x[rows].detach().requires_grad_()
                with torch.enable_grad(), torch.autocast(*ctx.autocast):
                    result = ctx.function(tile, rows)
                dtile, *terms = torch.autograd.grad(result, (tile, *ctx.parameters), grad[rows], allow_unused=True)
                totals = [_add(total, term) for total, term in zip(totals, terms, strict=True)]
                dx.append(dtile)
                del terms, result
        return torch.cat(dx), None, None, None, *totals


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
            with torch.autocast(x.device.type, enabled=False):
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
        scale = Tensor.mul if torch._C._autograd._get_current_graph_task_keep_graph() else Tensor.mul_
        dx, *totals = (None if saved is None else scale(saved, grad) for saved in ctx.saved_tensors)
        return dx, None, None, None, *totals


def _add(total: Tensor | None, term: Tensor | None) -> Tensor | None:
    if term is None:
        return total
    return term.to(torch.promote_types(term.dtype, torch.float32)) if total is None else total.add_(term)
