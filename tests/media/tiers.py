"""Keeps a few of a test's cases for the daily run."""

import pytest


def daily(cases, *kept):
    """The `cases` for `parametrize`, with all but those `kept` marked as slow."""
    return [
        pytest.param(*(case if isinstance(case, tuple) else [case]), marks=() if case in kept else pytest.mark.slow)
        for case in cases
    ]
