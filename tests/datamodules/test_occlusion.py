from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from datamodules import PartData
from datamodules.occluders import load_occluders
from datamodules.occlusion import count_out_of_range_objects, occlude_sample
from experiments.commands.occlude import export_levels
from partwise import InputError
from partwise.scenes import AnnotatedObject, DetectionSample, Part, compute_data_fingerprint, get_part_boxes
from tests.helpers import load_json, save_image, write_coco

IMAGE_SIZE = (200, 150)
PROTOCOL = {1: (2, 0.2, 0.4), 2: (3, 0.4, 0.6), 3: (4, 0.6, 0.8)}  # Occluder count, minimum and maximum fraction


@pytest.fixture(scope="module")
def occluders():
    return load_occluders(None, "test")


def create_object(box, part_box=None, load_mask=None):
    return AnnotatedObject(np.array(box, float), (Part("wheel", part_box or box),), load_mask=load_mask)


def create_sample(*objects):
    return DetectionSample(Path("a.png"), IMAGE_SIZE, "digest", Image.new("RGB", IMAGE_SIZE, "#f0f").copy, objects)


def get_changed_pixels(sample, occluded_sample):
    return (np.asarray(occluded_sample.load_image()) != np.asarray(sample.load_image())).any(axis=2)


@pytest.mark.parametrize("level", PROTOCOL)
@pytest.mark.parametrize("has_mask", [False, True])
def test_occlude_sample_follows_protocol_for_one_object(occluders, level, has_mask):
    occluder_count, min_fraction, max_fraction = PROTOCOL[level]
    object_mask = np.zeros(IMAGE_SIZE[::-1], bool)
    object_mask[30:130, 20:180] = np.tri(100, 160, dtype=bool) if has_mask else True
    sample = create_sample(create_object((20, 30, 180, 130), (30, 90, 70, 130), object_mask.copy if has_mask else None))

    for seed in range(10):
        occluded_sample = occlude_sample(sample, level, occluders, np.random.default_rng(seed))

        is_changed = get_changed_pixels(sample, occluded_sample)
        assert (is_changed == occluded_sample.occlusion.load_mask()).all()
        assert len(occluded_sample.occlusion.occluder_names) == occluder_count
        assert occluded_sample.objects[0].occluded_fraction == is_changed[object_mask].mean()
        assert min_fraction <= is_changed[object_mask].mean() < max_fraction
        expected_part = sample.parts[0]._replace(occluded_fraction=is_changed[90:130, 30:70].mean())
        assert occluded_sample.parts == (expected_part,)


@pytest.mark.parametrize("box", [(5, 5, 12, 12), (0, 70, 200, 76), (0, 0, 200, 150)])
def test_occlude_sample_handles_small_thin_and_full_image_objects(occluders, box):
    occluded_sample = occlude_sample(create_sample(create_object(box)), 3, occluders, np.random.default_rng(0))

    assert 0.6 <= occluded_sample.objects[0].occluded_fraction < 0.8


@pytest.mark.parametrize("level", PROTOCOL)
def test_occlude_sample_brings_adjacent_and_overlapping_objects_into_range(occluders, level):
    _, min_fraction, max_fraction = PROTOCOL[level]
    boxes = [(0, 0, 80, 70), (80, 0, 160, 70), (40, 50, 120, 120), (150, 90, 200, 150)]
    sample = create_sample(*map(create_object, boxes))

    for seed in range(3):
        occluded_sample = occlude_sample(sample, level, occluders, np.random.default_rng(seed))

        is_changed = get_changed_pixels(sample, occluded_sample)
        assert (is_changed == occluded_sample.occlusion.load_mask()).all()
        for (left, top, right, bottom), occluded_object in zip(boxes, occluded_sample.objects, strict=True):
            assert occluded_object.occluded_fraction == is_changed[top:bottom, left:right].mean()
            assert min_fraction <= occluded_object.occluded_fraction < max_fraction
        assert not any(part.difficult for part in occluded_sample.parts)


def test_occlude_sample_rejects_unoccludable_object_unless_it_has_neighbors(occluders):
    one_pixel_object = create_object((5, 5, 6, 6))
    large_object = create_object((50, 50, 150, 150))
    rng = np.random.default_rng(0)

    occluded_sample = occlude_sample(create_sample(one_pixel_object, large_object), 2, occluders, rng)

    assert [part.difficult for part in occluded_sample.parts] == [True, False]
    assert count_out_of_range_objects([occluded_sample]) == 1
    with pytest.raises(InputError, match=r"a\.png: cannot occlude 40% to 60%"):
        occlude_sample(create_sample(one_pixel_object), 2, occluders, rng)


def test_part_data_occlusion_depends_only_on_data_seed(vehicle_dataset):
    data = PartData(vehicle_dataset, seed=0)
    fingerprint = compute_data_fingerprint(data.test_samples)

    assert compute_data_fingerprint(PartData(vehicle_dataset, seed=0).test_samples) == fingerprint
    assert compute_data_fingerprint(PartData(vehicle_dataset, seed=1).test_samples) != fingerprint
    assert PartData(vehicle_dataset, levels=[2]).test_samples[0].load_image() == data.test_samples[14].load_image()
    assert not any(sample.occlusion for sample in data.train_samples)


def test_export_levels_writes_each_image_once_with_all_objects(tmp_path):
    triangle = {"segmentation": [[0, 0, 30, 0, 0, 40]]}
    first_car = [("car", [0, 0, 30, 40], triangle), ("door", [4, 6, 20, 10])]
    second_car = [("car", [32, 0, 30, 40]), ("lamp", [40, 5, 8, 8])]
    save_image(tmp_path / "data" / "test" / "two.png", seed=0)
    save_image(tmp_path / "data" / "test" / "one.png", seed=1)
    write_coco(tmp_path / "data" / "test.json", {"two.png": first_car + second_car, "one.png": second_car})
    data = PartData(tmp_path / "data", object_class="car", levels=[2])

    [level_directory] = export_levels(data, tmp_path / "export")

    images = load_json(level_directory / "annotations" / "test.json")["images"]
    assert [0.4 <= image["occluded_ratio"] < 0.6 for image in images] == [True, True]
    exported_samples = PartData(level_directory, levels=[0]).test_samples
    for actual, expected in zip(exported_samples, data.test_samples, strict=True):
        assert actual.load_image().tobytes() == expected.load_image().tobytes()
        for actual_object, expected_object in zip(actual.objects, expected.objects, strict=True):
            np.testing.assert_array_equal(actual_object.box, expected_object.box)
            np.testing.assert_array_equal(get_part_boxes(actual_object.parts), get_part_boxes(expected_object.parts))
    exported_mask = exported_samples[0].objects[0].load_mask()
    np.testing.assert_array_equal(exported_mask, data.test_samples[0].objects[0].load_mask())


def test_occlude_sample_limits_the_objects_that_get_occluders(occluders, monkeypatch):
    monkeypatch.setattr("datamodules.occlusion.MAX_OCCLUDED_OBJECT_COUNT", 1)
    sample = create_sample(create_object((180, 130, 195, 145)), create_object((0, 0, 40, 40)))

    occluded_sample = occlude_sample(sample, 1, occluders, np.random.default_rng(0))

    assert [part.difficult for part in occluded_sample.parts] == [True, False]
