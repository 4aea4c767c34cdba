"""What a parallelized model knows about itself."""

import inspect
import logging
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel

from sp_train.comm.groups import Group
from sp_train.compat.patching import intercept, shadowed
from sp_train.compat.zero import whole_shape
from sp_train.memory.randomness import own_randomness
from sp_train.models.adapters import Adapter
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
    mixers: list[nn.Module]  # the modules that mix tokens by other means than a range mask
    # Whether each document gets the rotary scaling and the router's loss that it would get alone. In the plain model
    # both depend on the rest of the batch.
    per_sample: bool = False
    _logged: set[str] = field(default_factory=set)

    @property
    def host_keys(self) -> tuple[str, ...]:
        return self.adapter.media.host_keys if self.adapter.media else ()

    @property
    def device(self) -> torch.device:
        """Where the layers compute. Weights that FSDP has offloaded lie on the host, and its buffers do not."""
        decoder = self.parts.decoder
        return next(decoder.buffers(), next(decoder.parameters())).device

    @property
    def embedding_width(self) -> int:
        return whole_shape(self.parts.decoder.get_input_embeddings().weight)[1]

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
        if key not in self._logged and self.group.rank == self.group.index == 0:
            self._logged.add(key)
            logger.info(message)

    def wrap_forward(self, module: nn.Module, around: Around) -> None:
        """Puts `around` inside the module's hooks, where FSDP and ZeRO have its parameters ready."""
        vars(module)["_sp_train"] = self
        intercept(module, _ByName(around))


@dataclass(frozen=True)
class _ByName:
    """Hands `around` a forward's arguments by name."""

    around: Around

    @torch.compiler.disable
    def __call__(self, module: PreTrainedModel, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        names = list(inspect.signature(type(module).forward).parameters)[1:] if args else []
        return self.around(vars(module)["_sp_train"], module, forward, dict(zip(names, args, strict=False), **kwargs))


def sharding_of(model: nn.Module) -> Sharding | None:
    """The sharding of a parallelized model, inside any wrappers."""
    return next((vars(module)["_sp_train"] for module in model.modules() if "_sp_train" in vars(module)), None)


@contextmanager
def keeping_logits(sharding: Sharding) -> Iterator[None]:
    with shadowed(sharding, "settings", replace(sharding.settings, keep_logits=True)):
        yield


def predicts_tokens(model: PreTrainedModel) -> bool:
    return model.can_generate() and accepts(model, "labels")


def accepts(module: nn.Module, argument: str) -> bool:
    return argument in inspect.signature(type(module).forward).parameters
