"""The `generate` of a parallelized model: transformers' own, with a few of the model's methods shadowed meanwhile."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field
from inspect import signature
from typing import Any

import torch
from torch import nn
from transformers import GenerationConfig, GenerationMixin, PreTrainedModel
from transformers.distributed.fsdp import is_fsdp_managed_module

from sp_train.comm.agreement import disagreement
from sp_train.compat.patching import intercept, shadowed, surrounded
from sp_train.compat.transformers import steering_generation
from sp_train.compat.zero import is_partitioned
from sp_train.errors import BatchMismatchError, SequenceParallelError
from sp_train.models.generation.cache import ShardedCache
from sp_train.models.generation.lockstep import AgreedStop, first_ranks_randomness
from sp_train.models.generation.prefill import Chunking, prefill
from sp_train.models.generation.rows import choose_rows
from sp_train.models.generation.scoring import SCORING, Scoring
from sp_train.models.generation.step import step
from sp_train.models.sharding import Sharding, sharding_of

POSITIONAL = list(signature(GenerationMixin.generate).parameters)[1:]
# Each decoding mode that is refused, and the arguments that choose it.
MODES = {
    "beam_search": "num_beams",
    "beam_sample": "num_beams",
    "group_beam_search": "num_beams and num_beam_groups",
    "constrained_beam_search": "constraints and force_words_ids",
    "contrastive_search": "penalty_alpha",
    "dola_generation": "dola_layers",
    "assisted_generation": "assistant_model, prompt_lookup_num_tokens, assistant_early_exit and use_mtp",
}


def hook_generate(model: PreTrainedModel) -> None:
    intercept(model, generate, "generate")


def generate(model: PreTrainedModel, own: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """transformers' `generate`, with a sharded cache. Call it with the same arguments on all ranks of a group."""
    sharding = sharding_of(model)
    assert sharding is not None
    scoring = kwargs.pop(SCORING, None)
    arguments = dict(zip(POSITIONAL, args, strict=False), **kwargs)
    _check_agreement(sharding, arguments)
    _check_arguments(arguments)
    sharding.notice_changes()
    if lockstep := sharding.group.count > 1 and gathers_weights(model):
        kwargs["synced_gpus"] = True
    generation = Generation(sharding, arguments, lockstep, scoring)

    with ExitStack() as stack:
        stack.enter_context(surrounded(model, "forward", generation.forward))
        stack.enter_context(steering_generation(model, generation.configure, generation.encode, generation.stop))
        for module in model.modules():
            if getattr(module, "gradient_checkpointing", False):  # in training mode, such a layer drops its cache
                stack.enter_context(shadowed(module, "gradient_checkpointing", False))
        stack.enter_context(first_ranks_randomness(sharding.group, sharding.device))
        return own(*args, **kwargs)


@dataclass
class Generation:
    """One call of `generate`. Each method takes the model's own as its first argument."""

    sharding: Sharding
    arguments: dict[str, Any]
    lockstep: bool  # whether all groups must run equally many forwards
    scoring: Scoring | None
    config: GenerationConfig = field(init=False)  # transformers fills in its max_length later
    chunking: Chunking = field(init=False)
    agreement: AgreedStop = field(init=False)

    def configure(self, own: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        config, model_kwargs = own(*args, **kwargs)
        mode = config.get_generation_mode(self.arguments.get("assistant_model")).value
        if mode not in ("greedy_search", "sample"):
            raise SequenceParallelError(
                f"{mode} is not supported on a sharded cache: only greedy search and sampling are. Unset "
                f"{MODES.get(mode, 'its arguments')}, in the call and in model.generation_config."
            )
        _check_arguments({name: getattr(config, name) for name in ("cache_implementation", "token_healing")})
        if self.lockstep and self.sharding.adapter.media and config.num_return_sequences > 1:
            raise SequenceParallelError(
                "With num_return_sequences above 1, transformers runs the vision tower in some groups only, and under "
                "ZeRO-3 or FSDP the others would wait. Repeat the prompt in the batch instead."
            )
        chunk = config.prefill_chunk_size or self.sharding.settings.prefill_chunk
        if chunk is not None and (type(chunk) is not int or chunk < 1):
            raise SequenceParallelError(f"prefill_chunk_size={chunk!r} must be a whole number above 0.")
        self.config, self.chunking = config, Chunking(chunk, self.lockstep)
        config.prefill_chunk_size = None  # or transformers would cut the prompt too
        return config, model_kwargs

    def encode(self, own: Callable[..., Any], ids: Any, model_kwargs: dict[str, Any], name: str, config: Any) -> Any:
        """transformers would encode every image on every rank. An adapter divides them, in the forward."""
        adapter = self.sharding.adapter
        if adapter.media and config.num_return_sequences == 1:  # only features can be repeated
            return model_kwargs
        if any(model_kwargs.get(key) is not None for key in adapter.refused_inputs):  # for the forward to refuse
            return model_kwargs
        pixels = {key: model_kwargs[key] for key in self.sharding.host_keys if model_kwargs.get(key) is not None}
        return own(
            ids, model_kwargs | {key: value.to(self.sharding.device) for key, value in pixels.items()}, name, config
        )

    def stop(self, own: Callable[..., Any], *args: Any, **kwargs: Any) -> AgreedStop:
        self.agreement = AgreedStop(own(*args, **kwargs), self.sharding.group)
        return self.agreement

    def forward(self, own: Callable[..., Any], *args: Any, **inputs: Any) -> Any:
        inputs = dict(zip(signature(own).parameters, args, strict=False), **inputs) if args else inputs
        if isinstance(cache := inputs.get("cache"), ShardedCache):
            return step(self.sharding, own, inputs, cache)
        # Only the first forward scores. Some models make their cache anew later, and some have none.
        scoring = self.scoring if self.scoring and self.scoring.logprobs is None else None
        if not inputs.get("use_cache"):
            if scoring:
                scoring.add(own, inputs, torch.tensor(True))
            return own(**inputs)
        # transformers' own cache is still empty, and is dropped.
        outputs = prefill(self.sharding, own, inputs, self.chunking, self.config.num_return_sequences, scoring)
        cache = outputs["cache"]
        if (steps := self._most_steps(cache.get_seq_length())) > 0:
            generating = self.scoring.prompts if self.scoring else len(outputs.logits)
            choose_rows(self.sharding, cache, inputs, generating, steps, self._reads_all_logits())
        self.agreement.row_counts = None if cache.state.gathers_logits else cache.state.row_counts
        return outputs

    def _reads_all_logits(self) -> bool:
        """Whether the caller sees more than the tokens, or has code that may not treat each row by itself."""
        criteria = [own for own in self.arguments.get("stopping_criteria") or () if own is not self.scoring]
        if criteria or self.arguments.get("logits_processor") or self.arguments.get("streamer") is not None:
            return True
        config = self.config
        return bool(config.output_scores or config.output_logits or config.max_time or config.guidance_scale)

    def _most_steps(self, prompt_length: int) -> int:
        """How many forwards may follow the prefill."""
        return (self.config.max_new_tokens or self.config.max_length - prompt_length) - 1


def _check_agreement(sharding: Sharding, arguments: dict[str, Any]) -> None:
    """First of all: once the ranks are known to agree, any later error is raised on all of them."""
    entries = {"model.generation_config": sharding.parts.model.generation_config, **arguments}
    entries = {
        name: value.to_dict() if isinstance(value, GenerationConfig) else value
        for name, value in entries.items()
        if value is not None and name != "streamer"  # usually one rank prints
    }
    if difference := disagreement(entries, sharding.group):
        raise BatchMismatchError(f"Every rank of a group must call generate with the same arguments, but {difference}.")


def _check_arguments(arguments: dict[str, Any]) -> None:
    for name in ("cache", "past_key_values", "cache_params"):
        if arguments.get(name) is not None:
            raise SequenceParallelError(
                f"A parallelized model makes its own, sharded cache. Leave {name} out, and pass the whole prompt."
            )
    for name in ("custom_generate", "token_healing"):
        if arguments.get(name):
            raise SequenceParallelError(f"{name} is not supported on a sharded cache. Leave it out.")
    if (kind := arguments.get("cache_implementation")) not in (None, "dynamic", "hybrid"):
        raise SequenceParallelError(f"cache_implementation={kind!r} cannot be sharded. Set it to None.")


def gathers_weights(model: nn.Module) -> bool:
    """Whether a forward is a collective of the whole world. transformers knows of ZeRO-3 only under a Trainer."""
    return any(map(is_partitioned, model.parameters())) or any(map(is_fsdp_managed_module, model.modules()))
