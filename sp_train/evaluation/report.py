"""From the rows' records to means, breakdowns, a table and a plot."""

import json
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from sp_train.data.errors import BadRow
from sp_train.data.records import Row
from sp_train.errors import suggest
from sp_train.evaluation.options import EvaluationError, EvaluationOptions, metric_names

Record = dict[str, Any]  # a line of predictions.jsonl
Keys = dict[str, list[list[str]]]  # for each key to break down by, each row's values

LENGTH = "length"
NO_VALUE = "(none)"


def means(records: Sequence[Record], options: EvaluationOptions) -> dict[str, float]:
    """The loss is a mean over tokens, as in training. The others are means over the rows that they apply to."""
    found = {}
    for name in metric_names(options):
        scored = [record for record in records if name in record.get("scores", ())]
        weights = [record["loss_tokens"] if name == "loss" else 1 for record in scored]
        if scored:
            total = sum(record["scores"][name] * weight for record, weight in zip(scored, weights, strict=True))
            found[name] = total / sum(weights)
    return found


def read_keys(rows: Sequence[Row], names: Sequence[str]) -> Keys:
    """A dot in a name goes into a nested object. A row with a list counts under each of its values."""
    keys: Keys = {name: [] for name in names if name != LENGTH}
    known: set[str] = set()
    for row in rows if keys else ():
        try:
            fields = row.load()
        except BadRow:
            fields = {}
        known.update(fields if isinstance(fields, Mapping) else ())
        for name, values in keys.items():
            value = _looked_up(fields, name)
            texts = [_as_text(item) for item in (value if isinstance(value, list) else [value]) if item is not None]
            values.append(list(dict.fromkeys(texts)))
    for name, values in keys.items():
        if not any(values):
            raise EvaluationError(f"No row has the key {name!r} to break the results down by.{suggest(name, known)}")
    return keys


def summarize(records: Sequence[Record], keys: Keys, options: EvaluationOptions) -> dict[str, Any]:
    """The content of metrics.json."""
    run = [record for record in records if "skipped" not in record]

    def parts(values_of: Callable[[Record], Iterable[Any]]) -> dict[str, dict[str, float]]:
        grouped = defaultdict(list)
        for record in run:
            for value in values_of(record):
                grouped[value].append(record)
        ordered = sorted(grouped.items(), key=lambda item: _numbers_first(item[0]))
        return {str(value): {"rows": len(own), **means(own, options)} for value, own in ordered}

    by = {LENGTH: parts(lambda record: [1 << (record["tokens"] - 1).bit_length()])}
    if len({record["source"] for record in run}) > 1:
        by["source"] = parts(lambda record: [record["source"]])
    for name, values in keys.items():
        by[name] = parts(lambda record, values=values: values[record["index"]] or [NO_VALUE])  # type: ignore[misc]
    return {
        "rows": len(run),
        "skipped": len(records) - len(run),
        "truncated": sum("truncated" in record for record in run),
        "metrics": (overall := means(run, options)),
        "scored_rows": {name: sum(name in record["scores"] for record in run) for name in overall},
        "by": by,
    }


def table(summary: Mapping[str, Any]) -> str:
    names = list(summary["metrics"])
    parts = [("all", {"rows": summary["rows"], **summary["metrics"]})]
    for key, values in summary["by"].items():
        for value, part in values.items():
            parts.append((f"up to {int(value):,} tokens" if key == LENGTH else f"{key}: {value}", part))
    lines = [["", "rows", *names]]
    for label, part in parts:
        lines.append([label, f"{part['rows']:,}", *(f"{part[name]:.4f}" if name in part else "-" for name in names)])
    first, *widths = (max(map(len, column)) for column in zip(*lines, strict=True))
    return "\n".join("  ".join([label.ljust(first), *map(str.rjust, cells, widths)]) for label, *cells in lines)


def plot(summary: Mapping[str, Any], path: Path) -> None:
    """Every measure but the loss against the length, or the loss if it is the only one."""
    from matplotlib.figure import Figure

    by_length = {int(tokens): part for tokens, part in summary["by"][LENGTH].items()}
    names = [name for name in summary["metrics"] if name != "loss"] or ["loss"]
    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    for name in names:
        points = {tokens: part[name] for tokens, part in by_length.items() if name in part}
        axes.plot(list(points), list(points.values()), marker="o", label=name)
    axes.set_xscale("log", base=2)
    axes.set_xticks(list(by_length), [f"{tokens:,}\n{part['rows']:,} rows" for tokens, part in by_length.items()])
    axes.set(xlabel="Tokens in the prompt, up to", ylabel="Loss" if names == ["loss"] else "Accuracy")
    if names != ["loss"] and all(0 <= part.get(name, 0) <= 1 for part in by_length.values() for name in names):
        axes.set_ylim(-0.03, 1.03)
    axes.legend()
    figure.savefig(path, dpi=120)


def _looked_up(fields: Any, name: str) -> Any:
    if not isinstance(fields, Mapping):
        return None
    outer, _, inner = name.partition(".")
    return fields[name] if name in fields else _looked_up(fields.get(outer), inner)


def _as_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)


def _numbers_first(value: Any) -> tuple[float, str]:
    try:
        return float(value), ""
    except ValueError:
        return float("inf"), value
