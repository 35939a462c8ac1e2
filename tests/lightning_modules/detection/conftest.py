import pytest

from tests.helpers import write_shape_dataset
from tests.lightning_modules.detection.helpers import create_data


@pytest.fixture(scope="session")
def tiny_dataset(tmp_path_factory):
    """Seven training images, one validation image and three test images."""
    return write_shape_dataset(tmp_path_factory.mktemp("tiny"), {"train": 8, "test": 3})


@pytest.fixture
def tiny_data(tiny_dataset):
    return create_data(tiny_dataset)


@pytest.fixture
def empty_cache_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("PARTWISE_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"
