"""Folds an adapter into its base model."""

import json
import tempfile
import warnings
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel
from transformers.trainer_utils import align_special_tokens
from transformers.utils import cached_file

from sp_train.data import load_processor
from sp_train.finetune.model_files import SERVE_SCRIPT, ModelFiles
from sp_train.finetune.output import RECORD, flush, record_of
from sp_train.finetune.recipe import RecipeError
from sp_train.models.loading.source import ModelSource
from sp_train.models.parts import output_layer


def merge(adapter: str, output: Path, base: str | None = None, trust_remote_code: bool = False) -> None:
    """Writes a model that plain transformers loads, in the base's dtype, to the new folder `output`."""
    if output.exists() and (not output.is_dir() or any(output.iterdir())):
        raise RecipeError(f"{output} is not empty. Choose another --output.")
    source = ModelSource.read(adapter, trust_remote_code, base=base)
    if source.adapter is None:
        raise RecipeError(f"{adapter} has no adapter_config.json, so there is nothing to merge.")
    processor, script = load_processor(source.processor_name, trust_remote_code=trust_remote_code), None
    with suppress(OSError):  # an adapter from elsewhere has none
        script = Path(cached_file(source.adapter.name, SERVE_SCRIPT)).read_text()
    try:
        output.parent.mkdir(parents=True, exist_ok=True)
        staging = tempfile.TemporaryDirectory(dir=output.parent, prefix=".merging-")
    except OSError as error:
        raise RecipeError(f"Cannot write to {output}: {error.strerror}. Choose another --output.") from error

    with staging:
        model = _merged(source)
        align_special_tokens(model, processor)  # a new chat template may end its turns with another token
        folder = Path(staging.name, "model")
        ModelFiles(source, processor, serve_script=script).write(model, folder)
        if record := record_of(Path(source.adapter.name)):  # it has the media options
            (folder / RECORD).write_text(json.dumps({"settings": record["settings"], "finished": True}, indent=2))
        flush(folder)
        folder.replace(output)


def _merged(source: ModelSource) -> PreTrainedModel:
    """An adapter on a tied output layer changes that layer alone. So the tie is kept only if it still holds."""
    assert source.adapter is not None
    base = source.load_base()
    embedding, head = base.get_input_embeddings(), output_layer(base)
    adapted: Any = source.adapter.attach(base, trainable=False)
    is_tied = head.weight is embedding.weight
    if is_tied:
        head.weight = nn.Parameter(head.weight.detach().clone(), requires_grad=False)
    with warnings.catch_warnings(action="ignore", category=UserWarning):  # peft warns that the tie is cut
        model = adapted.merge_and_unload(safe_merge=True)

    if is_tied:
        embedding, head = model.get_input_embeddings(), output_layer(model)
        still_holds = torch.equal(head.weight, embedding.weight)
        model.config.tie_word_embeddings = model.config.get_text_config().tie_word_embeddings = still_holds
        if still_holds:
            head.weight = embedding.weight
    return model
