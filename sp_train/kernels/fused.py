"""Per-token work as one compiled kernel, in place of a dozen eager operators that each read and write every token.

Like an attention kernel, a compiled function is checked and timed at first use, on the user's own device, and the eager
function stands behind it. Nothing here makes a collective, so the ranks need not call alike or choose alike.
"""

import functools
import logging
import math
import time
from collections.abc import Callable, Hashable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from types import FunctionType
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from sp_train.compat.torch import without_gradient_hooks

logger = logging.getLogger("sp_train")

T = TypeVar("T")
Function = Callable[..., Any]
# Values in the largest argument. With fewer, as in decoding, calling a compiled function costs more than it saves.
FEWEST_VALUES = {"cpu": 2**16}  # on other devices:
ACCELERATOR_FEWEST_VALUES = 2**20
NEAR_TIE = 1.1  # what noise may add to a timing
REPEATS = 3


class _Switch:
    on = False
    timed = True
    on_meta: Function | None = None


def set_compile(on: bool, *, timed: bool = True) -> None:
    """For this process. Unless `timed`, a function that passes its check is always used."""
    _Switch.on, _Switch.timed = on, timed


def may_compile() -> bool:
    """Whether any call could be fused now. Inside a user's own `torch.compile`, that compiler does the work."""
    return not torch.compiler.is_compiling() and (_Switch.on or _Switch.on_meta is not None)


@contextmanager
def rehearsed_by(run: Function) -> Iterator[None]:
    """Inside, a call on meta tensors that an accelerator would fuse is `run(function, *args, **kwargs)`."""
    _Switch.on_meta = run
    try:
        yield
    finally:
        _Switch.on_meta = None


@dataclass
class _Verdict:
    """On one kind of call. A checkpoint must recompute as its forward ran, so no size ever changes sides."""

    compiled: Function
    passed: bool = False
    fewest_values: float = 0  # smaller calls stay eager


class Fused:
    """`function`, compiled once for all lengths. It has no matrix product, and changes none of its arguments.

    The last axis of a matrix is a width, and every other axis may vary. A module among the arguments brings its
    parameters. Where compiling is off or does not pay, `eager` runs, which by default is the function itself.
    """

    def __init__(self, function: Function, eager: Function | None = None) -> None:
        self.function, self.eager = function, eager or function
        self._verdicts: dict[Hashable, _Verdict] = {}

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not may_compile():
            return self.eager(*args, **kwargs)
        leaves = tree_leaves((args, kwargs))
        tensors = [leaf for leaf in leaves if isinstance(leaf, Tensor)]
        if not _worth_fusing(tensors):
            return self.eager(*args, **kwargs)
        device, values = tensors[0].device, max(x.numel() for x in tensors)
        if device.type == "meta" and _Switch.on_meta:
            return _Switch.on_meta(self.function, *args, **kwargs)

        kind = *_modes(device), *map(_describe, leaves), *kwargs
        verdict = self._verdicts.get(kind) or self._verdicts.setdefault(kind, _Verdict(_compile(self.function)))
        if values >= verdict.fewest_values and not verdict.passed:
            self._judge(verdict, values, device, args, kwargs)
        if values >= verdict.fewest_values:
            try:
                return verdict.compiled(*args, **kwargs)
            except (torch._dynamo.exc.TorchDynamoException, torch._dynamo.exc.FailOnRecompileLimitHit) as error:
                self._warn(device, f"cannot be compiled again ({_first_line(error)})")  # someone has changed it
        return self.eager(*args, **kwargs)

    def _judge(self, verdict: _Verdict, values: int, device: torch.device, args: tuple, kwargs: dict[str, Any]) -> None:
        try:
            error, slowdown = _in_isolation(
                partial(_compare, verdict.compiled, self.eager, device, args, kwargs), device
            )
            problem = None if error <= 1 else f"is off by {error:.2g} times the allowed error when it is compiled"
        except Exception as failure:  # whatever a compiler or a driver raises, the eager function will do
            problem = f"cannot be compiled ({_first_line(failure)})"
        if problem:
            verdict.fewest_values = math.inf
            self._warn(device, problem)
        elif slowdown > NEAR_TIE:
            verdict.fewest_values = 4 * values  # a much larger call gets another try
            self._warn(device, f"is slower when it is compiled, at {values:,} values a call")
        else:
            verdict.passed = True
            _say_once(logging.INFO, f"on {device.type}, {self.function.__qualname__} runs compiled")

    def _warn(self, device: torch.device, problem: str) -> None:
        _say_once(
            logging.WARNING, f"On {device.type}, {self.function.__qualname__} {problem}. It runs as eager operators."
        )


@functools.cache
def fused(function: Function) -> Fused:
    """One for each function, so that all layers share what is compiled."""
    return Fused(function)


def _worth_fusing(tensors: list[Tensor]) -> bool:
    if not tensors or any(type(x) not in (Tensor, nn.Parameter) for x in tensors):
        return False
    kind = tensors[0].device.type
    if max(x.numel() for x in tensors) < FEWEST_VALUES.get(kind, ACCELERATOR_FEWEST_VALUES):
        return False
    if kind == "meta":
        return _Switch.on_meta is not None
    # A dispatch mode, such as a counter of FLOPs, wants to see each operator.
    return _Switch.on and not torch._C._len_torch_dispatch_stack()


def _modes(device: torch.device) -> tuple[bool, bool, torch.dtype | None]:
    autocast = torch.get_autocast_dtype(device.type) if torch.is_autocast_enabled(device.type) else None
    return torch.is_grad_enabled(), torch.is_inference_mode_enabled(), autocast


def _describe(leaf: Any) -> object:
    """What the compiler would make other code for, of one argument. Lengths are not part of it."""
    if isinstance(leaf, nn.Module):
        return type(leaf), *((weight.shape, weight.dtype, weight.requires_grad) for weight in leaf.parameters())
    if not isinstance(leaf, Tensor):
        return leaf if isinstance(leaf, int | str) else type(leaf)
    width = leaf.shape[-1] if leaf.ndim > 1 else None
    return leaf.device, leaf.dtype, leaf.requires_grad, leaf.is_contiguous(), width, *(n == 1 for n in leaf.shape)


def _compile(function: Function) -> Function:
    def entry(*args: Any, **kwargs: Any) -> Any:
        return function(*args, **kwargs)

    # Dynamo counts recompilations for each code object. With a copy, no kind of call uses up another's.
    own = FunctionType(entry.__code__.replace(co_name=function.__name__), entry.__globals__, closure=entry.__closure__)
    compiled = torch.compile(own, fullgraph=True)

    def with_any_length(x: Tensor) -> Tensor:
        torch._dynamo.maybe_mark_dynamic(x, list(range(x.ndim - 1 or 1) if x.ndim else ()))
        return x

    def call(*args: Any, **kwargs: Any) -> Any:
        args, kwargs = tree_map_only(Tensor, with_any_length, (args, kwargs))
        return compiled(*args, **kwargs)

    return call


def _in_isolation(work: Callable[[], T], device: torch.device) -> T:
    """A fresh thread has none of the caller's checkpointing or offloading. It gets the modes of the call."""
    grad, inference, autocast = _modes(device)

    def run() -> T:
        torch.get_device_module(device).set_device(device)
        with (
            torch.inference_mode(inference),
            torch.set_grad_enabled(grad),
            torch.autocast(device.type, autocast, enabled=autocast is not None),
            # A function that draws fails its check. A recomputation, which has no check, must draw the same.
            torch.random.fork_rng([device] if device.type != "cpu" else [], device_type=device.type),
            # The caller may be the device's own backward thread, which is waiting for this one.
            torch.autograd.set_multithreading_enabled(False),
            # With donated buffers, no later backward could retain its graph.
            torch._functorch.config.patch(donated_buffer=False),
        ):
            return work()

    _synchronize(device)
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(run).result()


def _compare(
    compiled: Function, eager: Function, device: torch.device, args: tuple, kwargs: dict[str, Any]
) -> tuple[float, float]:
    """The compiled function's worst error over the allowed one, and its time over the eager one's. With backward."""
    args, kwargs = tree_map_only(Tensor, _copy, (args, kwargs))
    leaves = tree_leaves((args, kwargs))
    weights = [weight for leaf in leaves if isinstance(leaf, nn.Module) for weight in leaf.parameters()]
    operands = [x for x in (*leaves, *weights) if isinstance(x, Tensor) and x.is_floating_point()]
    trained = [x for x in operands if x.requires_grad]

    def run(function: Function) -> list[Tensor]:
        outputs = [y for y in tree_leaves(function(*args, **kwargs)) if isinstance(y, Tensor)]
        if not (differentiable := [y for y in outputs if y.requires_grad]):
            return outputs
        # Any gradient will do that a norm's backward does not cancel, as it would the output itself.
        doutputs = [y.detach().roll(1, -1) for y in differentiable]
        with without_gradient_hooks(weights), torch.autocast(device.type, enabled=False):
            gradients = torch.autograd.grad(differentiable, trained, doutputs, materialize_grads=True)
        return [*(y.detach() for y in outputs), *gradients]

    # The compiled function rounds only its results, and the eager one each step.
    allowed = max(1e-5, *(3 * torch.finfo(x.dtype).eps for x in operands))
    error = max(map(_relative_error, run(compiled), run(eager))) / allowed
    if not _Switch.timed:
        return error, 1.0
    rounds = [[_seconds(run, function, device) for function in (compiled, eager)] for _ in range(REPEATS)]
    fused_time, eager_time = map(min, zip(*rounds, strict=True))
    return error, fused_time / eager_time


def _copy(x: Tensor) -> Tensor:
    """With the same strides, so that the code that is checked is the code that will run."""
    extent = 1 + sum((size - 1) * stride for size, stride in zip(x.shape, x.stride(), strict=True))
    memory = x.detach().as_strided((extent,), (1,)).clone()
    return memory.as_strided(x.shape, x.stride()).detach().requires_grad_(x.requires_grad)


def _relative_error(got: Tensor, wanted: Tensor) -> float:
    if got.dtype != wanted.dtype or got.shape != wanted.shape:
        return math.inf
    finite, dtype = wanted.isfinite(), torch.promote_types(wanted.dtype, torch.float32)
    error, size = (x.where(finite, 0).norm(dtype=dtype) for x in (got - wanted, wanted))
    return float((error / size).nan_to_num(math.inf)) if error != 0 else 0.0


def _seconds(run: Callable[[Function], object], function: Function, device: torch.device) -> float:
    _synchronize(device)
    start = time.perf_counter()
    run(function)
    _synchronize(device)
    return time.perf_counter() - start


def _synchronize(device: torch.device) -> None:
    torch.get_device_module(device).synchronize(device)


def _first_line(error: Exception) -> str:
    return f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]}"


@functools.cache
def _say_once(level: int, message: str) -> None:
    logger.log(level, message)
