"""The table of model types in docs/models.md. It is read as well as written, so that a few types can be judged anew."""

import re
from collections import Counter
from typing import NamedTuple

EXACT, REFUSED, UNBUILT, WRONG = "exact", "refused", "could not be built small", "WRONG"
WITH_MEDIA, UNJUDGED = "exact, with media", "not judged"
BEGIN, END = "<!-- written by scripts/sweep_models.py -->", "<!-- end -->"
WITH_REASONS = ["Why", "Types, and the module that is named"]
COLUMNS = {
    EXACT: ["Sharded", "Loss", "Packing", "Types"],
    WITH_MEDIA: ["Sharded", "Tower", "Packing", "Images", "Video", "Audio", "Types"],
    REFUSED: WITH_REASONS,
    WRONG: WITH_REASONS,
}
SECTIONS = (*COLUMNS, UNBUILT, UNJUDGED)
REASONS = {
    "mixes tokens outside": "A layer mixes tokens outside attention",
    "encoder-decoder": "It is an encoder-decoder model",
    "no stack of decoder layers": "It has no plain stack of decoder layers",
    "could not be run to check": "No small copy of it can be checked",
    "mask": "It builds its own mask, or computes with it",
    "gives another result": "It gives another result on a part of the tokens",
    "fails on a part": "It cannot run on a part of the tokens",
}


class Entry(NamedTuple):
    verdict: str
    cells: tuple[str, ...] = ()  # of its row, before the types
    note: str = ""  # in brackets behind its name


def entry_of(result):
    verdict, why = result["verdict"], result["why"]
    if verdict == UNBUILT:
        return Entry(verdict)
    if verdict == EXACT:
        sharded = "before the embedding" if result["lean"] else "after the embedding"
        packing, media = "yes" if result["packing"] else "refused", result["media"]
        notes = ["within rounding"] if result["rounding"] else []
        if not media:
            return Entry(EXACT, (sharded, "tiled" if result["tiled"] else "whole logits", packing), ", ".join(notes))
        notes += [] if result["tiled"] else ["whole logits"]
        tower = result["tower"] if "yes" in media.values() else ""
        cells = (sharded, tower, packing, *(media.get(modality, "") for modality in ("image", "video", "audio")))
        return Entry(WITH_MEDIA, cells, ", ".join(notes))
    reason = next((reason for words, reason in REASONS.items() if words in why), why.partition(". ")[0])
    module = re.search(r" \(([a-zA-Z]\w+)\) ", why)
    return Entry(verdict, (reason,), module[1] if module else "")


def read_table(page):
    entries = {}
    verdicts = {verdict.capitalize(): verdict for verdict in SECTIONS}
    for section in page.partition(BEGIN)[2].partition(END)[0].split("### ")[1:]:
        heading, *lines = section.splitlines()
        for line in lines:
            *cells, types = (cell.strip() for cell in line.strip("|").split("|"))
            for name, note in re.findall(r"`([^`]+)`(?: \(([^)]+)\))?", types):
                entries[name] = Entry(verdicts[heading], tuple(cells), note)
    return entries


def with_table(page, entries, version):
    counts = Counter(entry.verdict for entry in entries.values())
    lines = [
        f"Of {len(entries)} types in transformers {version}, **{counts[EXACT] + counts[WITH_MEDIA]} are exact**, "
        f"{counts[REFUSED]} are refused, {counts[UNBUILT]} could not be built small, and {counts[WRONG]} are wrong."
        + (f" The other {counts[UNJUDGED]} have not been judged with this release." if counts[UNJUDGED] else "")
    ]
    for verdict in filter(counts.get, SECTIONS):
        rows = {}
        for name, entry in sorted(entries.items()):
            if entry.verdict == verdict:
                rows.setdefault(entry.cells, []).append(f"`{name}`" + (f" ({entry.note})" if entry.note else ""))
        lines.append(f"\n### {verdict.capitalize()}\n")
        if columns := COLUMNS.get(verdict):
            lines += [f"| {' | '.join(columns)} |", "|---" * len(columns) + "|"]
            lines += [f"| {' | '.join(cells)} | {', '.join(types)} |" for cells, types in sorted(rows.items())]
        else:
            lines.append(", ".join(rows[()]))
    return "\n".join([page.partition(BEGIN)[0] + BEGIN, *lines, END + page.partition(END)[2]])
