"""NCCL reads its switch for the order of launches once, at the first collective."""

import os
import runpy
from unittest.mock import patch

import pytest
import torch.distributed as dist

from sp_train.comm import launch


@pytest.mark.parametrize(
    ("given", "started", "value", "warns"),
    [(None, False, "1", False), ("0", False, "0", False), ("1", True, "1", False), (None, True, "1", True)],
)
def test_it_is_set_on_import_and_a_late_import_is_told(monkeypatch, caplog, given, started, value, warns):
    monkeypatch.setattr("sp_train.comm.device.device_type", lambda: "cuda")
    with patch.dict(os.environ, {launch.LAUNCH_ORDER: given} if given else {}, clear=True):
        monkeypatch.setattr(dist, "is_initialized", lambda: started)
        imported = runpy.run_path(launch.__file__)
        assert os.environ[launch.LAUNCH_ORDER] == value
        monkeypatch.setattr(dist, "is_initialized", lambda: True)
        imported["join"](60)
    assert (launch.LAUNCH_ORDER in caplog.text) == warns
