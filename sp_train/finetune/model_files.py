"""Writes a model's folder, so that what is served from it is what was trained."""

import copy
import json
import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import Tensor, nn
from transformers import GenerationConfig, PreTrainedConfig, PreTrainedModel

from sp_train.compat.patching import shadowed
from sp_train.data import DataOptions
from sp_train.finetune.weight_files import carry_over_unloaded
from sp_train.models.loading.adapter import SUBFOLDER
from sp_train.models.loading.source import ModelSource

SERVE_SCRIPT = "serve.sh"


@dataclass(frozen=True)
class ModelFiles:
    source: ModelSource
    processor: Any
    end_tokens: Sequence[int] = ()  # with which the training template ends an answer
    serve_script: str | None = None

    def write(self, model: Any, folder: Path, weights: dict[str, Tensor] | None = None) -> None:
        """A transformers model or a peft model's adapter. `weights` take the place of its own, which may be shards."""
        if isinstance(model, PreTrainedModel):
            self._write_model(model, folder, weights)
        else:
            changes = self.source.changes
            model.save_pretrained(str(folder / SUBFOLDER if changes else folder), state_dict=weights)
            if changes:
                changes.write(folder, self.source.base)
        # `save_pretrained` refuses settings that the base was loaded with, such as a temperature without do_sample.
        generation = self._generation_config(model)
        generation.to_json_file(folder / "generation_config.json", keys_to_pop=["compile_config"])
        self.processor.save_pretrained(folder)
        if self.serve_script:
            (folder / SERVE_SCRIPT).write_text(self.serve_script)

    def _write_model(self, model: PreTrainedModel, folder: Path, weights: dict[str, Tensor] | None) -> None:
        # With a distributed_config, transformers would gather the weights again.
        with (
            shadowed(model, "generation_config", GenerationConfig()),
            shadowed(model.config, "distributed_config", None),
        ):
            model.save_pretrained(folder, state_dict=weights and _tied_again(weights, model))
            config = copy.deepcopy(model.config)
        config.use_cache = getattr(self.source.config.get_text_config(), "use_cache", True)  # the Trainer clears it
        if weights:  # their dtype is the one that the layers computed in, and the model's may be a master copy's
            largest = max(weights.values(), key=Tensor.numel)
            for part in (config, *vars(config).values()):
                if isinstance(part, PreTrainedConfig):
                    part.dtype = largest.dtype
        config.save_pretrained(folder)
        if weights != {}:
            carry_over_unloaded(self.source, folder)

    def _generation_config(self, model: Any) -> GenerationConfig:
        generation = copy.deepcopy(model.generation_config)
        own = generation.eos_token_id
        own = own if isinstance(own, list) else [] if own is None else [own]
        if missing := [token for token in self.end_tokens if token not in own]:
            generation.eos_token_id = [*own, *missing]
        return generation


def serve_script(config: PreTrainedConfig, options: DataOptions, longest: int, has_videos: bool) -> str:
    """Starts vLLM, which samples a video's frames by its own rule, and counts tokens against the model's positions."""
    text, flags = config.get_text_config(), dict[str, Any]()
    length = max(longest, options.max_length or 0)
    if length > (getattr(text, "max_position_embeddings", None) or length):
        positions = {"max_position_embeddings": length}
        flags |= {
            "--max-model-len": length,
            "--hf-overrides": positions if text is config else {"text_config": positions},
        }
    if has_videos:  # its loaders call the limit max_frames or num_frames
        frames = {"fps": options.fps, "max_frames": options.max_frames, "num_frames": options.max_frames}
        flags["--media-io-kwargs"] = {"video": frames}
    if options.use_audio_in_video:
        flags["--mm-processor-kwargs"] = {"use_audio_in_video": True}
    words = "".join(f" {flag} {shlex.quote(json.dumps(value))}" for flag, value in flags.items())
    return (
        "#!/bin/sh\n"
        "# Serves the model in this folder as it was trained. Further arguments go to vLLM.\n"
        'model=$(dirname "$0")\n'
        'if [ -f "$model/adapter_config.json" ]; then\n'
        f"    echo 'This is an adapter. Run `sp-train merge` on it, and then the {SERVE_SCRIPT} of the result.' >&2\n"
        "    exit 1\n"
        "fi\n"
        f'exec vllm serve "$model"{words} "$@"\n'
    )


def _tied_again(weights: dict[str, Tensor], model: nn.Module) -> dict[str, Tensor]:
    """The engine hands over a copy of a parameter under each of its names, and transformers would save them all."""
    copies: dict[nn.Parameter, Tensor] = {}
    named = model.named_parameters(remove_duplicate=False)
    return weights | {name: copies.setdefault(parameter, weights[name]) for name, parameter in named if name in weights}
