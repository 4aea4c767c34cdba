"""The output folder. Whatever has its final name there is whole, and nothing is lost unasked.

    run.json          the settings of the run that owns the folder, and whether it has finished
    checkpoint-N/     written under .staging, flushed to disk, then renamed; renamed back before it is deleted
    config.json, ...  the final model, moved in from .staging before the run is marked as finished

Only rank 0 calls the methods here.
"""

import fcntl
import json
import os
import re
import shutil
from pathlib import Path
from typing import IO, Any, Literal

from sp_train.finetune.recipe import Recipe, RecipeError

Permission = Literal["resume", "overwrite"] | None

_MODEL_FILES = ("config.json", "adapter_config.json", "*.safetensors", "*.safetensors.index.json", "pytorch_model*")
# Settings, by prefix, that leave the weights as they are, and so may differ when a run goes on.
_FREE = (
    *("log", "eval", "save", "report_to", "run_name", "project", "trackio", "disable_tqdm", "hub_", "push_to_hub"),
    *("per_device_", "gradient_accumulation", "activation_checkpointing", "gradient_checkpointing", "torch_"),
    *("dataloader_num", "dataloader_p", "dataloader_multi", "ddp_", "include_", "use_cpu", "resume_from"),
)
# Settings that a checkpoint would override without a word, or that it could not be loaded under.
_BOUND = ("lora", "freeze_vision", "learning_rate", "optim", "adam_", "weight_decay", "stream layout")


def run_settings(recipe: Recipe, training: dict[str, Any], groups: int) -> dict[str, Any]:
    """What makes two commands the same run."""

    def source(name: str) -> str:
        path = Path(name).expanduser()
        size = f" ({path.stat().st_size} bytes)" if path.is_file() else ""
        return f"{path.resolve()}{size}" if path.exists() else name

    settings = {
        "model": source(recipe.model),
        "data": [source(name) for name in recipe.train_data],
        **vars(recipe.data_options),
        "lora": recipe.lora,
        "freeze_vision": recipe.freeze_vision,
        **{name: value for name, value in training.items() if not name.startswith(_FREE)},
    }
    if recipe.data_options.streaming and (workers := training.get("dataloader_num_workers", 0)) > 1:
        # Each worker fills whole rounds of micro-batches from its own share of the stream, so these set the order.
        settings["stream layout"] = f"{workers} workers, rounds of {groups * training['per_device_train_batch_size']}"
    return json.loads(json.dumps(settings, default=str))


class Output:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.staging = path / ".staging"
        self.record = path / "run.json"
        self.lock_file = path / ".lock"
        self._lock: IO | None = None

    def checkpoints(self) -> list[Path]:
        """Oldest first."""
        found = [path for path in self.path.glob("checkpoint-*") if re.fullmatch(r"checkpoint-\d+", path.name)]
        return sorted(found, key=lambda path: int(path.name.removeprefix("checkpoint-")))

    def claim(self, settings: dict[str, Any], permission: Permission) -> Path | None:
        """Takes the folder for this run, or refuses. Returns the checkpoint to go on from. It deletes nothing."""
        self._judge(settings, permission)  # so that a folder that is refused does not even get a lock file
        self._take_lock()
        return self._judge(settings, permission)

    def would_clear(self, folder: Path) -> bool:
        return folder.resolve() in [path.resolve() for path in (self.path, *self.checkpoints())]

    def begin(self, settings: dict[str, Any], clear: bool) -> None:
        self.discard_staging()
        if clear:
            self._clear()
        self._write_record({"settings": settings, "finished": False})

    def publish_checkpoint(self, name: str, limit: int | None, best: str | None) -> None:
        """Names a staged, flushed checkpoint. Only then are those over `limit` deleted, never it or the best."""
        (self.staging / name).rename(self.path / name)
        _fsync(self.path)
        checkpoints = self.checkpoints()
        spare = [path for path in checkpoints[:-1] if str(path) != best]
        if limit is not None and limit > 0:
            for path in spare[: max(len(checkpoints) - limit, 0)]:
                self._delete(path)
        self.discard_staging()

    def publish_model(self, name: str) -> None:
        flush(self.staging / name)
        # Without its config a folder does not load, so a model that is half moved in cannot be taken for whole.
        files = sorted((self.staging / name).iterdir(), key=lambda path: path.name in _MODEL_FILES)
        for path in reversed(files):
            self._delete(self.path / path.name)
        for path in files:
            path.rename(self.path / path.name)
        self._write_record((self._earlier() or {}) | {"finished": True, "files": [path.name for path in files]})
        self.discard_staging()

    def discard_staging(self) -> None:
        shutil.rmtree(self.staging, ignore_errors=True)

    def close(self) -> None:
        if self._lock is None:
            return
        if not self.record.exists():  # the run never began
            self.lock_file.unlink(missing_ok=True)
        self._lock.close()

    def _judge(self, settings: dict[str, Any], permission: Permission) -> Path | None:
        if permission == "overwrite":
            return None
        earlier, checkpoints = self._earlier(), self.checkpoints()
        ways_out = "Choose another --output, or pass --overwrite to delete it"
        if earlier is None:
            if taken := [*checkpoints, *self._model_files(), *self.path.glob(self.record.name)]:
                raise RecipeError(f"{self.path} holds other work ({taken[0].name}). {ways_out}.")
            return None
        if earlier["finished"] and not (permission == "resume" and checkpoints):
            further = ", or --resume to train it further" if checkpoints else ""
            raise RecipeError(f"{self.path} holds a finished run. {ways_out}{further}.")

        before = earlier["settings"]
        changed = [name for name in before | settings if before.get(name) != settings.get(name)]
        bound = [name for name in changed if name.startswith(_BOUND)]
        if checkpoints and (bound or (changed and permission != "resume")):
            differences = "; ".join(f"{name} was {before.get(name)}, is {settings.get(name)}" for name in changed)
            go_on = f"It cannot go on with another {bound[0]}" if bound else "Pass --resume to go on all the same"
            raise RecipeError(f"{self.path} holds a run with other settings: {differences}. {ways_out}. {go_on}.")
        return checkpoints[-1] if checkpoints else None

    def _clear(self) -> None:
        """Deletes an earlier run's checkpoints and model. Other files, such as logs and data, stay."""
        earlier = self._earlier() or {}
        for checkpoint in self.checkpoints():
            self._delete(checkpoint)
        for path in [*self._model_files(), *(self.path / Path(name).name for name in earlier.get("files", []))]:
            self._delete(path)

    def _take_lock(self) -> None:
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            lock = self.lock_file.open("a")
        except OSError as error:
            raise RecipeError(f"Cannot write to {self.path}: {error.strerror}. Choose another --output.") from error
        try:
            fcntl.lockf(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)  # the kernel drops it when we die
        except (BlockingIOError, PermissionError):
            lock.close()
            raise RecipeError(f"Another job is writing to {self.path}. Choose another --output.") from None
        except OSError:
            pass  # some cluster file systems have no locks
        self._lock = lock

    def _earlier(self) -> dict[str, Any] | None:
        try:
            record = json.loads(self.record.read_text())
        except (FileNotFoundError, NotADirectoryError, ValueError):
            return None
        return record if isinstance(record, dict) and {"settings", "finished"} <= record.keys() else None

    def _model_files(self) -> list[Path]:
        return [path for pattern in _MODEL_FILES for path in sorted(self.path.glob(pattern))]

    def _write_record(self, record: dict[str, Any]) -> None:
        self.staging.mkdir(exist_ok=True)
        staged = self.staging / self.record.name
        staged.write_text(json.dumps(record, indent=2) + "\n")
        _fsync(staged)
        staged.replace(self.record)
        _fsync(self.path)

    def _delete(self, path: Path) -> None:
        if path.is_dir() and not path.is_symlink():
            self.staging.mkdir(exist_ok=True)
            shutil.rmtree(path.rename(self.staging / f"deleted-{path.name}"))
        else:
            path.unlink(missing_ok=True)


def flush(folder: Path) -> None:
    """Waits until `folder` is on disk, so that a node that loses power cannot leave a named checkpoint empty."""
    for path in [*folder.rglob("*"), folder]:
        _fsync(path)


def _fsync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError:
        if not path.is_dir():  # some network file systems refuse folders
            raise
    finally:
        os.close(descriptor)
