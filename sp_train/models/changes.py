"""What a user has made of a model: the classes, patches and hooks in it that are not its family's own.

A model is trusted as it is now, and not for its type. Each call compares a cheap `Snapshot`, and after a change the
model is admitted again. What a change needs depends on where it is:

    around the backbone     it is handed whole states, and the loss goes by the call that uses it (step/changed.py)
    the backbone's forward  the model is sharded after the embedding, so that the forward sees the whole batch
    in a tower              every rank runs the whole tower
    in the decoder          it sees one rank's tokens, so it is tried for whether it mixes them (hooks/probing.py)
"""

import inspect
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from operator import methodcaller
from typing import Any, Literal

from torch import nn
from transformers import PreTrainedModel

from sp_train.compat.layers import is_divided_experts
from sp_train.compat.origins import ENGINES, is_foreign, packages_of
from sp_train.compat.patching import instance_patches, layers_of, outer_patches
from sp_train.compat.torch import children_table, forward_hooks, hook_tables, module_hooks
from sp_train.compat.zero import is_partitioned
from sp_train.models.parts import ModelParts, output_layer

# The classes of torch.nn that need no trial in a decoder. A Conv1d is part of a sharded mixer, or is refused.
_PLAIN_TORCH = (
    *(nn.ModuleDict, nn.ModuleList, nn.ParameterDict, nn.ParameterList, nn.Sequential),
    *(nn.Conv1d, nn.Dropout, nn.Embedding, nn.Identity, nn.LayerNorm, nn.Linear, nn.RMSNorm),
    *(nn.GELU, nn.ReLU, nn.SiLU, nn.Sigmoid, nn.Softplus, nn.Tanh),
)


class Snapshot:
    """The modules of a model, with their forwards and hooks, and the functions that the forwards call."""

    def __init__(self, model: nn.Module) -> None:
        self._modules = list(model.modules())
        self._classes: list[type[nn.Module]] = list({type(module) for module in self._modules})
        self._functions = [entry for kind in self._classes for entry in _functions_called(kind)]
        methods = {kind: _methods_called(kind) for kind in self._classes}
        self._methods = [(module, name) for module in self._modules for name in methods[type(module)]]
        self._code = self._read_code()
        self._children = [dict(children_table(module)) for module in self._modules]
        self._hooks = [tuple(map(dict, hook_tables(module))) for module in self._modules]

    def same_code(self) -> bool:
        return self._read_code() == self._code and list(map(children_table, self._modules)) == self._children

    def same_hooks(self) -> bool:
        return list(map(hook_tables, self._modules)) == self._hooks

    def _read_code(self) -> tuple[list[object], ...]:
        return (
            list(map(type, self._modules)),
            list(map(methodcaller("get", "forward"), map(vars, self._modules))),
            [kind.forward for kind in self._classes],
            [namespace()[name] for namespace, name in self._functions],
            [getattr(module, name) for module, name in self._methods],
        )


@dataclass(frozen=True)
class Change:
    """One foreign class, patch or hook."""

    module: nn.Module
    kind: Literal["code", "wrapper", "pre-hook", "hook"]  # a wrapper lies around our own, as a hook does
    identity: int  # of the hook, or of the code
    description: str = field(compare=False)

    @property
    def is_hook(self) -> bool:
        return self.kind.endswith("hook")


@dataclass
class Changes:
    around_backbone: bool = False  # whether foreign code may read the backbone's states, or choose its arguments
    of_backbone: Change | None = None  # a patch on its forward, or on the decoder's
    in_tower: bool = False
    divided_experts: bool = False
    of_head: list[Change] = field(default_factory=list)
    # By the module that is tried as a whole: a layer with its wrappers, or another part of the decoder.
    in_decoder: dict[nn.Module, list[Change]] = field(default_factory=dict)
    harmless: set[Change] = field(default_factory=set)  # those that have passed their trial
    with_code: set[nn.Module] = field(default_factory=set)  # the modules that hold any change
    untiled: dict[nn.Module, str] = field(default_factory=dict)  # those that must run in one piece, and why


def find_changes(parts: ModelParts, trusted_code: frozenset[object]) -> Changes:
    """`trusted_code` is what an adapter, or the check of a shrunken copy, covers."""
    model, changes = parts.model, Changes()
    files = {type(module).__module__ for module in model.modules() if isinstance(module, PreTrainedModel)}
    verdicts: dict[tuple[type, bool], tuple[str, object] | None] = {}
    head = output_layer(model) if model is not parts.backbone else None

    for name, path in _paths(model):
        module, in_decoder = path[-1], parts.decoder in path[:-1]
        key = type(module), in_decoder
        if key not in verdicts:  # a check does not cover what the outermost forward does with any labels
            trusted = trusted_code if module is not model or module is parts.backbone else frozenset()
            verdicts[key] = _foreign_class(type(module), in_decoder, trusted, files)
        found = list(_changes_of(module, f"{name} ({type(module).__name__})".lstrip(), verdicts[key]))
        if module in (model, parts.backbone, parts.decoder):  # we call their other methods on the whole batch
            changes.in_tower |= any(_patched_methods(module, name, through="_features"))
        else:
            found += _patched_methods(module, name)
        if module is model:  # its hooks and wrappers run outside all that we do
            found = [change for change in found if change.kind == "code"]

        # Tiles would call a hook many times, and not equally often on all ranks. Divided experts are called once.
        expected = ENGINES if is_divided_experts(module) else {"sp_train", "transformers"}
        changes.divided_experts |= is_divided_experts(module)
        if any(packages_of(hook).isdisjoint(expected) for hook in module_hooks(module)):
            changes.untiled.update(dict.fromkeys(path[:-1], f"{name} has a hook"))
        if not found:
            continue
        changes.with_code.update(path)
        # Such a patch may call a module from elsewhere, whose weights ZeRO-3 would gather for each tile.
        if any(map(is_foreign, instance_patches(module))) and any(map(is_partitioned, model.parameters())):
            changes.untiled.update(dict.fromkeys(path, f"the forward of {name} is patched, under ZeRO-3"))

        if in_decoder:
            changes.in_decoder.setdefault(_unit(path[path.index(parts.decoder) + 1 :]), []).extend(found)
        elif head in path:
            changes.of_head += found
        elif module in (parts.backbone, parts.decoder):
            for change in found:
                _note_backbone_change(changes, parts, change)
        elif parts.backbone in path and parts.decoder not in module.modules():
            changes.in_tower = True
        else:
            changes.around_backbone = True
    return changes


def _note_backbone_change(changes: Changes, parts: ModelParts, change: Change) -> None:
    changes.around_backbone = True
    if change.kind == "code":
        changes.of_backbone = change
    elif change.module is not parts.backbone and change.kind != "hook":
        # The language model inside a multimodal one returns whole states then, but is handed this rank's tokens.
        changes.in_decoder.setdefault(change.module, []).append(change)


def _paths(model: nn.Module) -> Iterator[tuple[str, list[nn.Module]]]:
    """Each module's name, and the modules from `model` down to it."""
    paths: dict[str, list[nn.Module]] = {}
    for name, module in model.named_modules():
        paths[name] = [*(paths[name.rpartition(".")[0]] if name else []), module]
        yield name, paths[name]


def _unit(path: list[nn.Module]) -> nn.Module:
    """The outermost module of the path that can be called."""
    return next((module for module in path if type(module).forward is not nn.Module.forward), path[-1])


def _changes_of(module: nn.Module, name: str, of_class: tuple[str, object] | None) -> Iterator[Change]:
    if of_class:
        yield Change(module, "code", id(of_class[1]), of_class[0].format(name))
    for patch in filter(is_foreign, instance_patches(module)):
        yield Change(module, "code", id(patch), f"the patch on the forward of {name}")
    for patch in filter(is_foreign, outer_patches(module)):
        yield Change(module, "wrapper", id(patch), f"the patch on the forward of {name}")
    before, after = forward_hooks(module)
    for number, hook in (*before.items(), *after.items()):
        if is_foreign(hook):
            yield Change(module, "hook" if number in after else "pre-hook", number, f"a hook on {name}")


def _patched_methods(module: nn.Module, name: str, through: str = "") -> Iterator[Change]:
    for method in _methods_called(type(module), through):
        for patch in filter(is_foreign, [*layers_of(getattr(module, method)), *instance_patches(module, method)]):
            yield Change(module, "code", id(patch), f"the patch on {name}.{method}")


def code_of(model: nn.Module) -> frozenset[object]:
    """The classes in a model, with their bases and their forwards."""
    return frozenset(code for kind in set(map(type, model.modules())) for code in _code_of_class(kind))


def _code_of_class(kind: type[nn.Module]) -> list[object]:
    return [*kind.__mro__, *layers_of(kind.forward)]


def _foreign_class(
    kind: type[nn.Module], in_decoder: bool, trusted_code: frozenset[object], files: set[str]
) -> tuple[str, object] | None:
    """What is foreign in a class, as a template for the module's name, and the code in question."""
    new = [code for code in _code_of_class(kind) if code not in trusted_code]
    if any(isinstance(code, type) and is_foreign(code) for code in new):
        return "{}", kind.forward
    if any(map(is_foreign, new)):
        return "the patch on the class of {}", kind.forward
    for namespace, name in _functions_called(kind):
        if is_foreign(namespace()[name]):
            return f"the patch on {name}, which {{}} calls", namespace()[name]
    if kind in trusted_code or not in_decoder:
        return None
    of_another_family = kind.__module__.startswith("transformers.models.") and kind.__module__ not in files
    untried = kind.__module__.startswith("torch.nn.modules.") and not issubclass(kind, _PLAIN_TORCH)
    return ("{}", kind.forward) if of_another_family or untried else None


def _functions_called(kind: type[nn.Module]) -> list[tuple[Callable[[], dict[str, Any]], str]]:
    """The functions of a modelling file that a class's forward reaches, each as its namespace and its name.

    The namespace is behind a function, so that a deep copy of the model does not copy it.
    """
    if (forward := _family_forward(kind)) is None:
        return []
    namespace = forward.__globals__
    names, functions = [], [forward]
    for function in functions:
        for name in function.__code__.co_names:
            value = namespace.get(name)
            if name not in names and callable(value) and not isinstance(value, type):
                names.append(name)
                if getattr(inner := inspect.unwrap(value), "__globals__", None) is namespace:
                    functions.append(inner)
    return [(lambda: namespace, name) for name in names]


def _methods_called(kind: type[nn.Module], through: str = "") -> list[str]:
    """Those that a family's forward reaches, by way of a method whose name ends with `through`."""

    def called_by(function: Any) -> list[str]:
        names = getattr(getattr(inspect.unwrap(function), "__code__", None), "co_names", ())
        return [
            name for name in names if not hasattr(nn.Module, name) and inspect.isfunction(getattr(kind, name, None))
        ]

    methods = [name for name in called_by(_family_forward(kind)) if name.endswith(through)]
    for method in methods:
        methods += [name for name in called_by(getattr(kind, method)) if name not in methods]
    return methods


def _family_forward(kind: type[nn.Module]) -> Any:
    """A class's forward without its decorators, if it is from one of transformers' modelling files."""
    forward = inspect.unwrap(kind.forward)
    return (
        forward if getattr(forward, "__globals__", {}).get("__name__", "").startswith("transformers.models.") else None
    )
