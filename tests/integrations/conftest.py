import pytest

from tests.integrations.trl_runs import save_models


@pytest.fixture
def models(tmp_path):
    """A folder with the tiny models of `save_models`."""
    save_models(tmp_path)
    return tmp_path
