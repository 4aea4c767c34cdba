"""A tensor that reports its whole shape, and of which each rank holds only some tokens.

diffusers' models join, cut and reshape their sequences in too many ways to list. So we follow the tokens through the
model's own code. An operation that has a rule runs on the rank's own tokens. Any other gets the whole tensor, which is
slower but the same result. So a missing rule costs memory, and never exactness.
"""

import logging
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple
from weakref import ref

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from sp_train.comm.collectives import all_gather
from sp_train.comm.groups import Group
from sp_train.compat.subclass import (
    counting_writes,
    custom_forward,
    in_custom_backward,
    map_instances,
    running_modules,
    without_subclasses,
    write_detector,
)
from sp_train.diffusion.runs import Runs
from sp_train.errors import UnsupportedModelError
from sp_train.settings import Settings

logger = logging.getLogger("sp_train")
BLOCK = "_sp_train_block"  # the attribute that marks a model's repeated blocks


@dataclass(eq=False)
class DiffusionSharding:
    """How one model is sharded. All its sharded tensors refer to it."""

    group: Group
    settings: Settings
    strategy: str = "auto"
    tokens: int = 0  # of the sequence that a block has split last
    undivided: set[str] = field(default_factory=set)  # the operations inside blocks that needed all tokens


@dataclass(frozen=True)
class TokenAxis:
    dim: int  # not negative
    runs: Runs
    sharding: DiffusionSharding

    @property
    def group(self) -> Group:
        return self.sharding.group

    @property
    def own(self) -> int:
        return self.runs.count(self.group.rank)

    @property
    def counts(self) -> tuple[int, ...]:
        return tuple(self.runs.count(rank) for rank in range(self.group.size))

    def at(self, dim: int) -> "TokenAxis":
        return replace(self, dim=dim)

    def take(self, whole: Tensor, rank: int | None = None) -> Tensor:
        """The tokens of a whole tensor that a rank holds, by default this one."""
        spans = self.runs.spans(self.group.rank if rank is None else rank) or [(0, 0)]
        parts = [whole.narrow(self.dim, *span) for span in spans]
        return parts[0] if len(parts) == 1 else torch.cat(parts, self.dim)


class Call(NamedTuple):
    """One operation, with at least one sharded tensor among its arguments."""

    function: Callable[..., Any]
    args: tuple
    kwargs: dict[str, Any]

    @property
    def name(self) -> str:
        return getattr(self.function, "__name__", str(self.function))

    @property
    def writes(self) -> bool:
        """Whether it changes its first argument in place."""
        by_name = self.name.endswith("_") and not self.name.endswith("__")
        return by_name or self.name in _WRITING_OPERATORS or bool(self.kwargs.get("inplace"))

    def argument(self, position: int, name: str, default: Any = None) -> Any:
        return self.args[position] if position < len(self.args) else self.kwargs.get(name, default)

    def on(self, first: Any) -> Any:
        """Runs it with another first argument."""
        return self.function(first, *self.args[1:], **self.kwargs)

    def mapped(self, function: Callable[[Any], Any], kind: type = Tensor) -> Any:
        """Runs it with `function` of each tensor."""
        args, kwargs = map_instances(kind, function, (self.args, self.kwargs))
        return self.function(*args, **kwargs)


Rule = Callable[[Call], Any]  # returns NotImplemented for a call that it does not cover
_rules: dict[object, Rule] = {}
_WRITING_OPERATORS = {"__setitem__", *(f"__i{name}__" for name in ("pow", "and", "or", "xor", "mod", "floordiv"))}
# These concern autograd or storage, and mean the same for a shard.
_OF_THE_SHARD = {
    *("dim", "ndimension", "stride", "is_contiguous", "is_floating_point", "is_complex", "is_inference", "get_device"),
    *("element_size", "register_hook", "retain_grad", "requires_grad_", "record_stream", "__hash__", "__set__"),
}
_TRANSPOSES = {Tensor.T.__get__, Tensor.mT.__get__, Tensor.H.__get__, Tensor.mH.__get__}  # type: ignore[attr-defined]


def rule(names: str, *others: object) -> Callable[[Rule], Rule]:
    """Registers a rule for PyTorch's functions and methods of these names, and for `others`."""
    namespaces = torch, Tensor, torch.nn.functional, torch.linalg
    found = [getattr(space, name) for name in names.split() for space in namespaces if hasattr(space, name)]

    def register(function: Rule) -> Rule:
        _rules.update(dict.fromkeys([*found, *others], function))
        return function

    return register


class ShardedTensor(Tensor):
    """Its storage, its gradient and its place in autograd are those of the shard."""

    axis: TokenAxis

    @property
    def local(self) -> Tensor:
        if _copies:
            _refuse_lost_write(self, writing=False)
        return self.as_subclass(Tensor)

    def whole(self) -> Tensor:
        """Every rank of the group must call it."""
        axis, local = self.axis, self.local
        refuse_custom_function()
        by_rank = all_gather(local.movedim(axis.dim, 0), axis.counts, axis.group)
        if not axis.runs.in_rank_order:
            runs = axis.runs.runs
            order = sorted(range(len(runs)), key=lambda index: runs[index].rank)
            parts = dict(zip(order, by_rank.split([runs[index].length for index in order]), strict=True))
            by_rank = torch.cat([parts[index] for index in range(len(runs))])
        return by_rank.movedim(0, axis.dim).contiguous()

    def __repr__(self) -> str:  # type: ignore[override]
        return f"ShardedTensor(shape={list(self.shape)}, dim={self.axis.dim}, local={self.local})"

    @classmethod
    @torch.compiler.disable
    def __torch_function__(cls, func: Callable[..., Any], types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        call = Call(func, args, kwargs or {})
        found = _rules.get(func) or _rules.get(str(getattr(func, "default", "")))
        is_attribute = call.name == "__get__" and found is None and func not in _TRANSPOSES
        # A hand-written backward is handed the shard's gradient, so the tensors that it saved are shards too.
        if is_attribute or call.name in _OF_THE_SHARD or in_custom_backward():
            with without_subclasses():
                return func(*args, **call.kwargs)
        if _copies and call.writes and args and isinstance(args[0], ShardedTensor):
            _refuse_lost_write(args[0], writing=True)
        result = found(call) if found and call.kwargs.get("out") is None else NotImplemented
        return _on_whole_tensors(call) if result is NotImplemented else result


def sharded(result: Any, axis: TokenAxis) -> Any:
    """Marks the tensors that an operation has just made from shards. A new view would change what may be in place."""
    if isinstance(result, tuple | list):
        return type(result)([sharded(part, axis) for part in result])
    result.__class__, result.axis = ShardedTensor, axis
    return result


def split(whole: Tensor, dim: int, sharding: DiffusionSharding) -> ShardedTensor:
    """This rank's even share of a tensor that every rank holds. It is a copy, so that the whole one can be freed."""
    axis = TokenAxis(dim, Runs.even(whole.shape[dim], sharding.group.size), sharding)
    return sharded(axis.take(whole).clone(memory_format=torch.contiguous_format), axis)


def as_whole(x: Any) -> Any:
    return x.whole() if isinstance(x, ShardedTensor) else x


def aligned(x: Tensor, axis: TokenAxis, ndim: int) -> Tensor:
    """What of `x` meets this rank's shard of a tensor with `ndim` axes, under broadcasting."""
    dim = axis.dim - ndim + x.ndim
    if isinstance(x, ShardedTensor):
        if (x.axis.dim, x.axis.runs) == (dim, axis.runs):
            return x.local
        report_undivided("an operation on two sequences that are divided differently", x.axis)
        x = x.whole()
    if dim < 0 or x.shape[dim] == 1:
        return x
    if x.shape[dim] != axis.runs.length:
        raise RuntimeError(f"The size of a tensor ({x.shape[dim]}) must match {axis.runs.length} at dimension {dim}")
    return axis.at(dim).take(x)


def report_undivided(operation: str, axis: TokenAxis) -> None:
    """Gathering is expected between the blocks, and cheap for a text. Otherwise it costs memory in every layer."""
    modules = list(running_modules()) if 2 * axis.runs.length > axis.sharding.tokens else []
    if any(BLOCK in vars(module) for module in modules):
        where = f"{type(modules[0]).__name__}: {operation}"
        if where not in axis.sharding.undivided and axis.group.rank == 0:
            logger.warning("%s needs all tokens on every rank. The result is exact, but it is not divided.", where)
        axis.sharding.undivided.add(where)


def refuse_custom_function() -> None:
    if function := custom_forward():
        raise UnsupportedModelError(
            f"{_caller()} mixes tokens inside the autograd function {function}, whose backward knows nothing of the "
            "other ranks. Use PyTorch's own operations there."
        )


def _on_whole_tensors(call: Call) -> Any:
    """The rule of last resort."""
    gathered: dict[int, tuple[ShardedTensor, Tensor]] = {}

    def gather(x: ShardedTensor) -> Tensor:
        if id(x) not in gathered:
            report_undivided(call.name, x.axis)
            with counting_writes():
                gathered[id(x)] = x, x.whole()
        return gathered[id(x)][1]

    result = call.mapped(gather, ShardedTensor)
    if not gathered:
        return result
    target = call.args[0] if call.writes else call.kwargs.get("out")
    if isinstance(target, ShardedTensor):
        target.local.copy_(target.axis.take(gathered[id(target)][1]))
        return None if result is None else target
    for x, whole in gathered.values():
        parts = result if isinstance(result, tuple | list) else [result]
        if any(_shares_memory(part, whole) for part in parts) and not _shares_memory(x.local, whole):
            copy = _Copy(call.name, ref(whole.untyped_storage()), write_detector(whole))
            _copies.setdefault(x.local.untyped_storage(), []).append(copy)
    return result


class _Copy(NamedTuple):
    """On one device this would be a view of the sharded tensor. Here it is a view of a gathered copy."""

    operation: str
    storage: Callable[[], object]  # None once it is freed
    was_written: Callable[[], bool]


_copies = WeakIdKeyDictionary()  # from a shard's storage to its list of `_Copy`


def _refuse_lost_write(x: ShardedTensor, writing: bool) -> None:
    for copy in _copies.get(x.as_subclass(Tensor).untyped_storage(), ()):
        if copy.storage() is not None if writing else copy.was_written():
            raise UnsupportedModelError(
                f"{_caller()} uses a tensor and a view of it, made by {copy.operation}, and one of them is changed in "
                "place. That view crosses the ranks' shards, so the other would not see the change. Clone it first."
            )


def _shares_memory(x: object, whole: Tensor) -> bool:
    return type(x) is Tensor and x.layout == torch.strided and x.untyped_storage() is whole.untyped_storage()


def _caller() -> str:
    return next((type(module).__name__ for module in running_modules()), "The model")


@rule("", Tensor.shape.__get__)  # type: ignore[attr-defined]
def _shape(call: Call) -> torch.Size:
    (x,) = call.args
    with without_subclasses():
        shape = list(x.shape)
    shape[x.axis.dim] = x.axis.runs.length
    return torch.Size(shape)


@rule("size numel nelement __len__")
def _size(call: Call) -> Any:
    return call.on(torch.empty((), device="meta").expand(call.args[0].shape))


@rule("data_ptr untyped_storage")
def _raw_memory(call: Call) -> Any:
    raise UnsupportedModelError(
        f"{_caller()} hands a tensor's memory to a kernel of its own, but each rank holds only some of the tokens. "
        "Use PyTorch's own operations there."
    )
