"""TRL's trainers on groups: those that tests show to equal a plain run are adapted, and any other is refused."""

import functools
import inspect
import logging
from collections.abc import Callable
from contextvars import ContextVar
from types import ModuleType
from typing import Any, NamedTuple

import accelerate.utils
from torch import nn
from transformers import PreTrainedModel, Trainer, TrainingArguments

from sp_train.api import parallelize
from sp_train.comm.groups import Group, current_group
from sp_train.compat.imports import when_imported
from sp_train.compat.patching import patch, replace
from sp_train.compat.transformers import ATTENTION_NAMES, attention_name
from sp_train.errors import SequenceParallelError
from sp_train.models.parts import find_sharded
from sp_train.models.sharding import sharding_of
from sp_train.trainers import trl_rollouts
from sp_train.trainers.trainer import GroupTrainer, mix_in
from sp_train.trainers.trl_head import run_fused_head

logger = logging.getLogger("sp_train")

# tests/trainers/test_trl.py compares each of these with a plain run.
TESTED_TRAINERS = (
    "trl.trainer.sft_trainer.SFTTrainer",
    "trl.trainer.dpo_trainer.DPOTrainer",
    "trl.trainer.kto_trainer.KTOTrainer",
    "trl.trainer.reward_trainer.RewardTrainer",
    "trl.trainer.grpo_trainer.GRPOTrainer",
    "trl.trainer.rloo_trainer.RLOOTrainer",
    "trl.trainer.distillation_trainer.DistillationTrainer",
    "trl.experimental.cpo.cpo_trainer.CPOTrainer",
    "trl.experimental.gkd.gkd_trainer.GKDTrainer",
    "trl.experimental.gmpo.gmpo_trainer.GMPOTrainer",
    "trl.experimental.orpo.orpo_trainer.ORPOTrainer",
    "trl.experimental.bema_for_ref_model.dpo_trainer.DPOTrainer",
    "trl.experimental.distillation.DistillationTrainer",
    "trl.experimental.kto.KTOTrainer",
)
_BASE_TRAINER = "trl.trainer.base_trainer._BaseTrainer"  # it adds nothing to training


class _Construction(NamedTuple):
    """A TRL trainer whose `__init__` is running."""

    trainer: Trainer
    attention: str | None  # its model's `sp_` name


_construction: ContextVar[_Construction | None] = ContextVar("sp_train_trl_construction", default=None)


def install() -> None:
    when_imported("trl.*", _patch_module)
    when_imported("trl", _patch_loading)


def _patch_module(module: ModuleType) -> None:
    if vars(module).get("set_seed") is accelerate.utils.set_seed:
        patch(module, "set_seed", _set_seed)
    for member in list(vars(module).values()):
        if not inspect.isclass(member) or member.__module__ != module.__name__:
            continue
        if issubclass(member, Trainer) and "__init__" in vars(member):
            patch(member, "__init__", _trainer_init)
        elif issubclass(member, TrainingArguments):
            trl_rollouts.patch_config(member)


def _patch_loading(_: ModuleType) -> None:
    original = vars(PreTrainedModel)["from_pretrained"].__func__

    @functools.wraps(original)
    def from_pretrained(cls: type, *args: Any, **kwargs: Any) -> Any:
        chosen = kwargs.get("attn_implementation") or getattr(kwargs.get("config"), "_attn_implementation", None)
        construction = _construction.get()
        if construction and construction.attention and kwargs.get("device_map") == "auto":
            kwargs["device_map"] = None  # TRL's default on NPUs. It would spread each rank's copy over all of them.
        model = original(cls, *args, **kwargs)
        if construction and construction.attention and not chosen:
            _shard_if_supported(model, construction.attention)
        return model

    replace(PreTrainedModel, "from_pretrained", classmethod(from_pretrained))


def _shard_if_supported(model: PreTrainedModel, attention: str) -> None:
    """For a teacher or a reward model that TRL has loaded from a path. Unsharded, it only needs more memory."""
    default = attention_name(model.config)
    model.set_attn_implementation(attention)
    try:
        parallelize(model)
    except SequenceParallelError as error:
        model.set_attn_implementation(default)
        logger.warning("Every rank runs the whole of %s, which cannot be sharded: %s", model.name_or_path, error)


def _set_seed(original: Callable[..., None], seed: int, device_specific: bool = False, **kwargs: Any) -> None:
    """The online trainers give each device a seed of its own, for sampling."""
    construction = _construction.get()
    if device_specific and construction and isinstance(construction.trainer, GroupTrainer):
        return original(seed + construction.trainer.accelerator.process_index, **kwargs)
    return original(seed, device_specific, **kwargs)


def _trainer_init(original: Callable[..., None], trainer: Any, *args: Any, **kwargs: Any) -> None:
    """Runs around each TRL class's `__init__`. The innermost ends just after the Trainer's, and adapts the trainer."""
    call = inspect.signature(original).bind(trainer, *args, **kwargs).arguments
    attention = _requested_attention(call.get("model"), call.get("args"))
    if attention:  # now, since some replace the attention, or first connect to a server
        _refuse_untested(type(trainer), current_group())
    token = _construction.set(_Construction(trainer, attention))
    try:
        original(trainer, *args, **kwargs)
    finally:
        _construction.reset(token)
    if isinstance(trainer, TrlTrainer):
        return
    if isinstance(trainer, GroupTrainer):
        _refuse_untested(type(trainer), trainer.sp_sharding.group)
        mix_in(trainer, TrlTrainer)
        trl_rollouts.adapt(trainer)
    trl_rollouts.recount_generation_batch(trainer.args)


def _requested_attention(model: Any, args: Any) -> str | None:
    if isinstance(model, nn.Module):
        sharded = find_sharded(model)
        return None if sharded is None else attention_name(sharded.config.get_text_config())
    name = (getattr(args, "model_init_kwargs", None) or {}).get("attn_implementation")
    return name if isinstance(name, str) and name in ATTENTION_NAMES else None


def _refuse_untested(trainer_class: type, group: Group) -> None:
    """A user's subclass goes by the TRL classes that it is built on."""
    names = [f"{base.__module__}.{base.__name__}" for base in trainer_class.__mro__ if issubclass(base, Trainer)]
    untested = [name for name in names if name.startswith("trl.") and name not in (*TESTED_TRAINERS, _BASE_TRAINER)]
    if untested and group.size > 1:
        tested = ", ".join(dict.fromkeys(name.rpartition(".")[2] for name in TESTED_TRAINERS))
        raise SequenceParallelError(
            f"TRL's {untested[0].rpartition('.')[2]} has not been shown to equal a plain run on groups of ranks. Load "
            f"the model with another attention name, or use one of {tested}."
        )


class TrlTrainer(GroupTrainer):
    def sp_shard_models(self) -> list[nn.Module]:
        """By now TRL has given its models a `forward` of its own, which measures the labels by chunks."""
        models = super().sp_shard_models()
        for sharding in filter(None, map(sharding_of, models)):
            sharding.wrap_forward(sharding.parts.model, run_fused_head)
        return models
