"""What a parallelized model knows about itself, and how each of its calls begins."""

import inspect
import logging
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from types import MethodType
from typing import Any

import torch
from torch import nn

from sp_train.batch.partition import make_partition
from sp_train.batch.unpadded import UnpaddedBatch, unpad
from sp_train.comm.agreement import disagreement
from sp_train.comm.device import current_device
from sp_train.comm.groups import Group
from sp_train.errors import BatchMismatchError, SequenceParallelError, UnsupportedModelError
from sp_train.layout.cost import explain
from sp_train.memory.randomness import own_randomness
from sp_train.models.adapters import Adapter
from sp_train.models.context import ForwardContext, activate, active_context
from sp_train.models.logits import is_hooked
from sp_train.models.parts import ModelParts, is_checkpointed, strategy_of
from sp_train.settings import Settings

logger = logging.getLogger("sp_train")

# (sharding, module, its own forward, the arguments by name) -> the result
Around = Callable[["Sharding", nn.Module, Callable[..., Any], dict[str, Any]], Any]


@dataclass
class Sharding:
    parts: ModelParts
    adapter: Adapter
    settings: Settings
    group: Group
    _logged: set[str] = field(default_factory=set)

    @property
    def host_keys(self) -> tuple[str, ...]:
        return self.adapter.media.host_keys if self.adapter.media else ()

    @contextmanager
    def context(self, inputs: Mapping[str, Any]) -> Iterator[ForwardContext]:
        """The call in progress, or a new one if this is the model's outermost entry."""
        context = active_context()
        if context is not None and context.owner is self:
            yield context
        else:
            with activate(self._begin(inputs)) as context:
                yield context

    def _begin(self, inputs: Mapping[str, Any]) -> ForwardContext:
        model = self.parts.model
        strategy = strategy_of(model)
        # First of all: once the ranks are known to agree, any later error is raised on all of them.
        entries = {name: value for name, value in inputs.items() if value is not None}
        modes = {"attn_implementation": strategy, "train()": model.training, "no_grad()": torch.is_grad_enabled()}
        modes["hooks on the output layer"] = is_hooked(model.get_output_embeddings())
        if difference := disagreement(entries | modes, self.group):
            raise BatchMismatchError(
                f"Every rank of a group must be handed the same whole batch, but {difference}. Shard the data over "
                "groups and not ranks, as sp_train.group_sampler does, and seed any augmentation by group."
            )
        if strategy is None:
            raise SequenceParallelError('A parallelized model must keep an "sp_" attention name. Load it anew instead.')
        if inputs.get("output_attentions", getattr(model.config, "output_attentions", False)):
            raise SequenceParallelError("output_attentions cannot be had: no rank ever holds the attention weights.")
        if any(inputs.get(name) is not None for name in ("cache", "past_key_values")):
            raise SequenceParallelError("A parallelized model takes no cache of yours. Call model.generate instead.")

        unpadded = unpad(inputs)
        self._refuse_unsupported(entries, unpadded)

        like = torch.empty(0, dtype=self.parts.decoder.dtype, device=current_device())
        config = self.parts.decoder.config
        checkpointed = torch.is_grad_enabled() and is_checkpointed(self.parts.layers[0])
        partition, estimates = make_partition(unpadded, config, strategy, self.settings, self.group, like, checkpointed)
        if str(partition.layout) not in self._logged and self.group.rank == self.group.index == 0:
            self._logged.add(str(partition.layout))
            logger.info("sp_%s on %d tokens uses %s", strategy, len(partition.unpadded), explain(estimates))
        return ForwardContext(self, partition, self.settings)

    def _refuse_unsupported(self, inputs: Mapping[str, Any], unpadded: UnpaddedBatch) -> None:
        model = self.parts.model
        if refused := [name for name in self.adapter.refused_inputs if inputs.get(name, False) is not False]:
            raise UnsupportedModelError(
                f"{type(model).__name__} has not been shown to be exact with {refused[0]}. Leave it out, or say how to "
                f'shard the model with sp_train.register_adapter("{model.config.model_type}", ...).'
            )
        if any(
            getattr(config, "alora_invocation_tokens", None) for config in vars(model).get("peft_config", {}).values()
        ):
            raise UnsupportedModelError(
                "Activated LoRA (alora_invocation_tokens) counts tokens from the row's end, and each rank would count "
                "from its own. Use plain LoRA, or load the model with another attention name."
            )
        if unpadded.packed and not self.adapter.packing:
            raise UnsupportedModelError(
                f"{type(model).__name__} does not give packed documents what each would get alone. "
                "Give each document a row of its own."
            )

    def independent_dropout(self, module: nn.Module) -> AbstractContextManager[None]:
        """Ranks are usually seeded alike, and would drop the same entries of different tokens."""
        rates = [part.p for part in module.modules() if isinstance(part, nn.Dropout) and part.training]
        if module.training:
            tower = getattr(self.parts.model.config, "vision_config", None)
            for config in filter(None, (self.parts.decoder.config, tower)):
                rates += [rate for key, rate in vars(config).items() if "drop" in key or "jitter" in key]
        if not any(isinstance(rate, float) and rate > 0 for rate in rates):
            return nullcontext()
        return own_randomness(current_device(), self.group.index * self.group.size + self.group.rank)

    def wrap_forward(self, module: nn.Module, around: Around) -> None:
        """Puts `around` inside the module's hooks, where FSDP and ZeRO have its parameters ready.

        The state lives on the module and the wrapper is a bound method, so that a deep copy is a model of its own.
        """
        signature = inspect.signature(type(module).forward)
        positional = list(signature.parameters)[1:]

        @torch.compiler.disable
        def forward(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
            sharding, inner = vars(module)["_sp_train"]
            return around(sharding, module, inner[around], dict(zip(positional, args, strict=False), **kwargs))

        # The Trainer reads the signature. Accelerate follows `__wrapped__` to unwrap, and must stop here.
        vars(forward).pop("__wrapped__", None)
        vars(forward)["__signature__"] = signature
        _, inner = vars(module).setdefault("_sp_train", (self, {}))
        if around not in inner:
            inner[around], module.forward = module.forward, MethodType(forward, module)


def sharding_of(model: nn.Module) -> Sharding | None:
    """The sharding of a parallelized model, inside any wrappers."""
    return next((vars(module)["_sp_train"][0] for module in model.modules() if "_sp_train" in vars(module)), None)


def predicts_tokens(model: Any) -> bool:
    return model.can_generate() and accepts(model, "labels")


def accepts(module: nn.Module, argument: str) -> bool:
    return argument in inspect.signature(type(module).forward).parameters
