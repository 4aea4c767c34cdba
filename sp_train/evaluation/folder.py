"""The output folder. Only the job's first rank touches it, so the nodes need no shared file system.

evaluation.json              what the results depend on
predictions.partial.jsonl    the rows that are done, in the order in which they finished
predictions.jsonl            takes its place at the end, in the data's order
metrics.json, by-length.png
"""

import json
import os
import tempfile
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from sp_train.evaluation.options import EvaluationError
from sp_train.evaluation.report import Record, plot


class ResultsFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.settings, self.partial = path / "evaluation.json", path / "predictions.partial.jsonl"
        self.predictions, self.metrics = path / "predictions.jsonl", path / "metrics.json"
        self.plot = path / "by-length.png"

    def done(self, settings: Mapping[str, Any]) -> dict[int, Record]:
        """The records that an earlier run with these `settings` has left, by their index. It changes nothing."""
        records: dict[int, Record] = {}
        files = [file for file in (self.predictions, self.partial) if file.exists() and file.stat().st_size]
        if not files:
            return records
        before = json.loads(self.settings.read_bytes()) if self.settings.exists() else {}
        now = json.loads(_as_json(settings))
        if changed := [name for name in now if before.get(name) != now[name]]:
            cause = f"which differs in: {', '.join(changed)}" if before else "which this command did not write"
            raise EvaluationError(
                f"{self.path} holds the results of another evaluation, {cause}. Choose another --output, or pass "
                "--overwrite."
            )
        for file in files:
            for line in file.read_bytes().split(b"\n"):
                with suppress(ValueError):  # a kill may have cut the last line short
                    record = json.loads(line)
                    records[record["index"]] = record
        return records

    def require_writable(self) -> None:
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=self.path).close()
        except OSError as error:
            raise EvaluationError(f"Cannot write to {self.path}: {error.strerror}. Choose another --output.") from error

    def begin(self, settings: Mapping[str, Any], done: Iterable[Record]) -> None:
        """Keeps only the records that are `done`. A kill at any point leaves none under the wrong settings."""
        _write_whole(self.partial, _as_lines(done))
        for file in (self.predictions, self.metrics, self.plot):
            file.unlink(missing_ok=True)
        _write_whole(self.settings, _as_json(settings, indent=2) + "\n")

    def add(self, records: Iterable[Record]) -> None:
        _write(self.partial, "a", _as_lines(records))

    def finish(self, records: Sequence[Record], summary: Mapping[str, Any]) -> None:
        _write_whole(self.predictions, _as_lines(records))
        _write_whole(self.metrics, _as_json(summary, indent=2) + "\n")
        self.partial.unlink()
        if summary["metrics"]:
            plot(summary, self.plot)


def _as_json(value: Any, indent: int | None = None) -> str:
    return json.dumps(value, ensure_ascii=False, indent=indent, default=str)


def _as_lines(records: Iterable[Record]) -> str:
    return "".join(_as_json(record) + "\n" for record in records)


def _write(path: Path, mode: str, text: str) -> None:
    # A row's id may hold half of a surrogate pair. Its escape is valid JSON.
    with path.open(mode, encoding="utf-8", errors="backslashreplace") as file:
        file.write(text)
        file.flush()
        os.fsync(file.fileno())


def _write_whole(path: Path, text: str) -> None:
    draft = path.with_name(f".{path.name}.new")
    _write(draft, "w", text)
    draft.replace(path)
