"""`partwise test` and resumed runs score no image that the model has seen."""

import json
import shutil

import pytest

from datamodules import CategoryData
from experiments.training.run_directory import RunDirectory
from experiments.training.splits import SPLITS, find_training_images, restore_splits
from tests.datamodules.test_copies import get_roboflow_name, get_stems, make_texture, write_images
from tests.helpers import ON_CPU


def write_data_record(run, data, **fields):
    digests = sorted(sample.digest for sample in data.train_samples + data.val_samples)
    record = {"format": 2, "fingerprint": data.compute_fingerprint(SPLITS, 2), "training_images": digests}
    run.path.mkdir()
    run.data_path.write_text(json.dumps(record | fields))


def test_test_command_rejects_training_images_as_the_test_split(cli, detect_run, shape_dataset, tmp_path):
    data_root = shutil.copytree(shape_dataset, tmp_path / "data")

    exit_code, _, stderr = cli(
        "test", detect_run, "--out", tmp_path / "out", "--data.root", data_root, "--data.splits.test=train.json", ON_CPU
    )

    assert exit_code == 1
    assert "are the model's training or validation images" in stderr


def test_stored_run_resumes_on_its_training_images_and_scores_none_of_their_copies(tmp_path):
    images = {
        f"class{index % 2}/{get_roboflow_name(index // 2 if index < 24 else index, index)}": make_texture(index)
        for index in range(40)
    }
    images |= {f"class{index % 2}/{get_roboflow_name(index // 2, 99)}": make_texture(99 + index) for index in range(24)}
    write_images(tmp_path / "data", images)
    stored_data = CategoryData(tmp_path / "data")
    stored_data.groups_copies = False
    run = RunDirectory(tmp_path / "run")
    write_data_record(run, stored_data)

    data = CategoryData(tmp_path / "data")
    recorded_data = restore_splits(run, data)

    run.check_data(lambda run_format: recorded_data.compute_fingerprint(SPLITS, run_format))
    assert get_stems(data.train_samples) == get_stems(stored_data.train_samples)
    assert get_stems(data.test_samples) < get_stems(stored_data.test_samples)
    sources = [
        {(sample.labels, sample.path.name.split("_")[0]) for sample in samples}
        for samples in (data.train_samples, data.test_samples)
    ]
    assert sources[0].isdisjoint(sources[1])


@pytest.mark.parametrize(("tests_on_val", "expected_count"), [(True, 2), (False, 4)])
def test_validation_images_are_scored_only_on_request(tmp_path, tests_on_val, expected_count):
    names = [f"{split}/{label}/0.png" for split in SPLITS for label in "ab"]
    write_images(tmp_path / "data", {name: make_texture(index) for index, name in enumerate(names)})
    run = RunDirectory(tmp_path / "run")
    write_data_record(run, CategoryData(tmp_path / "data"), groups_copies=True)

    training_images = find_training_images(run, CategoryData(tmp_path / "data"), tests_on_val)

    assert len(training_images.digests) == expected_count
