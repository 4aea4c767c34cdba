"""Makes PyTorch's `meta` device enough of an accelerator to run a training step, with no memory and no arithmetic.

Code reads ids, masks and grids back from the device, so what is computed from the host's values alone keeps its
values, in a copy on the host. Whatever depends on a weight has only a shape.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import pairwise
from types import SimpleNamespace
from typing import Any, ClassVar

import torch
from torch import Tensor

from sp_train.compat.patching import shadowed
from sp_train.kernels.fused import rehearsed_by
from sp_train.memory import tiles
from sp_train.planning.meters import new_among, tensors_in
from sp_train.planning.rehearsal.fused import run_as_one_kernel
from sp_train.planning.rehearsal.kernels import kernels_on_meta
from sp_train.planning.rehearsal.meter import SPECIAL_OPERATORS, Meter, name_of
from sp_train.planning.rehearsal.values import forget_values, has_values, keep_values, values_of, worth_keeping

aten = torch.ops.aten
META, HOST = torch.device("meta"), torch.device("cpu")


class NeedsValuesError(RuntimeError):
    """The code reads a value that depends on the weights."""


@contextmanager
def meta_accelerator(kernel: str = "cudnn", compiles: bool = False) -> Iterator[Meter]:
    """Inside, `meta` has autocast, a generator and this attention kernel. The meter counts what is done there.

    With `compiles`, per-token functions count as the kernels that `compile` makes of them.
    """
    meter = _MetaDevice()
    generator = SimpleNamespace(
        get_rng_state=lambda *_: torch.empty(0), set_rng_state=lambda *_: None, manual_seed=lambda _: None
    )
    with ExitStack() as stack:
        stack.enter_context(shadowed(torch, "meta", generator))
        for name in ("autocast", "is_autocast_enabled", "get_autocast_dtype"):
            stack.enter_context(shadowed(torch, name, partial(_as_on_the_host, getattr(torch, name))))
        for name in ("tensor", "as_tensor"):
            stack.enter_context(shadowed(torch, name, partial(_by_way_of_the_host, getattr(torch, name))))
        attention = partial(_fused_attention, torch.nn.functional.scaled_dot_product_attention)
        stack.enter_context(shadowed(torch.nn.functional, "scaled_dot_product_attention", attention))
        stack.enter_context(shadowed(tiles, "split_into_tiles", partial(_SampledTiles, meter)))
        stack.enter_context(kernels_on_meta(meter, kernel))
        if compiles:
            stack.enter_context(rehearsed_by(partial(run_as_one_kernel, meter)))
        yield stack.enter_context(meter)


class _SampledTiles:
    """From the second tile on, each does and holds what the one before did. So two are played, and all are counted."""

    def __init__(self, meter: Meter, x: Tensor, tokens: int) -> None:
        self.meter, self.rows, self.count = meter, len(x), -(-len(x) // tokens)

    def __iter__(self) -> Iterator[slice]:
        borders = [self.rows * tile // self.count for tile in range(max(self.count - 2, 0), self.count + 1)]
        for rows, times in zip(pairwise(borders), (1, self.count - 1), strict=False):
            with self.meter.repeated(times):
                yield slice(*rows)


def _as_on_the_host(original: Callable[..., Any], device_type: str = "cuda", *args: Any, **kwargs: Any) -> Any:
    return original("cpu" if device_type == "meta" else device_type, *args, **kwargs)


def _by_way_of_the_host(original: Callable[..., Tensor], data: Any, *args: Any, **kwargs: Any) -> Tensor:
    """`torch.tensor(data, device="meta")` drops the data before the dispatcher sees it."""
    if not isinstance(data, Tensor) and torch.device(kwargs.get("device") or HOST) == META:
        return original(data, *args, **kwargs | {"device": HOST}).to(META)
    return original(data, *args, **kwargs)


def _fused_attention(original: Callable[..., Tensor], query: Tensor, key: Tensor, value: Tensor, **kwargs: Any) -> Any:
    """On `meta`, PyTorch would pick the kernel that holds all scores."""
    if not query.is_meta or torch.overrides.has_torch_function((query, key, value)):
        return original(query, key, value, **kwargs)
    return aten._scaled_dot_product_flash_attention(query, key, value, is_causal=kwargs.get("is_causal", False))[0]


class _MetaDevice(Meter):
    # PyTorch works out shapes in Python, at ten times the cost of all else. Layers and tiles repeat themselves.
    _remembered: ClassVar[dict[tuple, Callable[[tuple], Any]]] = {}

    def run(self, operator: Any, args: tuple, kwargs: dict[str, Any], inputs: list[Tensor]) -> Any:
        if kwargs.get("pin_memory"):
            kwargs = kwargs | {"pin_memory": False}
        if kwargs.get("device") != META and not any(x.is_meta for x in inputs):
            return operator(*args, **kwargs)
        result = self._result(operator, args, kwargs, inputs)
        self.count(operator, args, kwargs, inputs, tensors_in([result]))
        return result

    def _result(self, operator: Any, args: tuple, kwargs: dict[str, Any], inputs: list[Tensor]) -> Any:
        target = kwargs.get("device")
        known = all(map(has_values, inputs))
        if target == HOST or (operator is aten.copy_.default and not args[0].is_meta):
            return _on_host(operator, args, kwargs) if known else _offloaded(operator, args, kwargs)
        if torch.Tag.data_dependent_output in operator.tags or torch.Tag.dynamic_output_shape in operator.tags:
            if known:
                return _map_tensors(_uploaded, _on_host(operator, args, kwargs))
            args = _with_known_sizes(operator, args, kwargs)

        result = self._shapes(operator, args, kwargs, inputs)
        outputs = tensors_in([result])
        if known and name_of(operator) not in SPECIAL_OPERATORS and all(map(worth_keeping, outputs)):
            for x, values in zip(outputs, tensors_in([_on_host(operator, args, kwargs)]), strict=True):
                if not has_values(x):
                    keep_values(x, values)
        elif operator._schema.is_mutable:
            for x in outputs:
                forget_values(x)
        return result

    def _shapes(self, operator: Any, args: tuple, kwargs: dict[str, Any], inputs: list[Tensor]) -> Any:
        key = operator, _signature(args), tuple(kwargs), _signature(kwargs.values())
        if again := self._remembered.get(key):
            return again(args)
        if operator is aten._efficient_attention_backward.default:  # PyTorch's own shape function fails
            return *map(torch.empty_like, args[1:4]), None
        result = operator(*args, **kwargs)
        outputs = tensors_in([result])
        if args and result is args[0] and torch.Tag.inplace_view not in operator.tags:
            self._remembered[key] = lambda args: args[0]
        elif len(new_among(outputs, inputs)) == len(outputs):
            model = _map_tensors(_meta_like, result)
            self._remembered[key] = lambda _: _map_tensors(_meta_like, model)
        return result


def _signature(values: Any) -> tuple:
    return tuple(
        (x.shape, x.stride(), x.dtype)
        if isinstance(x, Tensor)
        else _signature(x)
        if isinstance(x, list | tuple)
        else (type(x), x)  # 1 and 1.0 are equal, but promote differently
        for x in values
    )


def _map_tensors(function: Callable[[Tensor], Tensor], value: Any) -> Any:
    if isinstance(value, list | tuple):
        return type(value)(_map_tensors(function, item) for item in value)
    return function(value) if isinstance(value, Tensor) else value


def _meta_like(x: Tensor) -> Tensor:
    return torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device=META)


def _uploaded(values: Tensor) -> Tensor:
    x = _meta_like(values)
    keep_values(x, values)
    return x


def _on_host(operator: Any, args: tuple, kwargs: dict[str, Any]) -> Any:
    options = {name: HOST if name == "device" else _map_tensors(values_of, value) for name, value in kwargs.items()}
    return operator(*_map_tensors(values_of, args), **options)


def _offloaded(operator: Any, args: tuple, kwargs: dict[str, Any]) -> Tensor:
    """An activation on the host. It is never written, so it takes addresses and no memory."""
    if operator is aten.copy_.default:
        result = args[0]
    else:
        result = torch.empty_like(operator(*args, **kwargs | {"device": META}), device=HOST)
    if not result.is_floating_point():
        raise NeedsValuesError("it copies indices that depend on the weights to the host")
    return result


def _with_known_sizes(operator: Any, args: tuple, kwargs: dict[str, Any]) -> tuple:
    """The arguments of an operator whose result's shape may depend on values, such that it does not."""
    if operator is aten.index.Tensor:
        indices = []
        for index in args[1]:
            if index is None or index.dtype != torch.bool:
                indices.append(index)
            elif has_values(index):
                indices += [torch.empty(int(values_of(index).sum()), dtype=torch.int64, device=META)] * index.ndim
            else:
                raise NeedsValuesError("it indexes by a mask that depends on the weights")
        return args[0], indices
    if kwargs.get("output_size") is None and operator is not aten.one_hot.default:
        raise NeedsValuesError(f"{operator} reads values that depend on the weights")
    return args
