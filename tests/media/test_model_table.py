"""The table of model types in docs/models.md is what a sweep would write today."""

from pathlib import Path

import pytest
import torch.distributed as dist

from scripts.model_judge import judge
from scripts.model_table import WITH_MEDIA, entry_of, read_table
from sp_train.compat.copies import ties_by_position
from tests.media.tiers import in_turn

TABLE = read_table((Path(__file__).parents[2] / "docs/models.md").read_text())


SLOWEST = {"exaone4_5", "glm5_next", "janus", "lfm2_vl", "minicpm_ocr", "minicpmv4_6", "minicpmv4_7"}
DRAWN = {name for name, entry in TABLE.items() if entry.verdict == WITH_MEDIA} - SLOWEST


def judged(model_type):
    with ties_by_position():
        return judge(model_type, dist.get_rank())


@pytest.mark.parametrize("model_type", in_turn(DRAWN, 1, also=TABLE))
def test_a_sample_of_the_table(ranks, model_type):
    result = ranks(2, judged, model_type)[0]
    assert entry_of(result)[:2] == TABLE[model_type][:2], result["why"]
