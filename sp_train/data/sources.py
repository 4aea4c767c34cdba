"""Opens what the user names: a file, a pattern, a folder, or a data set on the hub."""

import glob
import logging
import mimetypes
import os
import re
import shutil
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from sp_train.data import cache
from sp_train.data.errors import DataError
from sp_train.data.formats.csv_file import CsvFile
from sp_train.data.formats.json_file import JsonFile, looks_like_json
from sp_train.data.formats.table import Table
from sp_train.data.formats.text_file import COMPRESSED, TextFile
from sp_train.data.options import DataOptions
from sp_train.data.records import Row, Source
from sp_train.data.report import is_first_rank, some_of
from sp_train.data.rows.layouts import MAIN_KEYS
from sp_train.errors import suggest

logger = logging.getLogger(__name__)

Name = str | os.PathLike[str]
Names = Name | Sequence[Name]

_SEPARATORS = {".csv": ",", ".tsv": "\t"}
_PARQUET = (".parquet", ".parq", ".pq")
_ROWS = (".json", ".jsonl", ".ndjson", *_PARQUET, *_SEPARATORS)
_DOCUMENTS = (".txt", ".text", ".md", ".rst", ".tex")
_MEDIA = (".webp", ".avif", ".heic", ".mkv", ".webm", ".flv", ".ts")  # which `mimetypes` may not know
_UNREADABLE = (".xlsx", ".xls", ".ods", ".tar", ".tgz", ".zip")


def open_sources(names: Names, options: DataOptions, splits: Sequence[str] = ("train",)) -> list[list[Source]]:
    """For each name, the files or tables that it stands for. Without --split, the first of `splits` that it has."""
    splits = [options.split] if options.split else splits
    names = [names] if isinstance(names, str | os.PathLike) else names
    if options.media_root is not None and not Path(options.media_root).expanduser().is_dir():
        raise DataError(f"--media-root {options.media_root} is not a folder.")
    for flag, numbers in (("--source-weights", options.source_weights), ("--repeats", options.repeats)):
        if numbers and len(numbers) != len(names):
            raise DataError(f"{flag} has {len(numbers)} number(s) for {len(names)} source(s). Give one for each.")
    sources = []
    for name in names:
        try:
            sources.append(_open(os.fspath(name), options, splits))
        except DataError:
            raise
        except Exception as error:  # `datasets` and Arrow raise many types, and hide the reason in the cause
            raise DataError(f"{name} cannot be read: {error} {error.__cause__ or ''}".strip()) from error
    return sources


def all_rows(sources: Iterable[Source]) -> Iterator[Row]:
    for source in sources:
        for place, load in source.scan():
            yield Row(source, place, load)


def _open(name: str, options: DataOptions, splits: Sequence[str]) -> list[Source]:
    path = Path(name).expanduser()
    if path.is_dir():
        return _open_folder(path, options, splits)
    if path.is_file() and path.suffix.lower() == ".zip":
        folder = cache.unpacked(path.absolute(), lambda target: shutil.unpack_archive(path, target, "zip"))
        return _open_folder(folder, options, splits, path.absolute().parent)
    if path.is_file():
        return [_open_file(path, options)]
    if path.exists():
        raise DataError(f"{name} is a pipe or a device. Rows are read more than once, so save them to a file.")
    base = next(parent for parent in path.parents if parent.is_dir())  # its own name may have brackets
    matches = [base / match for match in sorted(glob.glob(str(path.relative_to(base)), root_dir=base, recursive=True))]
    if files := [match for match in matches if match.is_file() and not _is_media(match)]:
        return [_open_file(file, options) for file in files]
    if "*" in name:
        raise DataError(f"{name} matches no data file.")
    is_file_name = path.suffix.lower() in (*_ROWS, *_DOCUMENTS, *COMPRESSED, ".arrow", ".zip")
    if is_file_name or not re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", name):
        siblings = os.listdir(path.parent) if path.parent.is_dir() else []
        raise DataError(f"{name} does not exist.{suggest(path.name, siblings)}")
    import datasets

    split = (
        splits[0] if len(splits) == 1 else _choose(splits, datasets.get_dataset_split_names(name, options.subset), name)
    )
    return [Table(_load(name, split, options), _label(name, split), (Path.cwd(),))]


def _open_file(path: Path, options: DataOptions, *more_folders: Path) -> Source:
    folders = (path.absolute().parent, *more_folders)
    if _kind(path) in _PARQUET:
        import datasets

        dataset = datasets.Dataset.from_parquet(glob.escape(str(path.absolute())), streaming=options.streaming)
        return Table(dataset, str(path), folders, [path.absolute()])
    if _kind(path) in _UNREADABLE:
        raise DataError(f"{path} is a spreadsheet or an archive. Save it as CSV, or unpack it.")
    document = TextFile(path, folders)
    if _kind(path) in _DOCUMENTS and not looks_like_json(document.head()):
        return document
    if _kind(path) in _SEPARATORS and not looks_like_json(document.head()):
        return CsvFile(path, folders, _SEPARATORS[_kind(path)], options.prompt_columns or (*MAIN_KEYS, "caption"))
    return JsonFile(path, folders)


def _open_folder(path: Path, options: DataOptions, splits: Sequence[str], *more_folders: Path) -> list[Source]:
    import datasets

    folder = path.absolute()
    if (path / "state.json").exists() or (path / "dataset_dict.json").exists():
        dataset = datasets.load_from_disk(str(path))
        if not isinstance(dataset, dict):
            return [Table(dataset, str(path), (folder, folder.parent))]
        split = _choose(splits, dataset, path)
        return [Table(dataset[split], _label(path, split), (folder, folder.parent))]

    files = _files_but_media(folder)
    candidates = [file for file in files if file.name not in datasets.data_files.FILES_TO_IGNORE]
    rows = [file for file in candidates if _kind(file) in _ROWS]
    documents = [file for file in candidates if _kind(file) in _DOCUMENTS]
    kinds = Counter(map(_kind, candidates))
    is_packed = kinds[".arrow"] >= len(rows) and kinds[".arrow"] + kinds[".tar"] + kinds[".zip"] >= len(documents)
    if is_packed or (rows and all(file.stem == "metadata" for file in rows)):
        # Arrow files, archives, or images with a metadata.jsonl: `datasets` has a loader for each.
        found = datasets.load_dataset_builder(str(folder), options.subset).config.data_files
        split = _choose(splits, found, path)
        chosen, table = [Path(file) for file in found[split]], _load(str(folder), split, options)
        sources: list[Source] = [Table(table, _label(path, split), (chosen[0].parent, folder), chosen)]
    else:
        found = _files_by_split(folder, rows or documents, options)
        chosen = found[_choose(splits, found, path)]
        sources = [_open_file(file, options, folder, *more_folders) for file in chosen]
    left_out = [str(file.relative_to(folder)) for file in sorted({*files} - {*chosen})]
    if left_out and is_first_rank():
        logger.warning(
            "%s: reading %d file(s), and leaving out %s. To read those, name them, or use a pattern such as '%s'.",
            *(path, len(chosen), some_of(left_out), path / "*.jsonl"),
        )
    return sources


def _files_by_split(folder: Path, files: list[Path], options: DataOptions) -> dict[str, list[Path]]:
    """The `files` of each split, as `datasets` tells them by their names or by the folder's data set card."""
    import datasets

    card = folder / "README.md"
    if options.subset or (card.is_file() and b"\nconfigs:" in card.read_bytes()):
        found = datasets.load_dataset_builder(str(folder), options.subset).config.data_files
        return {str(split): [Path(name) for name in names] for split, names in found.items()}
    base = glob.escape(str(folder))
    found = datasets.data_files.DataFilesDict.from_patterns(datasets.data_files.get_data_patterns(base), base)
    known = set(files)
    splits = {str(split): [Path(name) for name in names if Path(name) in known] for split, names in found.items()}
    others = sorted(known.difference(*splits.values()))
    if others and _kind(files[0]) in _DOCUMENTS:  # "train_station.txt" is a title
        return {"train": files}
    for file in others:  # `datasets` looks at the names of folders or else at those of files, and drops the rest
        words = set(re.split(r"[\W\d_]", str(file.relative_to(folder)).lower()))
        named = [str(split) for split, spellings in datasets.data_files.SPLIT_KEYWORDS.items() if words & {*spellings}]
        splits.setdefault(named[-1] if named else "train", []).append(file)
    return {split: members for split, members in splits.items() if members}


def _files_but_media(folder: Path) -> list[Path]:
    paths = (folder / name for name in glob.iglob("**", root_dir=folder, recursive=True))
    return sorted((path for path in paths if not _is_media(path) and path.is_file()), key=str)


def _kind(path: Path) -> str:
    """The ending of a file's name, under that of its compression."""
    return (path.with_suffix("") if path.suffix.lower() in COMPRESSED else path).suffix.lower()


def _is_media(path: Path) -> bool:
    media_type = mimetypes.guess_type(path.name)[0] or ""
    return media_type.startswith(("image/", "video/", "audio/")) or path.suffix.lower() in _MEDIA


def _load(name: str, split: str, options: DataOptions) -> Any:
    import datasets

    return datasets.load_dataset(name, options.subset, split=split, streaming=options.streaming)


def _choose(wanted: Sequence[str], present: Collection[str], name: Name) -> str:
    if (split := next((split for split in wanted if split in present), None)) is None:
        raise DataError(f"{name} has no split {wanted[0]!r}. Set --split to {' or '.join(map(str, present))}.")
    return split


def _label(name: Name, split: str) -> str:
    return str(name) if split == "train" else f"{name} ({split})"
