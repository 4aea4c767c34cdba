"""`sp-train data`: what a run would make of a data set."""

import argparse
import itertools
import json
import os
import sys
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from sp_train.batch.unpadded import IGNORED
from sp_train.cli.recipe import add_recipe_arguments, is_recipe, recipe_from
from sp_train.data import DataError, DataOptions, load_processor, order
from sp_train.data.check import check_row
from sp_train.data.encode import Sample, SampleEncoder
from sp_train.data.prefixes import prefix_hashes, shared_tokens
from sp_train.data.records import Row, Source
from sp_train.data.report import Summary
from sp_train.data.sources import all_rows, open_sources
from sp_train.finetune.recipe import Recipe
from sp_train.models.loading.errors import LoadError
from sp_train.models.loading.source import ModelSource

BAR = 40
SHOWN_OF_A_SPAN = 600  # characters
SUGGESTED_GROUP = 8
_JSON_KEYS = ("tokens", "labelled", "images", "videos", "cut")
_NO_HASHES = np.zeros(0, np.int64)

Bundle = order.Bundle[np.ndarray]  # in place of each sample, its `prefix_hashes` if it may share any


def add_arguments(parser: argparse.ArgumentParser) -> None:
    sources = "a recipe, or data: files, patterns, folders or names on the hub. Data after a recipe replaces its own"
    parser.add_argument("source", nargs="*", metavar="RECIPE.yaml | FILE", help=sources)
    parser.add_argument("--json", action="store_true", help="print one JSON line per sample, and the rest to stderr")
    parser.add_argument("--show", type=int, default=1, metavar="ROW", help="show the first sample from this row on")
    add_recipe_arguments(parser)


def run(args: argparse.Namespace) -> int:
    path = args.source[0] if args.source and is_recipe(args.source[0]) else None
    recipe = recipe_from(path, args, needs=("model", "data"), data=args.source[1:] if path else args.source)
    processor = _processor(recipe)
    try:
        code = _check(recipe.train_data, SampleEncoder(processor, recipe.data_options), recipe, args)
        if recipe.eval_data:
            print("\nHeld-out data:", file=sys.stderr if args.json else sys.stdout)
            encoder = SampleEncoder(processor, recipe.data_options.for_evaluation())
            code |= _check(recipe.eval_data, encoder, recipe, args)
        return code
    except BrokenPipeError:  # as under `| head`; Python would complain again when it flushes on exit
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1


def _processor(recipe: Recipe) -> Any:
    load = partial(load_processor, trust_remote_code=recipe.trust_remote_code)
    try:
        return load(recipe.model)
    except DataError:
        with suppress(LoadError):  # an adapter may leave the processor to its base model
            return load(ModelSource.read(recipe.model, recipe.trust_remote_code).processor_name)
        raise


class _Survey:
    """Goes through the rows. It prints the bad ones, and with --json the samples, as it meets them."""

    def __init__(self, encoder: SampleEncoder, args: argparse.Namespace) -> None:
        self._encoder, self._args = encoder, args
        self.summary, self.lengths = Summary(), Counter[int]()
        self.shown: tuple[Row, list[Sample]] | None = None

    def bundles(self, sources: list[Source]) -> Iterator[Bundle]:
        for row in all_rows(sources):
            yield from self._bundles_of(row)

    def _bundles_of(self, row: Row) -> Iterator[Bundle]:
        first_samples: list[Sample] = []
        hashes: list[np.ndarray] = []

        def watch(sample: Sample) -> None:
            hashes.append(prefix_hashes(sample.input_ids))
            if len(first_samples) < 2:  # both sides of a pair, or two branches or windows
                first_samples.append(sample)

        verdict = check_row(row, self._encoder, "verify", watch)
        verdict.add_to(self.summary)
        if verdict.fault:
            print(verdict.fault, file=sys.stderr)
        for counts in verdict.samples:
            if counts.tokens:
                self.lengths[counts.longest] += 1
            if counts.tokens and self._args.json:
                numbers = {key: getattr(counts, key) for key in _JSON_KEYS}
                numbers |= {"audios": counts.audios} if counts.audios else {}
                print(json.dumps({"file": row.source.name, "row": row.place.row, **numbers}))
        if first_samples and not verdict.fault and (not self.shown or self.shown[0].place.row < self._args.show):
            self.shown = row, first_samples
        remaining = iter(hashes if verdict.prefix else ())
        return order.bundles(verdict, lambda _: next(remaining, _NO_HASHES), self._encoder.options)


def _check(names: list[str], encoder: SampleEncoder, recipe: Recipe, args: argparse.Namespace) -> int:
    options = encoder.options
    named = open_sources(names, options)
    survey = _Survey(encoder, args)
    summary = survey.summary
    by_name = [list(survey.bundles(sources)) for sources in named]
    everything = list(itertools.chain(*by_name))
    why_not = _why_not_shared(recipe) if any(bundle.prefix for bundle in everything) else None
    if why_not:
        options = replace(options, group_by_prefix=None)
    is_mixed = summary.samples and (options.source_weights or options.repeats)
    groups = [partial(order.group, bundles, options) for bundles in (by_name if is_mixed else [everything])]
    items = list(order.to_items(order.mix(groups, options if is_mixed else options.for_evaluation()), options.pack))
    summary.packed_rows = len(items) if options.joins_samples else 0

    if survey.shown and not args.json:
        row, samples = survey.shown
        colour = sys.stdout.isatty() and not os.environ.get("NO_COLOR")
        print(f"{row}, with its labelled spans {'in green' if colour else 'in [[ ]]'}:\n")
        print(*(_highlight(sample, encoder, colour) for sample in samples), sep="\n\n--- and ---\n\n")
        print(*_histogram(survey.lengths), "", sep="\n")
    mixing = [f"An epoch of the mix has {sum(map(len, items)):,} sample(s)."] if is_mixed else []
    saving = [] if why_not else list(_saving(everything, summary.tokens, options))
    if why_not and recipe.data_options.group_by_prefix:
        saving = [f"--group-by-prefix would save nothing, and a run would leave it out: {why_not}."]
    lines = [*summary.warnings(), *saving, *mixing, summary]
    print(*lines, sep="\n", file=sys.stderr if args.json else sys.stdout)
    if summary.bad and not options.skip_bad_rows:
        print(
            f"A run would stop at the {summary.bad:,} bad row(s). Fix them, or pass --skip-bad-rows.", file=sys.stderr
        )
        return 1
    summary.require_samples(", ".join(names))
    return 0


def _why_not_shared(recipe: Recipe) -> str | None:
    from sp_train.finetune.model import trainable_skeleton  # slow to import, and seldom needed
    from sp_train.models.step.prefixes import why_model_cannot_share

    try:
        source = ModelSource.read(recipe.model, recipe.trust_remote_code, recipe.config_overrides)
    except LoadError:  # a folder with only a processor
        return None
    recipe.register_adapters()
    model = trainable_skeleton(replace(recipe, attention="eager", qlora=None), source)
    return why_model_cannot_share(model.train(), recipe.sp_train.get("share_prefixes", True))


def _saving(bundles: list[Bundle], tokens: int, options: DataOptions) -> Iterator[str]:
    """What --group-by-prefix saves, or would, beyond what the branches of one conversation share anyway."""
    if options.preference:
        return
    size = options.group_by_prefix or SUGGESTED_GROUP
    groups = order.group(bundles, replace(options, group_by_prefix=size))
    with_groups, without = (sum(shared_tokens(bundle.samples) for bundle in each) for each in (groups, bundles))
    if saved := with_groups - without:
        verb = "saves" if options.group_by_prefix else "would save"
        yield (
            f"Samples share a video, an image or a document: --group-by-prefix {size} {verb} computing about "
            f"{saved:,} tokens ({saved / tokens:.0%})."
        )


def _histogram(lengths: Counter[int]) -> Iterator[str]:
    """One bar for each power of two."""
    buckets = Counter[int]()
    for length, count in lengths.items():
        buckets[(length - 1).bit_length()] += count
    ordered = sorted(lengths)
    reached = itertools.accumulate(lengths[length] for length in ordered)
    median = next(length for length, count in zip(ordered, reached, strict=True) if 2 * count >= lengths.total())
    yield f"\nLength in tokens: shortest {ordered[0]:,}, median {median:,}, longest {ordered[-1]:,}"
    for power in range(min(buckets), max(buckets) + 1):
        bar = "#" * -(-BAR * buckets[power] // max(buckets.values()))
        yield f"{2**power // 2 + 1:>9,} - {2**power:<9,} {bar:<{BAR}} {buckets[power]:,}"


def _highlight(sample: Sample, encoder: SampleEncoder, colour: bool) -> str:
    opening, closing = ("\033[1;32m", "\033[0m") if colour else ("[[", "]]")
    pairs = zip(sample.input_ids.tolist(), (sample.labels != IGNORED).tolist(), strict=True)
    spans = []
    for labelled, group in itertools.groupby(pairs, key=lambda pair: pair[1]):
        text = _decode([id_ for id_, _ in group], encoder)
        if (hidden := len(text) - SHOWN_OF_A_SPAN) > 100:
            text = f"{text[: SHOWN_OF_A_SPAN // 2]} ...{hidden:,} characters... {text[-SHOWN_OF_A_SPAN // 2 :]}"
        text = "".join(c if c.isprintable() or c.isspace() else ascii(c)[1:-1] for c in text)  # no terminal codes
        spans.append(opening + text + closing if labelled else text)
    encoding = sys.stdout.encoding or "utf-8"
    return "".join(spans).encode(encoding, "backslashreplace").decode(encoding)


def _decode(ids: list[int], encoder: SampleEncoder) -> str:
    """The text, with a run of one special token written as <image>*64, and a spelt one as {as text: <image>}."""
    added = encoder.tokenizer.added_tokens_decoder
    pieces = []
    for token, group in itertools.groupby(ids, key=lambda id_: added[id_].content if id_ in added else None):
        run = list(group)
        if token is not None:
            pieces.append(f"{token}*{len(run)}" if len(run) > 3 else token * len(run))
        else:
            text = encoder.tokenizer.decode(run, clean_up_tokenization_spaces=False)
            pieces.append(encoder.literal.special.sub(r"{as text: \g<0>}", text))
    return "".join(pieces)
