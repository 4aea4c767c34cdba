"""Finds a model's repeated blocks, and splits the tokens that enter one. Where that happens changes no result."""

import inspect
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from sp_train.compat.subclass import counting_writes, write_detector
from sp_train.diffusion.masks import FactoredMask
from sp_train.diffusion.tensor import DiffusionSharding, ShardedTensor, split
from sp_train.memory.policy import LayerPolicy

Arguments = tuple[tuple, dict[str, Any]]
_ORIGIN = "_sp_train_origin"
_ATTENTION = re.compile("Attention|Attn|Block|Layer$")
_OF_THE_TEXT = re.compile("text|txt|caption|token_refiner|encoder")  # a short input is not worth dividing


def find_blocks(module: nn.Module) -> Iterator[nn.Module]:
    """The members of the outermost lists of modules that have attention."""
    for name, child in module.named_children():
        if _OF_THE_TEXT.search(name):
            continue
        if isinstance(module, nn.ModuleList) and type(child).forward is not nn.Module.forward:
            if any(_ATTENTION.search(type(part).__name__) for part in child.modules()):
                yield child
        else:
            yield from find_blocks(child)


def argument_names(module: nn.Module) -> list[str]:
    return list(inspect.signature(type(module).forward).parameters)[1:]


def replaced(names: list[str], args: tuple, kwargs: dict[str, Any], new: dict[str, Any]) -> Arguments:
    """The arguments of a call, with `new` values for some. Each stays positional or a keyword, as it was."""
    positional = [new.get(name, value) for name, value in zip(names, args, strict=False)]
    return (*positional, *args[len(positional) :]), {name: new.get(name, value) for name, value in kwargs.items()}


@dataclass(frozen=True)
class BlockEntry:
    """What happens as a block is called. It is the block's hook, and an attribute of it."""

    sharding: DiffusionSharding
    policy: LayerPolicy
    names: list[str]  # of its forward's arguments

    @torch.compiler.disable
    def __call__(self, module: nn.Module, args: tuple, kwargs: dict[str, Any]) -> Arguments:
        args, kwargs = self.split_tokens(args, kwargs, follows_writes=True)
        arguments = dict(zip(self.names, args, strict=False), **kwargs)
        masks = {name: x for name, x in arguments.items() if "mask" in name and type(x) is Tensor and x.ndim == 2}
        return replaced(self.names, args, kwargs, {name: FactoredMask.of(x) for name, x in masks.items()})

    def split_tokens(self, args: tuple, kwargs: dict[str, Any], follows_writes: bool = False) -> Arguments:
        """The first tensor is the states, `[batch, tokens, width]` in most models. Its longest leading axis is split.

        Everything else follows: a rotary table, a control input or a text is cut when it first meets a shard.
        """
        arguments = dict(zip(self.names, args, strict=False), **kwargs)
        name = next((name for name in (*self.names, *kwargs) if isinstance(arguments.get(name), Tensor)), None)
        states = arguments.get(name or "")
        if name is None or type(states) is not Tensor or states.ndim not in (2, 3) or not states.is_floating_point():
            return args, kwargs
        dim = max(reversed(range(states.ndim - 1)), key=states.size)
        if states.shape[dim] < 2:
            return args, kwargs
        self.sharding.tokens = states.shape[dim]
        with counting_writes():
            shard = split(states, dim, self.sharding)
        if follows_writes:  # until `run_block`. A checkpointed block may not change its input anyway.
            vars(shard)[_ORIGIN] = states, write_detector(shard.local)
        return replaced(self.names, args, kwargs, {name: shard})


@torch.compiler.disable  # the compiler cannot trace a tensor whose shape is not that of its memory
def run_block(module: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """If the block changes its input in place, the caller's whole tensor changes too, as on one device."""
    output = forward(*args, **kwargs)
    for shard in (*args, *kwargs.values()):
        if isinstance(shard, ShardedTensor) and _ORIGIN in vars(shard):
            whole, was_written = vars(shard).pop(_ORIGIN)
            if was_written():
                whole.copy_(shard.whole())
    return output
