"""`sp-train evaluate` on the simulated device, against stock transformers on the CPU."""

import pytest

from tests.evaluation.cases import assert_as_stock, evaluate, video_rows, write_rows
from tests.evaluation.test_command import MEDIA_FLAGS, save_lively_model

pytestmark = pytest.mark.simulated


def test_video_questions_with_whole_and_with_divided_weights(on_device, tmp_path, output):
    model, rows = save_lively_model("qwen3_vl", tmp_path / "model"), video_rows(tmp_path)
    words = "--model", model, "--data", write_rows(tmp_path / "rows.jsonl", rows), "--output", output, *MEDIA_FLAGS
    for engine in ("zero2", "zero3"):
        on_device(2, evaluate, *words, "--dtype", "float32", "--deepspeed", engine, "--overwrite")
        assert_as_stock(output, model, tmp_path, rows)
