from multiprocessing import forkserver
from unittest import mock

import pytest

from tests.simulated.build import environment


@pytest.fixture(scope="package")
def on_device(ranks):
    """`ranks`, and all else that forks from its server, with the simulated device. This process keeps to the CPU."""

    def restart():
        ranks.stop()
        forkserver._forkserver._stop()

    restart()
    with mock.patch.dict("os.environ", environment()):
        forkserver.ensure_running()
    yield ranks
    restart()
