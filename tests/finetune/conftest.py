import pytest

from tests.finetune.lesson import Lesson


@pytest.fixture(scope="session")
def lesson(tmp_path_factory, ranks):  # `ranks` sets up the server that jobs fork from
    return Lesson(tmp_path_factory.mktemp("lesson"))
