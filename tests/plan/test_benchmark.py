import importlib.util
import json
import subprocess
import sys
from pathlib import Path

import pytest

from scripts.bench import contenders, report
from scripts.bench.registry import ROWS

SCRIPT = Path(__file__).parents[2] / "scripts/benchmark.py"


@pytest.mark.slow
def test_every_row_runs_and_the_contenders_agree(tmp_path):
    run = subprocess.run([sys.executable, SCRIPT, "--smoke", "--cpu"], cwd=tmp_path, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout + run.stderr
    folder = tmp_path / "outputs/benchmark"
    results = json.loads((folder / "results.json").read_text())
    figures = {figure["key"]: figure for figure in results["figures"]}
    assert {figure["row"] for figure in figures.values()} == ROWS.keys()
    assert all(figure["value"] > 0 for figure in figures.values())
    assert (folder / "results.md").read_text() in run.stdout
    assert (folder / "results.png").read_bytes().startswith(b"\x89PNG")

    assert list(results["absent"]) == ([] if importlib.util.find_spec("ringmaster") else ["ringmaster"])
    for row in ("document", "padded", "tail", "memory"):
        losses = figures[row]["details"]["losses"]
        assert {*losses, *results["absent"]} - {contenders.UNKEPT} == {
            "sp_train",
            "DeepSpeed",
            "DeepSpeed, tiled",
            "ringmaster",
        }
        assert max(losses.values()) == pytest.approx(min(losses.values()), rel=1e-5)

    # Forward, recomputation and backward each trade half of q, k, v and the output. The first two gather positions.
    traded, positions = 64 * (8 + 2 + 2 + 8) * 16 * 4 // 2, 64 * 8
    expected = {"collectives": 5 + 5 + 4, "bytes": 3 * traded + 2 * positions}
    assert figures["document"]["details"]["per layer"]["DeepSpeed"] == expected


def test_a_missing_peer_and_a_disagreement_are_reported(monkeypatch):
    monkeypatch.setitem(contenders.MODULES, "peer", "a_package_that_is_not_installed")
    values = {"document": 1.2, "padded": 3.5, "tail": None}
    figures = [
        {"key": key, "label": key, "value": value, "unit": "s", "measured": {}, "details": {"agree": key != "padded"}}
        | {"form": "{:.3g}x faster"}
        for key, value in values.items()
    ]
    results = {"machine": "", "figures": figures, "skipped": {}, "failed": {}}
    printed = report.markdown(results | {"absent": {"peer": contenders.absence("peer")}})
    assert "| 3.5x faster |" in printed and "| no peer |" in printed
    assert "Absent: peer (ModuleNotFoundError" in printed and "disagree** in: padded" in printed
