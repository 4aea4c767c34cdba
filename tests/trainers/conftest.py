from unittest import mock

import pytest

from tests.trainers.trl_runs import save_models

OFFLINE = "huggingface_hub.constants.HF_HUB_OFFLINE"


def offline(function, *args, **kwargs):
    with mock.patch(OFFLINE, True):
        return function(*args, **kwargs)


@pytest.fixture
def ranks(ranks):
    """Every model here is local, but bitsandbytes, which TRL and peft import, would look for kernels on the hub."""
    with mock.patch(OFFLINE, True):
        yield lambda world, *args, **kwargs: ranks(world, offline, *args, **kwargs)


@pytest.fixture
def models(tmp_path):
    """A folder with the tiny models of `save_models`."""
    save_models(tmp_path)
    return tmp_path
