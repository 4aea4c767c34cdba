import os
import tempfile
from pathlib import Path

import pytest

from tests.slurm.cluster import Cluster, missing_packages


@pytest.fixture(scope="session")
def cluster():
    if os.geteuid() != 0:
        pytest.skip("a private SLURM cluster needs root, for its daemons and its network namespace")
    if missing := missing_packages():
        pytest.skip(f"SLURM is not installed: apt-get install --no-install-recommends {' '.join(missing)}")
    with tempfile.TemporaryDirectory() as folder:  # pytest's own paths can be too long for a socket
        cluster = Cluster(Path(folder))
        try:
            cluster.start()
            yield cluster
        finally:
            cluster.stop()
