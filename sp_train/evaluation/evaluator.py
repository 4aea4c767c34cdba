"""An evaluation from top to bottom. In each round, every group answers one batch, and all ranks learn the results."""

import itertools
import logging
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from sp_train.comm.failures import on_every_rank
from sp_train.data import DataError, DataOptions
from sp_train.data.encode import SampleEncoder
from sp_train.data.errors import AmbiguousRow, BadRow
from sp_train.data.fingerprint import media_version
from sp_train.data.questions import Question
from sp_train.data.sources import Names, all_rows, open_sources
from sp_train.errors import SequenceParallelError
from sp_train.evaluation.answers import Answer, Answerer, Batch, Request, end_tokens_of
from sp_train.evaluation.measures import Measures
from sp_train.evaluation.options import EvaluationOptions, metric_names
from sp_train.evaluation.plan import Cost, Planner, costs_of, rotary_threshold
from sp_train.evaluation.report import Record, means
from sp_train.memory.randomness import RandomState
from sp_train.models.sharding import Sharding, sharding_of
from sp_train.models.step.prefixes import why_not_shared

logger = logging.getLogger(__name__)

FAULTS_SHOWN = 5
SPLITS = ("test", "validation", "train")  # without --split, the first that a source has


class Evaluator:
    """All ranks of the job make it, and call its methods, together. Making it checks every row, and needs no model."""

    def __init__(self, sources: Names, processor: Any, data_options: DataOptions, options: EvaluationOptions) -> None:
        self.options = options
        self.skipped: dict[int, str] = {}  # the rows that are not run, and why
        self.unanswered: set[int] = set()
        self._faults: dict[int, str] = {}
        sizes = on_every_rank(lambda: self._open(sources, processor, data_options))
        if len(set(sizes)) > 1:
            raise DataError(f"The ranks see {min(sizes)} to {max(sizes)} rows. Give every node the same data.")
        self._costs: list[list[Cost]] = []
        for costs, faults, skipped in on_every_rank(self._check_own_subjects):
            self._costs += costs
            self._faults |= faults
            self.skipped |= skipped
        self._refuse_or_skip_faults()
        self._media = {row: digest for own in on_every_rank(self._hash_own_media) for row, digest in own.items()}

    def metrics(self, model: nn.Module) -> dict[str, float]:
        """Each measure's mean. One that applies to no row is left out."""
        return means([record for records in self.rounds(model, self.unanswered) for record in records], self.options)

    def is_current(self, record: Record) -> bool:
        """Whether an earlier run's record still holds. A skipped row is tried again: its file may have been mended."""
        return "skipped" not in record and record.get("media_digest") == self._media.get(record["index"])

    def skipped_records(self) -> list[Record]:
        return [self._record(row) | {"skipped": why} for row, why in self.skipped.items()]

    def rounds(self, model: nn.Module, done: Collection[int] = ()) -> Iterator[list[Record]]:
        """The records of all rows that are neither skipped nor `done`, a round of batches at a time."""
        sharding = sharding_of(model)
        if sharding is None:
            raise SequenceParallelError("Evaluation needs a parallelized model. Call sp_train.parallelize first.")
        with _evaluating(model, sharding, self.options.seed):
            group, shares = sharding.group, why_not_shared(sharding) is None
        subjects = [[cost for cost in costs if cost.row not in done] for costs in self._costs]
        planner = Planner(self.options, shares, group.count, rotary_threshold(sharding.parts.decoder.config))
        batches = planner.batches(subjects)
        rounds = [batches[first : first + group.count] for first in range(0, len(batches), group.count)]
        answerer = Answerer(model, sharding, self._encoder, self.options)
        started: list[tuple[list[int], Batch]] = []

        def read(number: int) -> None:
            """Starts on this round and the next, whose pixels are then decoded while the model runs."""
            for round_ in rounds[number + len(started) : number + 2]:
                rows = [cost.row for cost in round_[group.index]] if group.index < len(round_) else []
                generates = any(cost.generates for costs in round_ for cost in costs)
                started.append((rows, answerer.start([self._request(row) for row in rows], generates)))

        for number in range(len(rounds)):
            on_every_rank(partial(read, number))
            rows, batch = started.pop(0)
            on_every_rank(batch.wait_for_pixels)
            with _evaluating(model, sharding, self.options.seed + min(rows, default=0)):
                answers = answerer.run(batch)
            own = list(zip(rows, batch.requests, answers, strict=True)) if group.rank == 0 else []
            del batch
            yield [*itertools.chain(*on_every_rank(partial(self._score, own)))]

    def _open(self, names: Names, processor: Any, options: DataOptions) -> int:
        """Every row is taken once, and is a row of a batch by itself."""
        self._max_length = options.max_length
        apart = {"pack": None, "group_by_prefix": None, "branch_turns": False, "too_long": "drop", "streaming": False}
        self.data_options = replace(options.for_evaluation(), **apart)  # type: ignore[arg-type]
        self._encoder, self._measures = SampleEncoder(processor, self.data_options), Measures(self.options)
        self._end_tokens, self.new_token_ids = end_tokens_of(self._encoder), self._encoder.new_token_ids
        self.sources = list(itertools.chain(*open_sources(names, self.data_options, splits=SPLITS)))
        self.rows = [row._replace(load=partial(row.source.read, row.place)) for row in all_rows(self.sources)]

        self._ids: dict[int, Any] = {}
        self._subjects: dict[object, list[int]] = defaultdict(list)
        for index, row in enumerate(all_rows(self.sources)):
            try:
                question = Question(row, self._encoder)
            except AmbiguousRow as error:  # the other rows may be read wrongly too, so it is never skipped
                raise DataError(f"{row}: {error}.") from None
            except BadRow as error:
                self._faults[index] = str(error)
                continue
            self._ids[index] = question.id
            self._subjects[question.prefix or ("alone", index)].append(index)
            if question.reference is None and not question.is_document:
                self.unanswered.add(index)
        return len(self.rows)

    def _check_own_subjects(self) -> tuple[list[list[Cost]], dict[int, str], dict[int, str]]:
        """Tokenizes this rank's share of the rows, and opens their media."""
        faults, skipped = {}, {}

        def requests(rows: list[int]) -> Iterator[tuple[int, Request]]:
            for row in rows:
                try:
                    request = self._request(row)
                except BadRow as error:
                    faults[row] = str(error)
                    continue
                if self._max_length and request.tokens > self._max_length:
                    skipped[row] = f"it has {request.tokens:,} tokens, and max_length is {self._max_length:,}"
                elif not request.samples:
                    skipped[row] = "none of the measures applies to it"
                else:
                    yield row, request

        own = list(self._subjects.values())[dist.get_rank() :: dist.get_world_size()]
        return [list(costs_of(requests(rows))) for rows in own], faults, skipped

    def _hash_own_media(self) -> dict[int, str]:
        digests = {}
        for costs in self._costs[dist.get_rank() :: dist.get_world_size()]:
            for cost in costs:
                row = self.rows[cost.row]
                if paths := Question(row, self._encoder).media_paths:
                    digests[cost.row] = f"{media_version(paths, self._encoder.finder(row.source)).contents:016x}"
        return digests

    def _refuse_or_skip_faults(self) -> None:
        faults = [f"{self.rows[row]}: {fault}" for row, fault in sorted(self._faults.items())]
        if faults and not self.data_options.skip_bad_rows:
            shown = "\n".join(f"  {fault}" for fault in faults[:FAULTS_SHOWN])
            raise DataError(f"{len(faults):,} bad row(s). Fix them, or pass --skip-bad-rows.\n{shown}")
        self.skipped |= self._faults
        self._costs = sorted(filter(None, self._costs))  # so that the batches do not depend on the ranks
        if not self._costs:
            first = min(self.skipped, default=None)
            cause = "The data has no rows" if first is None else f"{self.rows[first]}: {self.skipped[first]}"
            raise DataError(f"There is nothing to evaluate with {', '.join(metric_names(self.options))}. {cause}.")

    def _request(self, row: int) -> Request:
        return Request.of(Question(self.rows[row], self._encoder), self.options, self._end_tokens)

    def _record(self, index: int) -> Record:
        row = self.rows[index]
        return {"index": index, "source": row.source.name, "row": row.place.row, "id": self._ids.get(index)}

    def _score(self, answered: Sequence[tuple[int, Request, Answer]]) -> list[Record]:
        records = []
        for row, request, answer in answered:
            question = Question(self.rows[row], self._encoder)
            record = self._record(row) | {"tokens": request.tokens}
            if answer.fault:
                records.append(record | {"skipped": answer.fault})
                continue
            record |= {"prediction": answer.prediction, "reference": question.reference}
            record |= {"media_digest": self._media[row]} if row in self._media else {}
            record["scores"] = self._measures(question, answer)
            details = ("truncated", "loss_tokens", "option_logprobs")
            records.append(record | {name: value for name in details if (value := getattr(answer, name))})
        return records


@contextmanager
def _evaluating(model: nn.Module, sharding: Sharding, seed: int) -> Iterator[None]:
    """Leaves the model's modes and the random state as they were, since training may go on afterwards."""
    modes, random_state = {module: module.training for module in model.modules()}, RandomState(sharding.device)
    model.eval()
    torch.manual_seed(seed)
    try:
        yield
    except SequenceParallelError as error:
        if sharding.group.count > 1:  # it may be this group's alone, while the others wait
            raise RuntimeError(str(error)) from error
        raise
    finally:
        random_state.restore()
        for module, training in modes.items():
            module.training = training
