"""Keeps a few of a test's cases for the daily run."""

import os
import random
from datetime import date

import pytest


def daily(cases, *kept):
    """The `cases` for `parametrize`, with all but those `kept` marked as slow."""
    return [
        pytest.param(*(case if isinstance(case, tuple) else [case]), marks=() if case in kept else pytest.mark.slow)
        for case in cases
    ]


def in_turn(cases, count, also=()):
    """A few of the `cases` for the slow tier, by the day. SP_TRAIN_TEST_ALL=1 takes them all, and those `also`."""
    if os.environ.get("SP_TRAIN_TEST_ALL"):
        return daily(sorted({*cases, *also}))
    seed = int(os.environ.get("SP_TRAIN_TEST_SEED", date.today().toordinal()))
    return daily(random.Random(seed).sample(sorted(cases), count))
