"""Shards any model by a plan: a few lines that name where each sequence is split, and where it is gathered."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import KW_ONLY, dataclass, replace
from fnmatch import fnmatchcase
from functools import partial
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn

from sp_train.arguments import ArgumentError, require
from sp_train.comm.agreement import disagreement
from sp_train.comm.groups import Group, resolve_group
from sp_train.compat.patching import intercept, interceptors
from sp_train.errors import BatchMismatchError, SequenceParallelError, UnsupportedModelError, suggest
from sp_train.operator.other_attention import REMEDY, RefuseOtherAttention
from sp_train.operator.scope import Scope, SplitSequence, current_scope, enter, leave, set_scope
from sp_train.ops import gather_sequence, slice_sequence

Model = TypeVar("Model", bound=nn.Module)
Places = dict[str | int, tuple[Any, Any]]  # each `at`, with the list or dict that holds its value, and its key


@dataclass(frozen=True)
class _Border:
    sequence: str  # any name. The tensors that run along one sequence, such as tokens and their positions, share it.
    at: str | int = "output"  # or the name of an argument of `forward`, or an index into a tuple of outputs
    _: KW_ONLY
    dim: int = 1

    @property
    def at_output(self) -> bool:
        return self.at == "output" or isinstance(self.at, int)


class Split(_Border):
    """Pads a tensor to equal shards and keeps this rank's. The sequence's region begins at its first split."""


class Gather(_Border):
    """Joins the ranks' shards and drops the padding. The sequence's region ends here."""


def apply_plan(
    model: Model,
    plan: Mapping[str, Split | Gather | Sequence[Split | Gather]],
    *,
    check_inputs: bool = True,
    group: dist.ProcessGroup | None = None,
) -> Model:
    """Makes `model` take whole inputs and compute on shards. In place; its parameters keep their names.

    Args:
        model: Any module whose attention is `sp_train.attention`. Call this on every rank.
        plan: Where to split and gather, by module. The keys are names as in `named_modules()`, where `*` stands for
            any part of one level: `"blocks.*"`.
        check_inputs: Compares the ranks' inputs at each call, in one small collective.
        group: The process group that shares the sequences. By default, the one that `enable` built.

    Returns:
        `model`.
    """
    modules = dict(model.named_modules())
    if any(isinstance(around, _Forward) and around.root for around in interceptors(model).values()):
        raise ArgumentError("model has a plan already. Put all of its splits and gathers into one.")
    borders: dict[str, list[_Border]] = {}
    for pattern, entry in plan.items():
        entries: list[Any] = list(entry) if isinstance(entry, list | tuple) else [entry]
        require(all(isinstance(e, _Border) for e in entries), f"plan[{pattern!r}]", entry, "Splits and Gathers")
        peers = [name for name in modules if name and name.count(".") == pattern.count(".")]
        names = [name for name in peers if fnmatchcase(name, pattern)] if pattern else [""]
        if not names:
            raise ArgumentError(f"plan names {pattern!r}, but the model has no such module.{suggest(pattern, peers)}")
        for name in names:
            _check_borders(name, modules[name], entries)
            borders.setdefault(name, []).extend(entries)
    split = {border.sequence for at in borders.values() for border in at if isinstance(border, Split)}
    if stray := {border.sequence for at in borders.values() for border in at} - split:
        raise ArgumentError(f"plan gathers {min(stray)!r}, but has no Split of a sequence of that name.")

    # A checkpointed part that holds a border starts at one of the border's ancestors, or at a sibling of one.
    parents = {".".join(name.split(".")[:depth]) for name in borders for depth in range(name.count(".") + 1)}
    for name, module in modules.items():
        if not name or (name.rpartition(".")[0] in parents and type(module).forward is not nn.Module.forward):
            root = None if name else _Root(None if group is None else resolve_group(group), check_inputs)
            intercept(module, _Forward(module, name, tuple(borders.get(name, ())), root))
    return model


def _check_borders(name: str, module: nn.Module, borders: list[_Border]) -> None:
    if type(module).forward is nn.Module.forward:
        raise ArgumentError(f"plan names {name!r}, a container that is never called. Name a module in it instead.")
    if any(border.at == "output" for border in borders) and any(isinstance(border.at, int) for border in borders):
        raise ArgumentError(f"plan names both the whole output of {name!r} and a part of it. Use indices for all.")
    parameters = inspect.signature(module.forward).parameters
    by_keyword = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    for border in borders:
        if not (border.at_output or border.at in parameters or by_keyword):
            hint = suggest(str(border.at), ["output", *parameters])
            raise ArgumentError(f"plan has at={border.at!r} for {name!r}, whose forward has no such argument.{hint}")


@dataclass
class _Root:
    group: Group | None
    check_inputs: bool
    has_run: bool = False


class _Forward:
    """Runs around a module's `forward`. An object and not a closure, so that a deep copy is a model of its own."""

    def __init__(self, module: nn.Module, name: str, borders: tuple[_Border, ...], root: _Root | None) -> None:
        self.name, self.borders, self.root = name, borders, root
        self.positional = list(inspect.signature(module.forward).parameters)

    @torch.compiler.disable(recursive=False)  # the module's own forward may still be compiled
    def __call__(self, module: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        outermost, outer = enter(self), current_scope()
        try:
            args, kwargs = self._before(outer, list(args), kwargs)
            root = self.root if outer is None else None
            # Watching slows every operation down, so only the first call is watched.
            with RefuseOtherAttention() if root and not root.has_run else nullcontext():
                output = self._after(forward(*args, **kwargs))
            if root:
                _require_attention(type(module).__name__)
                root.has_run = True
            return output
        finally:
            if self.root is not None:
                set_scope(outer)
            if outermost:
                leave()

    @torch.compiler.disable
    def _before(self, outer: Scope | None, args: list[Any], kwargs: dict[str, Any]) -> tuple[tuple, dict[str, Any]]:
        if self.root is not None:
            scope = outer or Scope(resolve_group(self.root.group))
            if outer is None and self.root.check_inputs:
                _check_inputs(dict(zip(self.positional, args, strict=False), **kwargs), scope.group)
            set_scope(replace(scope, depth=scope.depth + 1))
        places: Places = {name: (kwargs, name) for name in kwargs}
        places |= {name: (args, index) for index, name in enumerate(self.positional[: len(args)])}
        self._cross([border for border in self.borders if not border.at_output], places)
        return tuple(args), kwargs

    @torch.compiler.disable
    def _after(self, output: Any) -> Any:
        whole, parts = [output], list(output) if isinstance(output, tuple | list) else []
        indices = [border.at for border in self.borders if isinstance(border.at, int)]
        for at in indices:
            require(0 <= at < len(parts), f"at for {self.name!r}", at, f"an index into its {len(parts)} outputs")
        places: Places = {"output": (whole, 0), **{at: (parts, at) for at in indices}}
        self._cross([border for border in self.borders if border.at_output], places)
        return _like(output, parts) if indices else whole[0]

    def _cross(self, borders: list[_Border], places: Places) -> None:
        """Replaces the values at `borders`. A region ends only after all its tensors here have been gathered."""
        if not borders:
            return
        if current_scope() is None:
            raise SequenceParallelError(f"{self.name!r} was called outside its planned model. Call the model itself.")
        for border in borders:
            if border.at in places:  # else an argument that was left at its default
                holder, key = places[border.at]
                cross = partial(_split if isinstance(border, Split) else _gather, border, self._where(border))
                holder[key] = _each_tensor(cross, holder[key], self._where(border))
        scope, ended = _scope(), {border.sequence for border in borders if isinstance(border, Gather)}
        still_open = tuple(s for s in scope.sequences if s.name not in ended or s.depth != scope.depth)
        set_scope(replace(scope, sequences=still_open))

    def _where(self, border: _Border) -> str:
        return f"{border.at if isinstance(border.at, str) else f'output {border.at}'} of {self.name or 'the model'}"


def _split(border: _Border, where: str, x: Tensor) -> Tensor:
    scope, length = _scope(), _length(border, where, x)
    sequence = _open(scope, border.sequence)
    if sequence is not None and length == sequence.local:
        return x  # split before: at an earlier block, or by the plan of a model around this one
    if sequence is None:
        local = -(-length // scope.group.size)
        # A tensor's length is all that tells which sequence it belongs to, and whether it has been split.
        taken = {length, *(other.local for other in scope.sequences if other.whole != length)}
        while scope.group.size > 1 and local in taken:
            local += 1
        sequence = SplitSequence(border.sequence, length, local, scope.depth)
        scope = replace(scope, sequences=(*scope.sequences, sequence))
        scope.usage.split = sequence.name
        set_scope(scope)
    elif length != sequence.whole:
        raise ArgumentError(
            f"The {where} has {length} tokens along dim={border.dim}, but the sequence {sequence.name!r} has "
            f"{sequence.whole}. Check dim, or give this tensor a sequence of its own."
        )
    real = slice_sequence(x, border.dim, lengths=scope.lengths(where, sequence.local), group=scope.group)
    shape = list(real.shape)
    shape[border.dim] = sequence.local - shape[border.dim]
    return torch.cat([real, real.new_zeros(shape)], border.dim)  # a copy, which lets the whole tensor go


def _gather(border: _Border, where: str, x: Tensor) -> Tensor:
    scope, length = _scope(), _length(border, where, x)
    sequence = _open(scope, border.sequence)
    if sequence is None:
        raise ArgumentError(f"plan gathers {border.sequence!r} at the {where}, where that sequence is not split.")
    if sequence.depth != scope.depth:
        return x  # the plan that split it gathers it
    lengths = replace(scope, sequences=(sequence,)).lengths(f"The {where}", length)
    real = x.narrow(border.dim, 0, lengths[scope.group.rank])
    return gather_sequence(real, border.dim, lengths=lengths, group=scope.group).contiguous()


@torch.compiler.disable
def _require_attention(model: str) -> None:
    scope = _scope()
    if scope.usage.split is not None and not scope.usage.attended and scope.group.size > 1:
        raise UnsupportedModelError(
            f"The plan splits {scope.usage.split!r}, but {model} never calls sp_train.attention inside a region. "
            f"Whatever mixes its tokens would see one rank's alone. {REMEDY}"
        )


def _scope() -> Scope:
    scope = current_scope()
    assert scope is not None
    return scope


def _open(scope: Scope, name: str) -> SplitSequence | None:
    return next((sequence for sequence in scope.sequences if sequence.name == name), None)


def _length(border: _Border, where: str, x: Tensor) -> int:
    require(-x.ndim <= border.dim < x.ndim, "dim", border.dim, f"a dimension of the {where}, which is {list(x.shape)}")
    return x.shape[border.dim]


def _each_tensor(function: Callable[[Tensor], Tensor], value: Any, where: str) -> Any:
    if isinstance(value, tuple | list):
        return _like(value, [_each_tensor(function, item, where) for item in value])
    require(value is None or isinstance(value, Tensor), f"The {where}", type(value), "a tensor or a tuple of tensors")
    return None if value is None else function(value)


def _like(original: Any, items: list[Any]) -> Any:
    return original._make(items) if hasattr(original, "_make") else type(original)(items)


def _check_inputs(inputs: dict[str, Any], group: Group) -> None:
    if difference := disagreement(inputs, group):
        raise BatchMismatchError(
            f"Every rank of a group must hand a planned model the same whole inputs, but {difference}. "
            "Load the data, and draw any noise, by group and not by rank."
        )
