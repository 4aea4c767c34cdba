"""Loss and gradients of each vision-language family, against the unpatched model in one process."""

import pytest

from tests.support.parity import STRATEGIES, check_cases
from tests.vision.families import CONFIGS, vision_cases, vision_pair


def every_case(family, strategies, **settings):
    for attention in strategies:
        check_cases(*vision_pair(family, attention, **settings), vision_cases(family), attention)


@pytest.mark.parametrize("family", CONFIGS)
def test_images_and_video_padded_and_packed(ranks, family):
    ranks(2, every_case, family, STRATEGIES)
