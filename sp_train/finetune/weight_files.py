"""The files that hold a base model's weights, and the tensors in them that transformers does not load."""

import json
from contextlib import suppress
from pathlib import Path

from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor
from transformers import PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key
from transformers.modeling_utils import load_state_dict
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME, WEIGHTS_NAME, cached_file

from sp_train.models.loading.source import ModelSource


def source_files(source: ModelSource) -> dict[str, Path]:
    """The files that decide what the run starts from, by a name that is the same on every node."""
    files = {path.name: path for path in [*_found(source.base, "config.json"), *_weight_files(source.base)]}
    if adapter := source.adapter:
        for name in ("adapter_model.safetensors", "adapter_model.bin"):
            files |= {path.name: path for path in _found(adapter.name, name, adapter.subfolder or "")}
    return files


def carry_over_unloaded(source: ModelSource, folder: Path) -> None:
    """Adds the base's tensors of modules that the model lacks, such as its heads for multi-token prediction.

    The config still names them, and other programs load them. They become one more shard of the model in `folder`.
    """
    if source.published is None:
        return
    held = {name: path for path in _weight_files(source.base) for name in _names_in(path)}
    shards = {name: path.name for path in _weight_files(str(folder)) for name in _names_in(path)}
    wanted = [name for name in _unloaded(source.published, list(held)) if name not in shards]
    if not wanted:
        return
    tensors: dict[str, Tensor] = {}
    for path in {held[name] for name in wanted}:
        stored = load_state_dict(str(path))
        tensors |= {name: stored[name].contiguous().clone() for name in wanted if held[name] == path}
    save_file(tensors, folder / "model-carried-over.safetensors", metadata={"format": "pt"})

    if (folder / SAFE_WEIGHTS_NAME).exists():  # under that name, it would be taken for the whole model
        shards = dict.fromkeys(shards, (folder / SAFE_WEIGHTS_NAME).replace(folder / "model-trained.safetensors").name)
    shards |= dict.fromkeys(tensors, "model-carried-over.safetensors")
    size = sum((folder / name).stat().st_size for name in set(shards.values()))
    index = {"metadata": {"total_size": size}, "weight_map": shards}
    (folder / SAFE_WEIGHTS_INDEX_NAME).write_text(json.dumps(index, indent=2, sort_keys=True) + "\n")


def _unloaded(model: PreTrainedModel, names: list[str]) -> list[str]:
    conversions, own = get_model_conversion_mapping(model), model.state_dict()
    renamings = [each for each in conversions if isinstance(each, WeightRenaming)]
    converters = [each for each in conversions if isinstance(each, WeightConverter)]
    modules = dict(model.named_modules(remove_duplicate=False))

    def has_a_module(name: str) -> bool:
        renamed, _ = rename_source_key(name, renamings, converters, model.base_model_prefix, own)
        return any(key.rpartition(".")[0] in modules for key in (name, renamed, f"{model.base_model_prefix}.{name}"))

    return [name for name in names if not has_a_module(name)]


def _names_in(path: Path) -> list[str]:
    if path.suffix != ".safetensors":
        return list(load_state_dict(str(path), map_location="meta"))
    with safe_open(path, "pt") as file:
        return list(file.keys())


def _weight_files(model: str) -> list[Path]:
    """In the order in which transformers looks for them."""
    for name in (SAFE_WEIGHTS_NAME, WEIGHTS_NAME):
        if whole := _found(model, name):
            return whole
        for index in _found(model, f"{name}.index.json"):
            shards = sorted(set(json.loads(index.read_bytes())["weight_map"].values()))
            return [path for shard in shards for path in _found(model, shard)]
    return []


def _found(model: str, name: str, subfolder: str = "") -> list[Path]:
    """The file of a folder or of a model on the Hub, or nothing."""
    with suppress(OSError):
        if path := cached_file(model, name, subfolder=subfolder):
            return [Path(path)]
    return []
