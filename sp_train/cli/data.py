"""`sp-train data`: what a run would make of a data set."""

import argparse
import itertools
import json
import os
import sys
from collections import Counter
from collections.abc import Iterator
from typing import Any

from sp_train.data import add_data_arguments, data_options, load_processor
from sp_train.data.check import Summary, judge
from sp_train.data.encode import IGNORE, Sample, SampleEncoder
from sp_train.data.packing import pack
from sp_train.data.rows import Row
from sp_train.data.sources import all_rows, open_sources

BAR = 40
SHOWN_OF_A_SPAN = 600  # characters


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "source", nargs="+", metavar="FILE", help="a JSON or Parquet file, or a `datasets` folder or name"
    )
    parser.add_argument("--model", required=True, help="the model's name or folder; its weights are not loaded")
    parser.add_argument("--json", action="store_true", help="print one JSON line per sample, and the rest to stderr")
    parser.add_argument("--show", type=int, default=1, metavar="ROW", help="show the first sample from this row on")
    parser.add_argument("--trust-remote-code", action="store_true", help="run the processor's own code from the hub")
    add_data_arguments(parser)


def run(args: argparse.Namespace) -> int:
    try:
        return _check(args)
    except BrokenPipeError:  # as under `| head`; Python would complain again when it flushes on exit
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1


def _check(args: argparse.Namespace) -> int:
    options = data_options(args)
    sources = open_sources(args.source, options)
    encoder = SampleEncoder(load_processor(args.model, trust_remote_code=args.trust_remote_code), options)
    summary, lengths = Summary(), Counter[int]()
    shown: list[tuple[Row, Sample]] = []

    def samples() -> Iterator[tuple[None, int]]:
        for row in all_rows(sources):
            verdict, sample = judge(row, encoder, "verify")
            summary.add(verdict)
            if verdict.fault:
                print(verdict.fault, file=sys.stderr)
            if sample is None:
                continue
            if args.json:
                counts = {key: value for key, value in verdict._asdict().items() if key != "fault"}
                print(json.dumps({"file": row.source.name, "row": row.place.row, **counts}))
            if not shown or shown[0][0].place.row < args.show:
                shown[:] = [(row, sample)]
            lengths[verdict.tokens] += 1
            yield None, verdict.tokens

    rows = sum(1 for _ in pack(samples(), options.pack))
    summary.packed_rows = rows if options.pack else 0
    if shown and not args.json:
        colour = sys.stdout.isatty() and not os.environ.get("NO_COLOR")
        print(f"{shown[0][0]}, with its labelled spans {'in green' if colour else 'in [[ ]]'}:\n")
        print(_highlight(shown[0][1], encoder.tokenizer, colour), *_histogram(lengths), "", sep="\n")
    print(summary, file=sys.stderr if args.json else sys.stdout)
    if summary.bad and not options.skip_bad_rows:
        print(
            f"A run would stop at the {summary.bad:,} bad row(s). Fix them, or pass --skip-bad-rows.", file=sys.stderr
        )
        return 1
    summary.require_samples(", ".join(args.source))
    return 0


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


def _highlight(sample: Sample, tokenizer: Any, colour: bool) -> str:
    opening, closing = ("\033[1;32m", "\033[0m") if colour else ("[[", "]]")
    pairs = zip(sample.input_ids.tolist(), (sample.labels != IGNORE).tolist(), strict=True)
    spans = []
    for labelled, group in itertools.groupby(pairs, key=lambda pair: pair[1]):
        text = _decode([id_ for id_, _ in group], tokenizer)
        if (hidden := len(text) - SHOWN_OF_A_SPAN) > 100:
            text = f"{text[: SHOWN_OF_A_SPAN // 2]} ...{hidden:,} characters... {text[-SHOWN_OF_A_SPAN // 2 :]}"
        text = "".join(c if c.isprintable() or c.isspace() else ascii(c)[1:-1] for c in text)  # no terminal codes
        spans.append(opening + text + closing if labelled else text)
    encoding = sys.stdout.encoding or "utf-8"
    return "".join(spans).encode(encoding, "backslashreplace").decode(encoding)


def _decode(ids: list[int], tokenizer: Any) -> str:
    """The text, with a run of one special token written as <image>*64."""
    added = tokenizer.added_tokens_decoder
    shortened: list[int] = []
    for id_, group in itertools.groupby(ids):
        count = len(list(group))
        folded = id_ in added and count > 3
        shortened += [id_, *tokenizer.encode(f"*{count}", add_special_tokens=False)] if folded else [id_] * count
    return tokenizer.decode(shortened, clean_up_tokenization_spaces=False)
