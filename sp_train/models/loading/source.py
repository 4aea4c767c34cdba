"""What `--model` names: a model, or an adapter and its base. A checkpoint is one of the two."""

import copy
import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import nn
from transformers import (
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    PreTrainedConfig,
    PreTrainedModel,
)
from transformers.utils import has_file

from sp_train.compat.loading import load_by_whole_shapes
from sp_train.models.loading.adapter import BaseChanges, SavedAdapter
from sp_train.models.loading.errors import LoadError
from sp_train.models.loading.overrides import overridden
from sp_train.models.parts import trained_part


@dataclass(frozen=True)
class ModelSource:
    """Reading it loads no weights."""

    base: str
    adapter: SavedAdapter | None
    changes: BaseChanges
    config: PreTrainedConfig  # with the overrides
    skeleton: PreTrainedModel  # the base model on the meta device, with the overrides
    published: PreTrainedModel | None  # the same without them. None if it is only a part of what the files hold.
    trust_remote_code: bool

    @classmethod
    def read(
        cls, name: str, trust_remote_code: bool, overrides: dict[str, Any] | None = None, base: str | None = None
    ) -> "ModelSource":
        """`base` takes the place of the one that an adapter names."""
        name, adapter = _absolute(name), None
        try:
            adapter = SavedAdapter.find(name)
            base = _absolute(base or adapter.config.base_model_name_or_path or "") if adapter else name
            whole = AutoConfig.from_pretrained(base, trust_remote_code=trust_remote_code)
        except (OSError, ValueError) as error:
            what = f"{base}, the base_model_name_or_path of the adapter {name}" if adapter else f"the model {name}"
            raise LoadError(f"Cannot load {what}: {str(error).splitlines()[0]}") from error
        changes = adapter.base_changes if adapter else BaseChanges()
        if overrides and [overrides] != changes.config_overrides[-1:]:
            changes = replace(changes, config_overrides=[*changes.config_overrides, overrides])

        config = own = trained_part(whole)
        for each in changes.config_overrides:
            config = overridden(config, each)
        skeleton = unchanged = _skeleton(config, trust_remote_code)
        if config is not own:
            unchanged = _skeleton(own, trust_remote_code)
            _refuse_other_shapes(skeleton, unchanged)
        return cls(base, adapter, changes, config, skeleton, unchanged if own is whole else None, trust_remote_code)

    @property
    def processor_name(self) -> str:
        """An adapter's own processor may have new tokens or another chat template."""
        return self.adapter.name if self.adapter and has_file(self.adapter.name, "tokenizer_config.json") else self.base

    def with_tokens(self, new_tokens: Sequence[int]) -> "ModelSource":
        if new_tokens and self.adapter:
            raise LoadError(
                f"The adapter {self.adapter.name} has no rows for new tokens. Run `sp-train merge`, and add them to "
                "the result."
            )
        needed = max(new_tokens, default=-1) + 1
        if needed <= self.skeleton.get_input_embeddings().num_embeddings:  # many have rows to spare
            return self
        return replace(self, changes=replace(self.changes, vocab_size=needed))

    def new_skeleton(self, **options: Any) -> PreTrainedModel:
        """What `load_base` will give, but on the meta device."""
        return self._grown(_skeleton(self.config, self.trust_remote_code, **options), mean_resizing=False)

    def load_base(self, **options: Any) -> PreTrainedModel:
        """`options` are those of `from_pretrained`. The rows of new tokens start near the mean of the others."""
        load_by_whole_shapes()
        model = _auto_class(self.config).from_pretrained(
            self.base,
            config=copy.deepcopy(self.config),
            trust_remote_code=self.trust_remote_code,
            # By default transformers fetches kernels from the hub on a GPU, and fails on a node that cannot reach it.
            use_kernels=None if "USE_HUB_KERNELS" in os.environ else False,
            **options,
        )
        if self.adapter and has_file(self.adapter.name, "generation_config.json"):  # it may end on other tokens
            model.generation_config = type(model.generation_config).from_pretrained(self.adapter.name)
        return self._grown(model)

    def load(self, **options: Any) -> nn.Module:
        """The model as it is served: with its adapter on, if it has one."""
        model = self.load_base(**options)
        return self.adapter.attach(model, trainable=False) if self.adapter else model

    def _grown(self, model: PreTrainedModel, **options: Any) -> PreTrainedModel:
        if (self.changes.vocab_size or 0) > model.get_input_embeddings().num_embeddings:
            model.resize_token_embeddings(self.changes.vocab_size, **options)
        return model


def _auto_class(config: PreTrainedConfig) -> Any:
    return AutoModelForImageTextToText if type(config) in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING else AutoModelForCausalLM


def _skeleton(config: PreTrainedConfig, trust_remote_code: bool, **options: Any) -> PreTrainedModel:
    try:
        with torch.device("meta"):
            auto_class = _auto_class(config)
            return auto_class.from_config(copy.deepcopy(config), trust_remote_code=trust_remote_code, **options)
    except (ValueError, KeyError) as error:
        reason = str(error).splitlines()[0]
        raise LoadError(f"Cannot build {config.name_or_path} as a language model: {reason}") from error


def _refuse_other_shapes(changed: nn.Module, own: nn.Module) -> None:
    saved = dict(own.named_parameters())
    for name, parameter in changed.named_parameters():
        if name not in saved or saved[name].shape != parameter.shape:
            raise LoadError(f"With config_overrides, the model's weights have no {name} of {tuple(parameter.shape)}.")


def _absolute(name: str) -> str:
    """An adapter notes its base by this name, and is used from other folders."""
    path = Path(name).expanduser()
    return str(path.absolute()) if name and path.exists() else name
