"""Runs a token-wise function by tiles, so that only one tile's wide intermediate values ever exist."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from sp_train.compat.torch import backward_keeps_graph
from sp_train.memory.gradient_sums import GradientSums
from sp_train.memory.randomness import RandomState
from sp_train.memory.replay import Detaching, ModuleState, OutsideTensors, first_order_only

Rowwise = Callable[[Tensor, slice], Tensor]  # (a tile, the rows that it came from) -> a result for each row
RowwiseMany = Callable[[Sequence[Tensor], slice], Sequence[Tensor]]  # likewise, from several tensors to several

# Values in a tile's widest tensor: enough to keep an accelerator's matrix units busy, or to sit near a CPU's cache.
ACCELERATOR_TILE = 2**28
CPU_TILE = 3 * 2**20
FEWEST_TOKENS = 96  # below this, adding up the weights' gradients costs as much as computing them


def tile_tokens(width: int, device_type: str) -> int:
    return max((CPU_TILE if device_type == "cpu" else ACCELERATOR_TILE) // width, FEWEST_TOKENS)


def tiled(
    function: Rowwise,
    x: Tensor,
    parameters: Iterable[Tensor],
    tokens: int,
    module: nn.Module | None = None,
    foreign: bool = False,
) -> Tensor:
    """`function(x[rows], rows)` for each tile of at most `tokens` rows, end to end. Backward recomputes each tile.

    `parameters` are all that `function` uses, unless it runs `foreign` code, which is watched for any others. Each gets
    one gradient, summed over the tiles in fp32, since ZeRO reduces a gradient as soon as it arrives. Backward finds
    the `module` that `function` runs as it is now.
    """
    if len(x) <= tokens:
        return function(holding_gradients(x, parameters), slice(0, len(x)))
    return tiled_many(lambda tiles, rows: [function(tiles[0], rows)], [x], parameters, tokens, module, foreign)[0]


def tiled_many(
    function: RowwiseMany,
    inputs: Sequence[Tensor],
    parameters: Iterable[Tensor],
    tokens: int | list[slice],
    module: nn.Module | None = None,
    foreign: bool = False,
) -> Sequence[Tensor]:
    """`tiled`, for a function of several tensors with equally many rows. It recomputes even a single tile.

    `tokens` may also be the tiles themselves.
    """
    tiles = split_into_tiles(inputs[0], tokens) if isinstance(tokens, int) else tokens
    trained, device = _trained(parameters), inputs[0].device
    if not torch.is_grad_enabled() or not (_trained(inputs) or trained or foreign):
        return _by_tiles(function, inputs, tiles)
    saved = _Save.apply(torch.empty(0, device=device, requires_grad=True), *inputs)
    autocast = device.type, torch.get_autocast_dtype(device.type), torch.is_autocast_enabled(device.type)
    random, state, outside = RandomState(device), ModuleState(module), OutsideTensors(trained)
    detached = [x.detach() for x in inputs]
    with torch.no_grad(), outside if foreign else nullcontext():
        results = _by_tiles(function, detached, tiles)
    run = _Run(
        function, tiles, [*trained, *outside.found], outside.found, None if foreign else module, random, state, autocast
    )
    return _Tiled.apply(run, results, saved, *inputs, *_in_turn(run.parameters))


def tiled_sum(
    function: Rowwise,
    x: Tensor,
    parameters: Iterable[Tensor],
    tokens: int,
    module: nn.Module | None = None,
    foreign: bool = False,
) -> Tensor:
    """The sum of `tiled`'s values, as `[1]`. A sum's gradient is known but for one factor, so nothing is recomputed:
    each tile takes its gradients in forward, and backward scales them.
    """
    kind, trained = x.device.type, _trained(parameters)
    dtype = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else x.dtype
    # In fp16, gradients stay in range only under the loss scale, which forward does not know.
    in_forward = torch.is_grad_enabled() and (x.requires_grad or trained) and dtype != torch.float16 and not foreign
    if len(x) <= tokens or not in_forward:
        return tiled(function, x, trained, tokens, module, foreign).sum()[None]
    return _TiledSum.apply(x, function, split_into_tiles(x, tokens), trained, module, *_in_turn(trained))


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
    return even_tiles(len(x), -(-len(x) // tokens))


def even_tiles(rows: int, count: int) -> list[slice]:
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
    @first_order_only  # since another rank may have tiles here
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


@dataclass(frozen=True)
class _Run:
    """All that backward needs to repeat a tiled forward. The graph keeps it, so it holds no hidden states."""

    function: RowwiseMany
    tiles: list[slice]
    parameters: list[Tensor]
    outside: list[Tensor]  # those of the parameters that foreign code has brought in
    linear_layers: nn.Module | None  # None with foreign code, which might take gradients of its own through them
    random: RandomState
    state: ModuleState
    autocast: tuple[str, torch.dtype, bool]


class _Tiled(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, run: _Run, results: tuple[Tensor, ...], saved: Tensor, *tensors: Tensor
    ) -> tuple[Tensor, ...]:
        ctx.saver, ctx.run = saved.grad_fn, run
        ctx.wanted = [x.requires_grad for x in tensors[: len(tensors) - len(run.parameters)]]
        ctx.set_materialize_grads(False)
        return results

    @staticmethod
    @first_order_only
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        run: _Run = ctx.run
        inputs = ctx.saver.saved_tensors
        dinputs = [torch.empty_like(x) if wanted else None for x, wanted in zip(inputs, ctx.wanted, strict=True)]
        detaching = Detaching(x for x in run.outside if not x.is_leaf)
        sums = GradientSums([detaching.leaves.get(x, x) for x in run.parameters], run.linear_layers)

        def backward_tile(rows: slice) -> None:
            tiles = [x[rows].detach().requires_grad_(wanted) for x, wanted in zip(inputs, ctx.wanted, strict=True)]
            with torch.enable_grad(), torch.autocast(*run.autocast), detaching if detaching.leaves else nullcontext():
                results = run.function(tiles, rows)
            pairs = zip(results, grads, strict=True)
            used = [(y, grad[rows]) for y, grad in pairs if grad is not None and y.requires_grad]
            terms = iter(sums.add([y for y, _ in used], [dy for _, dy in used], _trained(tiles)))
            for dx in dinputs:
                if dx is not None:
                    dx[rows] = 0 if (term := next(terms)) is None else term

        with run.random.replayed(), run.state.restored(), sums.collecting():
            for rows in run.tiles:
                backward_tile(rows)
        return None, None, None, *dinputs, *sums.totals


class _TiledSum(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        function: Rowwise,
        tiles: list[slice],
        parameters: list[Tensor],
        module: nn.Module | None,
        *_: Any,
    ) -> Tensor:
        dx, values, sums = torch.empty_like(x), [], GradientSums(parameters, module)
        with sums.collecting():
            for rows in tiles:
                tile = x[rows].detach().requires_grad_()
                with torch.enable_grad():
                    result = function(tile, rows).sum()
                with torch.autocast(x.device.type, enabled=False):
                    (dx[rows],) = sums.add([result], [torch.ones_like(result)], [tile])  # type: ignore[assignment]
                values.append(result.detach())
        ctx.save_for_backward(dx, *sums.totals)
        ctx.dtypes = [parameter.dtype for parameter in (x, *parameters)]
        return torch.stack(values).sum()[None]

    @staticmethod
    @first_order_only
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        def scaled(saved: Tensor, dtype: torch.dtype) -> Tensor:
            in_place = saved.dtype == dtype and not backward_keeps_graph()
            # `grad` is `[1]`, and not a scalar, so that the product is in fp32 and the factor is not rounded.
            factor = grad if saved.ndim else grad[0]
            return torch.mul(saved, factor, out=saved if in_place else torch.empty_like(saved, dtype=dtype))

        pairs = zip(ctx.saved_tensors, ctx.dtypes, strict=True)
        dx, *totals = (None if saved is None else scaled(saved, dtype) for saved, dtype in pairs)
        return dx, None, None, None, None, *totals
