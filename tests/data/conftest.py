import datasets
import pytest

from tests.data.helpers import picture


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """A folder with a.png and b.png, and a `datasets` cache of its own."""
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    folder = tmp_path / "my [data]"
    folder.mkdir()
    picture(40, 24, seed=1).save(folder / "a.png")
    picture(16, 32, seed=2).save(folder / "b.png")
    return folder
