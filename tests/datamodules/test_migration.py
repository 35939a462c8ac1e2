import shutil
from pathlib import Path

import pytest
import yaml

import datamodules
from datamodules import PartData
from partwise.scenes import compute_data_fingerprint
from tests.helpers import load_json

ALL_SPLITS = ("train", "val", "test")
STORED_DIRECTORY = Path(__file__).parents[1] / "stored"


@pytest.mark.parametrize("archive_name", ["format-1.zip", "interrupted-format-1.zip"])
def test_format_1_fingerprint_matches_stored_runs(archive_name, tmp_path, monkeypatch):
    shutil.unpack_archive(STORED_DIRECTORY / archive_name, tmp_path)
    monkeypatch.chdir(tmp_path)
    run_directories = [path.parent for path in tmp_path.rglob("data.json")]
    assert len(run_directories) >= 3

    for run_directory in run_directories:
        config = yaml.safe_load((run_directory / "config.yaml").read_text().replace("{root}", str(tmp_path)))
        data_class = getattr(datamodules, config["data"]["class_path"].rpartition(".")[2])
        data = data_class(**config["data"]["init_args"])
        data.groups_copies = False

        expected = load_json(run_directory / "data.json")["fingerprint"]
        assert data.compute_fingerprint(ALL_SPLITS, run_format=1) == expected, run_directory.name


def test_current_fingerprint_hashes_the_requested_splits(shape_dataset):
    data = PartData(shape_dataset, levels=[0, 1])

    assert data.compute_fingerprint(("test",), run_format=2) == compute_data_fingerprint(data.test_samples)
    assert data.compute_fingerprint(ALL_SPLITS, run_format=2) != compute_data_fingerprint(data.test_samples)
