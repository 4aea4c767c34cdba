"""What is kept on disk between runs, beside the Arrow files of `datasets`. Any of it may be deleted between runs."""

import hashlib
import json
import logging
import tempfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from filelock import FileLock

from sp_train.data.errors import DataError

logger = logging.getLogger(__name__)


def digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, default=str).encode()).hexdigest()


class Stamp(NamedTuple):
    """What changes with a file's contents, and is known without reading them."""

    path: str
    size: int
    modified: int
    changed: int


def stamp(path: Path) -> Stamp:
    status = path.stat()
    return Stamp(str(path), status.st_size, status.st_mtime_ns, status.st_ctime_ns)


def entry(kind: str, key: Any) -> Path:
    """The path of the cache entry for `key`, which may not exist yet."""
    import datasets

    return Path(datasets.config.HF_DATASETS_CACHE) / "sp_train" / kind / digest(key)


def keep(path: Path, content: bytes) -> None:
    """Writes an entry whole or not at all. A run does not need it, so a full or read-only disk stops nothing."""
    try:
        _publish(path, lambda draft: draft.write_bytes(content))
    except OSError as error:
        logger.warning("The next start will repeat this work: %s. Set HF_DATASETS_CACHE to another folder.", error)


def remembered(kind: str, key: Any, compute: Callable[[], Any], worth_keeping: Callable[[Any], bool] = bool) -> Any:
    """What `compute` gives, which has to be JSON. An earlier process may have kept it."""
    path = entry(kind, key)
    with suppress(OSError, ValueError):  # there is none, or it is damaged
        return json.loads(path.read_bytes())
    if worth_keeping(value := compute()):
        keep(path, json.dumps(value).encode())
    return value


def unpacked(archive: Path, unpack: Callable[[Path], object]) -> Path:
    """The file or folder that `unpack` makes of `archive`. One process unpacks it while the others wait."""
    path = entry("unpacked", stamp(archive))
    if not path.exists():
        try:
            with FileLock(path.with_suffix(".lock")):
                if not path.exists():
                    _publish(path, unpack)
        except OSError as error:
            raise DataError(f"{archive} cannot be unpacked in HF_DATASETS_CACHE: {error}") from error
    return path


def _publish(path: Path, write: Callable[[Path], object]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        write(Path(folder, path.name))
        Path(folder, path.name).replace(path)
