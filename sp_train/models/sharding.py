"""What a parallelized model knows about itself."""

import inspect
import logging
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from functools import cache, partial
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel

from sp_train.batch.media import has_media
from sp_train.comm.groups import Group
from sp_train.compat.patching import intercept, reclaim, shadowed
from sp_train.compat.torch import CALL
from sp_train.compat.zero import is_zero3_leaf, whole_shape
from sp_train.memory.randomness import own_randomness
from sp_train.models.adapters import Adapter
from sp_train.models.changes import Changes, Snapshot
from sp_train.models.parts import ModelParts
from sp_train.settings import Settings

logger = logging.getLogger("sp_train")

Inputs = dict[str, Any]  # a forward's arguments, by name
# (sharding, module, its own forward, the arguments) -> the result
Around = Callable[["Sharding", PreTrainedModel, Callable[..., Any], Inputs], Any]


@dataclass(eq=False)
class Sharding:
    parts: ModelParts
    adapter: Adapter
    settings: Settings
    group: Group
    readmit: Callable[["Sharding"], None]  # looks whether the model has changed, and if so hooks it again
    admitted: Adapter  # `adapter` is this one, or a more cautious form of it for a model that has been changed
    trusted_code: frozenset[object]  # what `admitted` covers
    mixers: list[nn.Module] = field(default_factory=list)  # they mix tokens by other means than a range mask
    changes: Changes = field(default_factory=Changes)
    snapshot: Snapshot | None = None
    was_training: bool = False  # in the latest call
    backbone_calls: list[Any] | None = None  # their contexts, while a user's forward runs around the backbone
    # Whether each document gets the rotary scaling and the router's loss that it would get alone. In the plain model
    # both depend on the rest of the batch.
    per_sample: bool = False
    _logged: set[str] = field(default_factory=set)

    @property
    def host_keys(self) -> tuple[str, ...]:
        return self.adapter.media.host_keys if self.adapter.media else ()

    def embeds_own_tokens(self, inputs: Inputs) -> bool:
        """Media that the adapter cannot divide are merged by the model itself, which needs all their placeholders."""
        return self.adapter.lean and (self.adapter.media is not None or not has_media(inputs))

    @property
    def device(self) -> torch.device:
        """Where the layers compute. Weights that FSDP has offloaded lie on the host, and its buffers do not."""
        decoder = self.parts.decoder
        return next(decoder.buffers(), next(decoder.parameters())).device

    @property
    def embedding_width(self) -> int:
        return whole_shape(self.parts.decoder.get_input_embeddings().weight)[1]

    def notice_changes(self) -> None:
        """Call it at the start of any use of the model. With no change it takes about a microsecond a module."""
        if self.backbone_calls is None:
            self.readmit(self)

    def may_tile(self, module: nn.Module) -> bool:
        """Whether ranks may call its parts unequally often, and again in backward."""
        return is_zero3_leaf(module) and module not in self.changes.untiled

    def drops_out(self, module: nn.Module) -> bool:
        """Whether this part of the model draws random numbers, in the mode that it is in."""
        rates = [part.p for part in module.modules() if isinstance(part, nn.Dropout) and part.training]
        if module.training:
            towers = (getattr(self.parts.model.config, name, None) for name in ("vision_config", "audio_config"))
            for config in filter(None, (self.parts.decoder.config, *towers)):
                rates += [rate for key, rate in vars(config).items() if "drop" in key or "jitter" in key]
        return any(isinstance(rate, float) and rate > 0 for rate in rates)

    def independent_dropout(self, module: nn.Module) -> AbstractContextManager[None]:
        """Ranks are usually seeded alike, and would drop the same entries of different tokens."""
        if not self.drops_out(module):
            return nullcontext()
        return own_randomness(self.device, self.group.index * self.group.size + self.group.rank)

    def log_once(self, key: str, message: str) -> None:
        if self._is_news(key):
            logger.info(message)

    def warn_once(self, key: str, message: str) -> None:
        if self._is_news(key):
            logger.warning(message)

    def _is_news(self, key: str) -> bool:
        """On the job's first rank only."""
        news = key not in self._logged and self.group.rank == self.group.index == 0
        self._logged.add(key)
        return news

    def wrap_forward(self, module: nn.Module, around: Around) -> None:
        """Puts `around` inside the module's hooks, where FSDP and ZeRO have its parameters ready."""
        vars(module)["_sp_train"] = self
        intercept(module, _ByName(around))
        intercept(module, _reclaim_forward, CALL)


@partial(torch.compiler.disable, recursive=False)
def _reclaim_forward(module: nn.Module, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Liger and others assign a new forward. A pre-hook would be too late, since the call has looked it up by then."""
    # TRL assigns one for a single call with other arguments, to run a method of its own inside an engine's wrapper.
    if not args or isinstance(args[0], torch.Tensor | None):
        reclaim(module)
    return call(*args, **kwargs)


@dataclass(frozen=True)
class _ByName:
    """Hands `around` a forward's arguments by name."""

    around: Around

    @torch.compiler.disable
    def __call__(self, module: PreTrainedModel, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        names = argument_names(type(module))[: len(args)] if args else []
        if len(names) < len(args):  # a patch takes more than the class does, and we cannot name them
            return forward(*args, **kwargs)

        def by_name(**inputs: Any) -> Any:  # a patch may have other names for what it is handed by position
            return forward(*[inputs.pop(name, None) for name in names], **inputs)

        return self.around(vars(module)["_sp_train"], module, by_name, dict(zip(names, args, strict=True), **kwargs))


def argument_names(kind: type[nn.Module]) -> list[str]:
    """Of those that a forward takes by position. A subclass that takes `*args` hands them on to its base."""
    for base in kind.__mro__:
        parameters = list(_parameters(base.forward).values())[1:] if issubclass(base, nn.Module) else []
        if parameters and all(one.kind is not one.VAR_POSITIONAL for one in parameters):
            return [one.name for one in parameters if one.kind is one.POSITIONAL_OR_KEYWORD]
    return []


def sharding_of(model: nn.Module) -> Sharding | None:
    """The sharding of a parallelized model, inside any wrappers."""
    return next((vars(module)["_sp_train"] for module in model.modules() if "_sp_train" in vars(module)), None)


@contextmanager
def keeping_logits(sharding: Sharding) -> Iterator[None]:
    with shadowed(sharding, "settings", replace(sharding.settings, keep_logits=True)):
        yield


def predicts_tokens(model: PreTrainedModel) -> bool:
    """A subclass may take its labels in `**kwargs`, so its bases count too."""
    bases: list[Any] = [base for base in type(model).__mro__ if issubclass(base, PreTrainedModel)]
    return model.can_generate() and any("labels" in _parameters(base.forward) for base in bases)


def accepts(module: nn.Module, argument: str) -> bool:
    return argument in _parameters(type(module).forward)


@cache
def _parameters(function: Callable[..., Any]) -> Mapping[str, inspect.Parameter]:
    return inspect.signature(function).parameters
