"""An evaluation whose results go to a folder. Everything that can be refused is refused before the weights load."""

import dataclasses
import hashlib
import logging
import sys
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch.distributed as dist
from torch import nn
from tqdm import tqdm

from sp_train.comm.failures import on_first_rank
from sp_train.data.fingerprint import data_digest
from sp_train.evaluation.evaluator import Evaluator
from sp_train.evaluation.folder import ResultsFolder
from sp_train.evaluation.report import read_keys, summarize, table

logger = logging.getLogger(__name__)

LOG_SECONDS = 10  # between two lines of progress in a log file
# Settings that may differ when a run goes on. They change no greedy answer, and a sampled one only to another sample.
_FREE = ("by", "batch_size", "batch_tokens")


def evaluate(
    evaluator: Evaluator, load: Callable[[], nn.Module], model: Mapping[str, Any], output: Path, overwrite: bool
) -> None:
    """Call it on every rank. `model` says what `load` gives, so that another model cannot go on with these results."""
    folder, options, is_first = ResultsFolder(output), evaluator.options, dist.get_rank() == 0
    keys = on_first_rank(lambda: read_keys(evaluator.rows, options.by))
    settings = on_first_rank(lambda: {**model, **_settings(evaluator)})
    records = {} if overwrite else on_first_rank(lambda: folder.done(settings))
    records = {index: record for index, record in records.items() if evaluator.is_current(record)}
    total = len(evaluator.rows)
    if records:
        logger.info("%s of %s row(s) are already done in %s.", f"{len(records):,}", f"{total:,}", output)

    on_first_rank(folder.require_writable)
    loaded = load() if len(records.keys() | evaluator.skipped.keys()) < total else None
    on_first_rank(lambda: folder.begin(settings, records.values()))
    records |= {record["index"]: record for record in evaluator.skipped_records()}
    if loaded is not None:
        with _Progress(len(records), total, is_first) as progress:
            for finished in evaluator.rounds(loaded, set(records)):
                on_first_rank(lambda finished=finished: folder.add(finished))  # type: ignore[misc]
                records |= {record["index"]: record for record in finished}
                progress.advance(len(finished))

    in_order = [records[index] for index in range(total)]
    summary = summarize(in_order, keys, options)
    on_first_rank(lambda: folder.finish(in_order, summary))
    if is_first:
        print(table(summary), flush=True)
    if summary["skipped"]:
        first = next(record for record in in_order if "skipped" in record)
        where = evaluator.rows[first["index"]]
        logger.info(
            "%d row(s) were skipped, and count in no measure. %s: %s.", summary["skipped"], where, first["skipped"]
        )
    if summary["truncated"]:
        logger.info("%d answer(s) were cut off at --max-new-tokens %d.", summary["truncated"], options.max_new_tokens)
    logger.info("The results are in %s.", output)


def _settings(evaluator: Evaluator) -> dict[str, Any]:
    options = dataclasses.asdict(evaluator.options) | dataclasses.asdict(evaluator.data_options)
    code = [hashlib.sha256(file.read_bytes()).hexdigest() for file in evaluator.options.functions.values()]
    settings = {name: value for name, value in options.items() if name not in (*_FREE, "skip_bad_rows")}
    return settings | {"data": data_digest(evaluator.sources), "the code of the measures": code}


class _Progress:
    """A bar in a terminal. In a log file, where a bar would be one endless line, a line now and then."""

    def __init__(self, done: int, total: int, shown: bool) -> None:
        self._bar = tqdm(total=total, initial=done, unit="row", disable=not (shown and sys.stderr.isatty()))
        self._done, self._total, self._logged = done, total, -float("inf")

    def advance(self, rows: int) -> None:
        self._done += rows
        self._bar.update(rows)
        if self._bar.disable and (time.monotonic() - self._logged >= LOG_SECONDS or self._done == self._total):
            logger.info("%s of %s row(s) are done.", f"{self._done:,}", f"{self._total:,}")
            self._logged = time.monotonic()

    def __enter__(self) -> "_Progress":
        return self

    def __exit__(self, *_: object) -> None:
        self._bar.close()
