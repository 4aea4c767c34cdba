import os
import shutil
import tempfile
from pathlib import Path

import pytest

from tests.slurm.cluster import Cluster, install


@pytest.fixture(scope="session")
def cluster():
    if os.geteuid() != 0:
        pytest.skip("a private SLURM cluster needs root, for its daemons and its network namespace")
    if not shutil.which("apt-get") and not shutil.which("slurmd"):
        pytest.skip("SLURM is not installed, and these tests install it with apt-get")
    install()
    with tempfile.TemporaryDirectory() as folder:  # pytest's own paths can be too long for a socket
        cluster = Cluster(Path(folder))
        try:
            cluster.start()
            yield cluster
        finally:
            cluster.stop()
