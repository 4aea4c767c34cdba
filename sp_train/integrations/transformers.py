"""Every change that `enable` makes to another library. None touches a model with another attention name."""

import functools
import importlib.util
import inspect
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel

from sp_train.comm.groups import current_group
from sp_train.errors import SequenceParallelError
from sp_train.integrations.deepspeed import TOTAL, for_engine
from sp_train.models.attention import ATTENTION_NAMES, sharded_attention
from sp_train.models.layers import tiled_modules
from sp_train.models.masks import sharded_mask
from sp_train.models.parts import find_sharded
from sp_train.models.sharding import sharding_of
from sp_train.settings import SECTION, read_config


def install(undo: ExitStack) -> None:
    for interface, function in ((AttentionInterface, sharded_attention), (AttentionMaskInterface, sharded_mask)):
        for name in ATTENTION_NAMES:
            interface.register(name, function)
            undo.callback(interface._global_mapping.pop, name, None)

    _wrap(undo, PreTrainedModel, "get_correct_attn_implementation", functools.partial(_attention_name, undo))

    if importlib.util.find_spec("accelerate"):
        from transformers import Trainer
        from transformers.integrations.deepspeed import HfTrainerDeepSpeedConfig

        _wrap(undo, Trainer, "__init__", _trainer_init)
        _wrap(undo, HfTrainerDeepSpeedConfig, "trainer_config_process", _trainer_config_process)


def install_deepspeed(undo: ExitStack) -> None:
    import deepspeed

    if not hasattr(deepspeed.initialize, "_sp_train"):
        _wrap(undo, deepspeed, "initialize", _deepspeed_initialize)


def _wrap(undo: ExitStack, owner: Any, name: str, around: Callable[..., Any]) -> None:
    original = getattr(owner, name)

    @functools.wraps(original)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        return around(original, *args, **kwargs)

    vars(wrapper)["_sp_train"] = True
    setattr(owner, name, wrapper)
    undo.callback(setattr, owner, name, original)


def _attention_name(undo: ExitStack, original: Callable[..., str], model: Any, *args: Any, **kwargs: Any) -> str:
    """Older models look their attention class up by name. They get the eager one, and the check judges the result."""
    name = original(model, *args, **kwargs)
    if name in ATTENTION_NAMES:
        for key, classes in getattr(inspect.getmodule(type(model)), "__dict__", {}).items():
            if key.endswith("ATTENTION_CLASSES") and "eager" in classes and name not in classes:
                classes[name] = classes["eager"]
                undo.callback(classes.pop, name)
    return name


def _trainer_init(original: Callable[..., None], trainer: Any, *args: Any, **kwargs: Any) -> None:
    from sp_train.integrations.trainer import adopt

    original(trainer, *args, **kwargs)
    if find_sharded(trainer.model):
        adopt(trainer)


def _trainer_config_process(
    original: Callable[..., None], hf_config: Any, args: Any, *rest: Any, **kwargs: Any
) -> None:
    """Runs as TrainingArguments is made: before the weights load, and before ZeRO-3's loader reads the batch size."""
    from sp_train.integrations.trainer import settle_batch_size

    total = vars(hf_config).setdefault("sp_written", dict(hf_config.config)).get(TOTAL)
    plain = args.world_size * args.per_device_train_batch_size * args.gradient_accumulation_steps
    # The model is not known yet. A size that suits a plain run may be meant for one, unless the JSON says otherwise.
    if isinstance(total, int) and (total != plain or SECTION in hf_config.config):
        settle_batch_size(hf_config, total, args, current_group())
    original(hf_config, args, *rest, **kwargs)


def _deepspeed_initialize(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    from deepspeed.utils import set_z3_leaf_module

    call = inspect.signature(original).bind(*args, **kwargs).arguments
    model, namespace = call.get("model"), call.get("args")
    config = call.get("config") or call.get("config_params") or getattr(namespace, "deepspeed_config", None)
    sharding = None if model is None else sharding_of(model)
    from_transformers = model is not None and any(hasattr(module, "config") for module in model.modules())
    # A model that is not from transformers may use the operator. Only the JSON's section can say so.
    if config is None or not (sharding or (not from_transformers and SECTION in read_config(config))):
        return original(*args, **kwargs)

    for name in ("mpu", "mesh_param", "training_data"):
        if call.get(name) is not None:
            raise SequenceParallelError(
                f"Leave {name} out of deepspeed.initialize: the engine must treat all ranks alike, and data must be "
                "sharded over groups, with sp_train.group_sampler."
            )
    for module in tiled_modules(sharding) if sharding else ():
        set_z3_leaf_module(module, True)
    if getattr(namespace, "deepspeed_config", None):
        call["args"] = type(namespace)(**vars(namespace) | {"deepspeed_config": None})
    return original(
        **call | {"config": for_engine(read_config(config), sharding.group if sharding else current_group())}
    )
