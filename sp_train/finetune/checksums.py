"""Checksums of a checkpoint's or a model's files. Every rank calls these functions, and reads its share."""

import hashlib
import json
import logging
import zipfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TypeVar

import torch.distributed as dist
import xxhash

from sp_train.comm.failures import on_every_rank, on_first_rank
from sp_train.finetune.recipe import RecipeError
from sp_train.layout.assignment import assign

logger = logging.getLogger(__name__)

T = TypeVar("T")
CHECKSUMS = "checksums.json"


def write_checksums(folder: Path) -> None:
    sizes: dict[str, int] = {}
    for listing in on_every_rank(lambda: _sizes(folder)):  # on NFS, a node may not list the others' files yet
        sizes |= listing
    sums = _map_files(sizes, lambda name: _checksum(folder / name))
    record = {name: {"bytes": sizes[name], "xxh3_64": sums[name]} for name in sorted(sizes)}
    on_first_rank(lambda: (folder / CHECKSUMS).write_text(json.dumps(record, indent=2) + "\n"))


def fingerprint(files: dict[str, Path]) -> str:
    """Of the whole contents of these files, whose paths may differ from node to node."""
    sums = _map_files({name: path.stat().st_size for name, path in files.items()}, lambda name: _checksum(files[name]))
    return xxhash.xxh3_64_hexdigest(json.dumps(sums, sort_keys=True).encode())


def last_undamaged(checkpoints: Sequence[Path]) -> Path:
    """The last of the `checkpoints` that has no damaged file. Warns of those after it, and refuses if there is none."""
    faults = []
    for checkpoint in reversed(checkpoints):
        if damaged := _damaged_files(checkpoint):
            faults += [f"{checkpoint / name} is missing or damaged." for name in damaged]
            continue
        if faults and dist.get_rank() == 0:
            logger.warning("%s\nGoing on from %s. Later ones are kept as damaged-*.", "\n".join(faults), checkpoint)
        return checkpoint
    advice = "No checkpoint is sound. Restore these files, or start anew with another --output."
    raise RecipeError("\n".join([*faults, advice]))


def _damaged_files(checkpoint: Path) -> list[str]:
    sizes = on_first_rank(lambda: _sizes(checkpoint))
    if CHECKSUMS not in sizes:  # written before there were any
        sound = _map_files(sizes, lambda name: _is_whole(checkpoint / name))
    elif not on_first_rank(lambda: _is_whole(checkpoint / CHECKSUMS)):
        return [CHECKSUMS]
    else:
        record = on_first_rank(lambda: json.loads((checkpoint / CHECKSUMS).read_bytes()))
        expected = {name: entry["bytes"] for name, entry in record.items()}

        def matches(name: str) -> bool:
            return sizes.get(name) == expected[name] and _checksum(checkpoint / name) == record[name]["xxh3_64"]

        sound = _map_files(expected, matches)
    return sorted(name for name in sound if not sound[name])


def _is_whole(path: Path) -> bool:
    """By the file's own format: what `torch.save` writes is a zip archive, with a CRC for each tensor."""
    try:
        if path.suffix in (".pt", ".pth"):
            with zipfile.ZipFile(path) as archive:
                return archive.testzip() is None
        if path.suffix == ".json":
            json.loads(path.read_bytes())
    except (zipfile.BadZipFile, ValueError):
        return False
    return True


def _map_files(sizes: dict[str, int], read: Callable[[str], T]) -> dict[str, T]:
    """`read` of each name, on every rank. The files are divided among the ranks by size."""
    readers = assign(list(sizes.values()), dist.get_world_size())
    own = [name for name, rank in zip(sizes, readers, strict=True) if rank == dist.get_rank()]
    shares = on_every_rank(lambda: {name: read(name) for name in own})
    return {name: result for share in shares for name, result in share.items()}


def _sizes(folder: Path) -> dict[str, int]:
    return {str(path.relative_to(folder)): path.stat().st_size for path in sorted(folder.rglob("*")) if path.is_file()}


def _checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, xxhash.xxh3_64).hexdigest()  # type: ignore[arg-type]
