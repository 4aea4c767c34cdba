"""The output folder. Whatever has its final name there is whole, and nothing is lost unasked.

    run.json          the settings of the run that owns the folder, and whether it has finished
    checkpoint-N/     written under .staging, flushed to disk, then renamed; renamed back before it is deleted
    damaged-*/        a checkpoint that failed its check; it is never read or deleted again
    config.json, ...  the final model, moved in from .staging before the run is marked as finished

Only rank 0 calls the methods here.
"""

import itertools
import json
import os
import re
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal

import filelock

from sp_train.finetune.identity import FIXED_BY_CHECKPOINT, differences
from sp_train.finetune.recipe import RecipeError

Permission = Literal["resume", "overwrite"] | None

RECORD = "run.json"
# The data options that say how a trained model is to be shown its input.
_SERVED = (
    *("fps", "max_frames", "max_pixels", "use_audio_in_video", "image_kwargs", "video_kwargs"),
    *("prompt_template", "ignore_keys"),
)
_MODEL_FILES = ("config.json", "adapter_config.json", "*.safetensors", "*.safetensors.index.json", "pytorch_model*")


class Output:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.staging = path / ".staging"
        self.record = path / RECORD
        self.lock_file = path / ".lock"
        # The kernel drops this lock when the job dies. A soft lock would outlive it, and bar the requeued job.
        self._lock = filelock.FileLock(self.lock_file, blocking=False, thread_local=False, fallback_to_soft=False)
        self._claimed = False

    def checkpoints(self) -> list[Path]:
        """Oldest first."""
        found = [path for path in self.path.glob("checkpoint-*") if re.fullmatch(r"checkpoint-\d+", path.name)]
        return sorted(found, key=lambda path: int(path.name.removeprefix("checkpoint-")))

    def claim(self, settings: dict[str, Any], permission: Permission) -> Path | None:
        """Takes the folder for this run, or refuses. Returns the checkpoint to go on from. It deletes nothing."""
        self.check_reuse(settings, permission)  # so that a folder that is refused does not even get a lock file
        self._take_lock()
        return self.check_reuse(settings, permission)

    def would_clear(self, folder: Path) -> bool:
        return folder.resolve() in [path.resolve() for path in (self.path, *self.checkpoints())]

    def begin(self, settings: dict[str, Any], clear: bool, damaged: Sequence[Path] = ()) -> None:
        self.discard_staging()
        for checkpoint in damaged:  # the run will reach these steps again, and needs their names
            names = (self.path / f"{'damaged-' * times}{checkpoint.name}" for times in itertools.count(1))
            checkpoint.rename(next(name for name in names if not name.exists()))
        if clear:
            self._clear()
        self._write_record({"settings": settings, "finished": False})

    def publish_checkpoint(self, name: str, limit: int | None, best: str | None) -> None:
        """Names a staged checkpoint. Only then are those over `limit` deleted, never it or the best."""
        flush(self.staging / name)
        self._delete(self.path / name)  # a stop adds the optimizer's state to a step that was saved without it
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
        for path in [*self._model_files(), *files]:  # an earlier model of this run may have had other files
            self._delete(self.path / path.name)
        for path in files:
            path.rename(self.path / path.name)
        self._write_record((read_record(self.path) or {}) | {"finished": True, "files": [path.name for path in files]})
        self.discard_staging()

    def discard_staging(self) -> None:
        shutil.rmtree(self.staging, ignore_errors=True)

    def close(self) -> None:
        if self._claimed and not self.record.exists():  # the run never began
            self.lock_file.unlink(missing_ok=True)
        self._lock.release(force=True)

    def check_reuse(self, settings: dict[str, Any], permission: Permission) -> Path | None:
        """Refuses a run that may not use the folder. Returns the last checkpoint, if it is to go on from one."""
        if permission == "overwrite":
            return None
        earlier, checkpoints = read_record(self.path), self.checkpoints()
        ways_out = "Choose another --output, or pass --overwrite to delete it"
        if earlier is None:
            if taken := [*checkpoints, *self._model_files(), *self.path.glob(self.record.name)]:
                raise RecipeError(f"{self.path} holds other work ({taken[0].name}). {ways_out}.")
            return None
        if earlier["finished"] and not (permission == "resume" and checkpoints):
            further = ", or --resume to train it further" if checkpoints else ""
            raise RecipeError(f"{self.path} holds a finished run. {ways_out}{further}.")

        changed = differences(earlier["settings"], settings)
        fixed = [name for name in changed if name.startswith(FIXED_BY_CHECKPOINT)]
        if checkpoints and (fixed or (changed and permission != "resume")):
            go_on = f"It cannot go on with another {fixed[0]}" if fixed else "Pass --resume to go on all the same"
            raise RecipeError(
                f"{self.path} holds a run with other settings: {'; '.join(changed.values())}. {ways_out}. {go_on}."
            )
        return checkpoints[-1] if checkpoints else None

    def _clear(self) -> None:
        """Deletes an earlier run's checkpoints and model. Other files, such as logs and data, stay."""
        earlier = read_record(self.path) or {}
        for checkpoint in self.checkpoints():
            self._delete(checkpoint)
        for path in [*self._model_files(), *(self.path / Path(name).name for name in earlier.get("files", []))]:
            self._delete(path)

    def _take_lock(self) -> None:
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            self.lock_file.touch()
        except OSError as error:
            raise RecipeError(f"Cannot write to {self.path}: {error.strerror}. Choose another --output.") from error
        try:
            self._lock.acquire()
        except filelock.Timeout:
            raise RecipeError(f"Another job is writing to {self.path}. Choose another --output.") from None
        except OSError:
            pass  # some cluster file systems have no locks
        self._claimed = True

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


def read_record(folder: Path) -> dict[str, Any] | None:
    try:
        record = json.loads((folder / RECORD).read_text())
    except (FileNotFoundError, NotADirectoryError, ValueError):
        return None
    return record if isinstance(record, dict) and {"settings", "finished"} <= record.keys() else None


def record_of(model: Path) -> dict[str, Any] | None:
    """The run.json of the run that saved this final model or checkpoint."""
    return read_record(model.parent if model.name.startswith("checkpoint-") else model)


def saved_data_options(model: Path) -> dict[str, Any]:
    """The media options, prompt and special tokens that a saved model was trained with. Empty for any other model."""
    settings = (record_of(model) or {}).get("settings", {})
    tokens = [*(settings.get("allowed_special_tokens") or ()), *(settings.get("new_tokens") or ())]
    options = {name: settings[name] for name in _SERVED if name in settings}
    return options | ({"allowed_special_tokens": tokens} if tokens else {})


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
