import pytest

from tests.finetune.lesson import Lesson


@pytest.fixture(scope="session")
def lesson(tmp_path_factory, ranks):  # `ranks` sets up the server that jobs fork from
    return Lesson(tmp_path_factory.mktemp("lesson"))


@pytest.fixture
def output(tmp_path):
    return tmp_path / "my output"


@pytest.fixture(scope="module")
def fresh_ranks(ranks):
    """Workers for one module alone: a run leaves its marks on a process, such as DeepSpeed's state."""
    ranks.stop(2)
    yield ranks
    ranks.stop(2)
