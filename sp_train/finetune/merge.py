"""Folds an adapter into its base model."""

import tempfile
from pathlib import Path

from transformers.trainer_utils import align_special_tokens

from sp_train.data import load_processor
from sp_train.finetune.output import flush
from sp_train.finetune.recipe import RecipeError
from sp_train.models.loading.source import ModelSource


def merge(adapter: str, output: Path, base: str | None = None, trust_remote_code: bool = False) -> None:
    """Writes a model that plain transformers loads, in the base's dtype, to the new folder `output`."""
    if output.exists() and (not output.is_dir() or any(output.iterdir())):
        raise RecipeError(f"{output} is not empty. Choose another --output.")
    source = ModelSource.read(adapter, trust_remote_code, base=base)
    if source.adapter is None:
        raise RecipeError(f"{adapter} has no adapter_config.json, so there is nothing to merge.")
    processor = load_processor(source.processor_name, trust_remote_code=trust_remote_code)
    try:
        output.parent.mkdir(parents=True, exist_ok=True)
        staging = tempfile.TemporaryDirectory(dir=output.parent, prefix=".merging-")
    except OSError as error:
        raise RecipeError(f"Cannot write to {output}: {error.strerror}. Choose another --output.") from error

    with staging:
        model = source.load().merge_and_unload(safe_merge=True)
        align_special_tokens(model, processor)  # a new chat template may end its turns with another token
        folder = Path(staging.name, "model")
        model.save_pretrained(folder)
        processor.save_pretrained(folder)
        flush(folder)
        folder.replace(output)
