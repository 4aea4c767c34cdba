"""The public functions for Hugging Face models. They import transformers when called, so `import sp_train` doesn't."""

from collections.abc import Callable, Mapping, Sized
from typing import Any, TypeVar

import torch.distributed as dist
from torch import Tensor, nn
from torch.utils.data import DistributedSampler

from sp_train.comm.groups import current_group
from sp_train.compat.diffusers import is_diffusers_model
from sp_train.errors import SequenceParallelError

Model = TypeVar("Model", bound=nn.Module)


def parallelize(model: Model, *, strategy: str | None = None) -> Model:
    """Shards a transformers model that was loaded with an `sp_` attention name, or a diffusers transformer.

    Call it on every rank, before wrapping the model in DeepSpeed, DDP or FSDP. It works in place, is harmless when
    called twice, and changes no parameter's name.

    Args:
        model: The model, or a wrapper such as peft's.
        strategy: For a diffusers model, which has no attention name: "auto", "ulysses", "allgather" or "ring".
    """
    from sp_train.models.parts import find_sharded
    from sp_train.verify.admission import find_and_shard
    from sp_train.verify.diffusion.admission import admit

    if any(map(is_diffusers_model, model.modules())) and find_sharded(model) is None:
        admit(model, strategy or "auto")
    elif strategy is None:
        find_and_shard(model)
    else:
        raise SequenceParallelError(
            f"strategy= is for diffusers models. Load {type(model).__name__} with the strategy in its attention name, "
            'as in attn_implementation="sp_ring".'
        )
    return model


def replicate_mixer(module: nn.Module) -> None:
    """For `Adapter.mixers`. It suits any module from `hidden_states` `[batch, tokens, width]` to the same.

    The module is called on each document alone, with no mask. Its own work and memory do not divide.
    """
    from sp_train.models.mixers.replicated import replicate

    replicate(module)


def group_sampler(
    dataset: Sized, *, shuffle: bool = True, seed: int = 0, drop_last: bool = False
) -> DistributedSampler:
    """A `DistributedSampler` over groups: the ranks of a group get the same samples.

    The arguments are that class's own. Call `set_epoch` as usual.
    """
    group = current_group()
    return DistributedSampler(dataset, group.count, group.index, shuffle, seed, drop_last)  # type: ignore[arg-type]


def data_parallel_group() -> dist.ProcessGroup:
    """A process group with one rank of each group, in the groups' order: what the world is to a plain run.

    Pass it as `group=` to `torch.distributed`'s collectives, `get_rank` and `get_world_size`.
    """
    across = current_group().across
    assert across is not None
    return across


def token_logprobs(model: nn.Module, batch: Mapping[str, Any], *, temperature: float = 1.0) -> Tensor:
    """The log-probability of each label, differentiable and on every rank. No whole logits are ever made.

    Args:
        model: A parallelized language model, inside any engine's wrapper.
        batch: Its arguments, with `labels` `[batch, tokens]`: the ids, unshifted, and -100 where no value is wanted.
        temperature: What the logits are divided by.

    Returns:
        `[batch, tokens - 1]`, in fp32: the values for `labels[:, 1:]`, and 0 where those are ignored.
    """

    def logprobs(logits: Tensor, targets: Tensor) -> Tensor:
        return -nn.functional.cross_entropy(logits, targets, reduction="none")

    return _per_token(model, batch, temperature, logprobs)


def token_entropy(model: nn.Module, batch: Mapping[str, Any], *, temperature: float = 1.0) -> Tensor:
    """`[batch, tokens - 1]` entropies, in nats, of the distributions that `token_logprobs` reads its values from.

    It takes the same arguments.
    """

    def entropy(logits: Tensor, targets: Tensor) -> Tensor:
        logprobs = logits.log_softmax(-1)
        return -(logprobs.exp() * logprobs.nan_to_num(nan=float("nan"), neginf=0.0)).sum(-1)

    return _per_token(model, batch, temperature, entropy)


def _per_token(
    model: nn.Module, batch: Mapping[str, Any], temperature: float, per_token_fn: Callable[[Tensor, Tensor], Tensor]
) -> Tensor:
    from sp_train.models.hooks.masks import NOT_PARALLELIZED
    from sp_train.models.loss.language_model import PER_TOKEN_FN
    from sp_train.models.sharding import sharding_of

    sharding = sharding_of(model)
    if sharding is None:
        raise SequenceParallelError(NOT_PARALLELIZED)
    if not sharding.parts.model.can_generate():
        raise SequenceParallelError(f"{type(sharding.parts.model).__name__} has no language-model head.")
    if batch.get("labels") is None:
        raise SequenceParallelError('The batch needs "labels": the token ids, with -100 where no value is wanted.')
    if not temperature > 0:
        raise SequenceParallelError(f"temperature={temperature} must be above 0.")

    def tempered(logits: Tensor, targets: Tensor) -> Tensor:
        return per_token_fn(logits if temperature == 1 else logits / temperature, targets)

    return model(**{**batch, "return_dict": True, PER_TOKEN_FN: tempered}).logits[:, :-1]
