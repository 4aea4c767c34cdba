"""Lets a model in: by a registered adapter, by the table of tested families, or by the check on a shrunken copy."""

import copy
from collections.abc import Iterable

import torch
from torch import nn
from transformers import PreTrainedModel

from sp_train.comm.groups import current_group
from sp_train.compat.copies import apart_from_the_job, from_config
from sp_train.compat.transformers import ATTENTION_NAMES
from sp_train.compat.versions import is_newer_than_tested
from sp_train.errors import SequenceParallelError
from sp_train.models.adapters import Adapter, registered_adapter
from sp_train.models.changes import code_of
from sp_train.models.families.tested import tested_adapter
from sp_train.models.parallelize import refuse_unsharded_parts, shard
from sp_train.models.parts import ModelParts, find_parts, find_sharded
from sp_train.models.sharding import sharding_of
from sp_train.settings import current_settings
from sp_train.verify.verdict import checked_adapter, confirmed_adapter, subject_of


def find_and_shard(model: nn.Module) -> None:
    group = current_group()
    if sharding_of(model):
        return
    found = find_sharded(model)
    if found is None:
        raise SequenceParallelError(
            f"{type(model).__name__} holds no transformers model with an sp_ attention name. Load it with "
            f'attn_implementation="sp_auto" (or {", ".join(list(ATTENTION_NAMES)[1:])}) after sp_train.enable().'
        )
    adapter = adapter_for(find_parts(found))
    shard(found, adapter, current_settings(), group, _trusted_code(found))


def _trusted_code(model: PreTrainedModel) -> frozenset[object] | None:
    """A registered adapter speaks for the model as it is. The check has seen only what the configuration builds."""
    if registered_adapter(model.config.model_type):
        return None
    if tested_adapter(model.config) and not _has_foreign_code(find_parts(model)):
        return frozenset()
    subject = subject_of(find_parts(model))
    with apart_from_the_job(), torch.device("meta"):
        return code_of(from_config(type(subject), copy.deepcopy(subject.config), "eager"))


def adapter_for(parts: ModelParts) -> Adapter:
    model_type = parts.model.config.model_type
    if adapter := registered_adapter(model_type):
        return adapter
    if (adapter := tested_adapter(parts.model.config)) and not _has_foreign_code(parts):
        return confirmed_adapter(parts, adapter) if is_newer_than_tested("transformers") else adapter
    refuse_unsharded_parts(parts, Adapter())
    return checked_adapter(parts)


def _has_foreign_code(parts: ModelParts) -> bool:
    """Remote code and subclasses often keep the model_type of a family that they differ from."""

    def packages(modules: Iterable[nn.Module]) -> set[str]:
        return {type(module).__module__.partition(".")[0] for module in modules}

    authors = packages([parts.model, parts.backbone, parts.decoder]) - {"transformers", "torch"}
    return bool(authors & packages(parts.backbone.modules()))
