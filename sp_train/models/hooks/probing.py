"""Tries a user's code in the decoder for whether it treats each token alone, as it must on one rank's tokens.

After the forward in which a change first takes effect, the layer that holds it runs again on made-up tokens, each a
document of its own. Half of them then run once more, in other places and among other neighbours, and must give the
same. The tokens are seeded and no collective of ours is made, so all ranks reach the same verdict by themselves.
"""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from sp_train.compat.layers import recording_apart
from sp_train.compat.patching import shadowed
from sp_train.compat.torch import forward_hooks, map_tensors, replaced_hook, tensors_in
from sp_train.errors import UnsupportedModelError
from sp_train.memory.randomness import RandomState
from sp_train.models.changes import Change
from sp_train.models.context import (
    ForwardContext,
    LocalEmbedding,
)
from sp_train.models.hooks.made_up import PerToken, run_alone, templates
from sp_train.models.hooks.watching import guarding_attributes, refusing_global_changes, watched_hook

# Lengths are primes, so that no other axis is taken for that of the tokens. A mixer runs each document by itself.
LENGTHS, MIXER_LENGTHS = (257, 173), (17, 11)
Run = Callable[[Tensor], Any]  # the numbers of some made-up tokens -> the module's result on them


@contextmanager
def probing(context: ForwardContext) -> Iterator[None]:
    """Around the backbone's forward. A hook that only looks needs no trial, and may be on one rank alone."""
    changes, modifying, calls = context.sharding.changes, set[Change](), dict[nn.Module, tuple]()
    if context.sharding.parts.model.training and not context.sharding.was_training:
        changes.harmless.clear()  # some code, such as a batch norm, mixes tokens only in training
    context.sharding.was_training = context.sharding.parts.model.training
    units = {unit: found for unit, found in changes.in_decoder.items() if _runs_on_a_shard(context, unit)}

    def note_call(unit: nn.Module, args: tuple, kwargs: dict[str, Any]) -> None:
        calls.setdefault(unit, templates(context.partition, args, kwargs))

    def takes_effect(change: Change) -> bool:
        return change in modifying or change in changes.harmless or not change.is_hook

    with refusing_global_changes(), ExitStack() as stack:
        for unit, found in units.items():
            if not changes.harmless.issuperset(found):
                stack.enter_context(unit.register_forward_pre_hook(note_call, with_kwargs=True, prepend=True))
            for change in found:
                if not change.is_hook:
                    stack.enter_context(guarding_attributes(change))
                elif change not in changes.harmless:
                    # A pre-hook may keep a module's input for another hook on it, as external adapters do.
                    peers = [other for other in found if other.module is change.module and change.kind == "pre-hook"]
                    is_used_by_peer = partial(lambda peers: any(map(takes_effect, peers)), peers)
                    watch = partial(watched_hook, change, modifying, is_used_by_peer)
                    stack.enter_context(replaced_hook(forward_hooks(change.module), change.identity, watch))
        yield

    for unit, call in calls.items():
        if due := [change for change in units[unit] if takes_effect(change) and change not in changes.harmless]:
            has_mixer = any(part in context.sharding.mixers for part in unit.modules())
            with _leaving_no_trace(units[unit], takes_effect):
                require_per_token(context, due, partial(run_alone, context, unit, call), has_mixer)


def probe_head(context: ForwardContext, forward: Callable[[Tensor], Tensor], hidden: Tensor) -> None:
    """For the output layer's `forward`, which is handed tiles of the labelled tokens."""
    changes = context.sharding.changes
    if due := [change for change in changes.of_head if change not in changes.harmless and change.kind == "code"]:
        template = PerToken(1, (1, 1, hidden.shape[-1]), hidden.dtype, hidden.device)
        require_per_token(context, due, lambda tokens: forward(template.make(tokens, 0)), True, "Set keep_logits=True")


def require_per_token(
    context: ForwardContext, changes: Sequence[Change], run: Run, few_tokens: bool, fix: str = ""
) -> None:
    sharding, lengths = context.sharding, MIXER_LENGTHS if few_tokens else LENGTHS
    culprit = " or ".join(change.description for change in changes[:3])
    advice = f"{fix or 'Make it treat each token alone'}, or load the model with another attention name."
    with (
        torch.no_grad(),
        RandomState(sharding.device).replayed(),
        recording_apart([]),
        shadowed(sharding, "settings", replace(sharding.settings, tile_tokens=lengths[0])),
        _DeterministicTrial(),
    ):
        try:
            # Rounding may send a token to another expert. It will not do so in the same place twice.
            differing = _differing(run, *lengths, first_token=0)
            mixes = bool(differing and differing & _differing(run, *lengths, first_token=2 * lengths[0]))
        except UnsupportedModelError:
            raise
        except Exception as error:
            raise UnsupportedModelError(
                f"With {culprit}, the model fails on another number of tokens ({type(error).__name__}: "
                f"{str(error).partition(chr(10))[0][:160]}). Each rank holds only its own tokens, as one row. {advice}"
            ) from error
    if mixes:
        raise UnsupportedModelError(
            f"With {culprit}, a token's result depends on other tokens or on its place in the row. Each rank holds "
            f"only its own tokens, as one row. {advice}"
        )
    sharding.changes.harmless.update(changes)


def _runs_on_a_shard(context: ForwardContext, unit: nn.Module) -> bool:
    layers = context.sharding.parts.layers
    if isinstance(context.embedding, LocalEmbedding):
        return True
    return unit is not context.sharding.parts.decoder and any(part in layers for part in unit.modules())


def _differing(run: Run, length: int, other_length: int, first_token: int) -> set[int]:
    """The places of the tokens whose results change with their company. Each token is in one of two other runs."""
    tokens, generator = torch.arange(length), torch.Generator().manual_seed(0)
    wanted, differing = _rows(run(first_token + tokens), length), set()
    for kept in (tokens[0::2], tokens[1::2]):
        places = torch.randperm(other_length, generator=generator)[: len(kept)]
        others = (length + torch.arange(other_length)).index_copy(0, places, kept)
        for got, reference in zip(_rows(run(first_token + others), other_length), wanted, strict=True):
            allowed = max(2 * torch.finfo(got.dtype).eps, _precision_of_products(got.device))
            got, reference = got.cpu()[places].double(), reference.cpu()[kept].double()
            differing.update(kept[(got - reference).norm(dim=1) > allowed * reference.norm(dim=1)].tolist())
    return differing


def _precision_of_products(device: torch.device) -> float:
    if torch.is_autocast_enabled(device.type):
        return 2 * torch.finfo(torch.get_autocast_dtype(device.type)).eps
    backend = torch.backends.mkldnn if device.type == "cpu" else torch.backends.cuda
    return 2e-5 if backend.matmul.fp32_precision in ("ieee", "none") else 1e-2  # type: ignore[attr-defined]


def _rows(result: Any, tokens: int) -> list[Tensor]:
    """Each tensor of a result that has an entry for each token, as `[tokens, any]`."""
    tensors = [torch.view_as_real(x) if x.is_complex() else x for x in tensors_in(result)]
    per_token = [x for x in tensors if x.is_floating_point() and tokens in x.shape]
    return [x.movedim(x.shape.index(tokens), 0).reshape(tokens, -1) for x in per_token]


@contextmanager
def _leaving_no_trace(changes: Sequence[Change], takes_effect: Callable[[Change], bool]) -> Iterator[None]:
    """Hooks that only look at a result see no made-up one, and what a forward stores on its module is put back."""
    with ExitStack() as stack:
        for change in changes:
            if not change.is_hook:
                stack.callback(vars(change.module).update, dict(vars(change.module)))
            elif change.kind == "hook" and not takes_effect(change):
                stack.enter_context(replaced_hook(forward_hooks(change.module), change.identity, lambda *_: None))
        yield


class _DeterministicTrial(TorchFunctionMode):
    """Takes chance out of the trial, and opens the gates that start shut: a weight near 0 gets values that show."""

    RANDOM = ("bernoulli", "bernoulli_", "normal", "normal_", "rand", "rand_like", "randn", "randn_like", "uniform_")
    MANAGING = re.compile(r".*[^_]_|__set.*|data.*|grad.*|is_.*|requires_grad|record_stream|.*storage")  # as engines do

    def __init__(self) -> None:
        super().__init__()
        self._opened: dict[Tensor, Tensor | None] = {}

    def __torch_function__(self, function: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        name, kwargs = getattr(function, "__name__", ""), kwargs or {}
        if name.startswith("dropout"):
            return args[0]
        if name in self.RANDOM and "generator" not in kwargs:
            return function(*args, **kwargs).fill_(0.5)
        if name == "__get__":
            name = function.__self__.__name__
        if not self.MANAGING.fullmatch(name):
            args, kwargs = map_tensors(self._open, (args, kwargs))
        return function(*args, **kwargs)

    def _open(self, weight: Tensor) -> Tensor:
        if type(weight) is not nn.Parameter or not weight.requires_grad or not weight.numel():
            return weight
        if weight not in self._opened:
            shut = weight.untyped_storage().size() > 0 and bool(weight.abs().max() < 0.01)
            values = torch.rand(weight.shape, generator=torch.Generator().manual_seed(0)) - 0.25 if shut else None
            self._opened[weight] = None if values is None else values.to(weight)
        opened = self._opened[weight]
        return weight if opened is None else opened
