import pytest

from datamodules import PartData
from partwise.scenes import get_object_instances


@pytest.fixture(scope="session")
def instances(shape_dataset):
    return get_object_instances(PartData(shape_dataset).train_samples)
