import h5py
import numpy as np
import pytest
from scipy.io import savemat

from datamodules import PartData, VehicleOcclusion, VehicleSemanticPart
from partwise import InputError
from partwise.ops.boxes import box_size
from partwise.scenes import Part, get_part_boxes
from tests.helpers import load_json, make_noise_image, save_image

WHEEL_BOXES = [0, 0, 100, 100, -4, 11, 20, 35]  # In the rescaled object and in the image. A row adds the part id.


def create_cell_array(values):
    """Return a MATLAB cell array with one column."""
    array = np.empty((len(values), 1), object)
    for index, value in enumerate(values):
        array[index, 0] = value
    return array


def write_mat(path, variables):
    path.parent.mkdir(parents=True, exist_ok=True)
    savemat(path, variables)


def write_annotated_image(root, class_name, image_id, image_size, objects):
    """`objects` holds each object's box and its list of (K, 9) arrays, one for each part id."""
    class_directory = f"{class_name}_imagenet"
    pascal_root = root / "PASCAL3D+_release1.1"
    save_image(pascal_root / "Images" / class_directory / f"{image_id}.JPEG", sum(image_id.encode()), image_size)

    object_rows = [(class_name, np.array([box])) for box, _ in objects]
    object_structs = np.array([object_rows], [("class", object), ("bbox", object)])
    write_mat(
        pascal_root / "Annotations" / class_directory / f"{image_id}.mat", {"record": {"objects": object_structs}}
    )

    id_column = create_cell_array([image_id] * len(objects))
    part_column = create_cell_array([create_cell_array(part_arrays) for _, part_arrays in objects])
    part_path = root / "PASCAL3D+_sp" / class_directory / "transfered" / f"{image_id}.mat"
    write_mat(part_path, {"anno": np.hstack([id_column, part_column])})


def write_split_list(root, class_name, split, text):
    directory = root / "PASCAL3D+_sp" / "file_list" / f"{split}_list"
    directory.mkdir(parents=True, exist_ok=True)
    (directory / f"{class_name}_mergelist_rand_{split}.txt").write_text(text)


def create_occluded_image(level, object_number):
    return make_noise_image([level, object_number])


@pytest.fixture
def root(tmp_path):
    part_arrays = [
        np.array([[*WHEEL_BOXES, 1], [*WHEEL_BOXES, 7]], float),  # The second row has another part's id.
        np.zeros((0, 0)),
        np.ones((1, 8)),  # One column is missing.
        np.array([[*WHEEL_BOXES, 4]]),
    ]
    objects = [([1, 1, 30, 30], part_arrays), ([5, 3, 70, 40], part_arrays)]
    for class_name in ("car", "train"):
        for image_id in ("n1", "n2", "n3"):
            write_annotated_image(tmp_path, class_name, image_id, (64, 48), objects)
        write_split_list(tmp_path, class_name, "train", "n1 1\nn1 2\nn2 1\n")
        write_split_list(tmp_path, class_name, "test", "n3 2\r\n")
    for level, suffix in enumerate(("ONE", "FIVE", "NINE"), 1):
        directory = tmp_path / "PASCAL3D+_occ" / "occ" / f"carLEVEL{suffix}"
        directory.mkdir(parents=True)
        for object_number in (1, 2):
            with h5py.File(directory / f"n3_{object_number}.mat", "w", userblock_size=512) as file:
                file["record/img"] = np.asarray(create_occluded_image(level, object_number)).transpose(2, 1, 0)
    return tmp_path


def test_vehicle_reader_reads_listed_objects_and_skips_malformed_rows(root):
    data = VehicleSemanticPart(root, "train", levels=[0])

    [sample] = data.test_samples
    [vehicle] = sample.objects
    assert vehicle.box.tolist() == [4, 2, 64, 40]
    assert vehicle.parts == (Part("part-01", (-5, 10, 20, 35)), Part("part-04", (-5, 10, 20, 35)))
    assert data.category_ids == {"part-01": 1, "part-04": 4}
    object_counts = [(sample.path.stem, len(sample.objects)) for sample in data.train_samples + data.val_samples]
    assert sorted(object_counts) == [("n1", 2), ("n2", 1)]


def test_vehicle_occlusion_uses_stored_images_with_unoccluded_boxes(root):
    for data in (VehicleOcclusion(root), PartData(root, object_class="car")):
        unoccluded_sample, *occluded_samples = data.test_samples

        assert [sample.level for sample in occluded_samples] == [1, 2, 3]
        for sample in occluded_samples:
            assert sample.load_image() == create_occluded_image(sample.level, 2)
            np.testing.assert_array_equal(get_part_boxes(sample.parts), get_part_boxes(unoccluded_sample.parts))
    assert all(sample.occlusion for sample in VehicleSemanticPart(root).test_samples[1:])


def test_vehicle_occlusion_scores_each_object_in_its_own_stored_image(root):
    write_split_list(root, "car", "test", "n3 2\nn3 1\n")

    unoccluded_sample, first_sample, second_sample = VehicleOcclusion(root, levels=[0, 3]).test_samples

    assert [part.difficult for part in unoccluded_sample.parts] == [False] * 4
    assert first_sample.load_image() == create_occluded_image(3, 2)
    assert [part.difficult for part in first_sample.parts] == [False, False, True, True]
    assert second_sample.load_image() == create_occluded_image(3, 1)
    assert [part.difficult for part in second_sample.parts] == [True, True, False, False]


def test_vehicle_reader_ignores_the_voc_lists_in_pascal3d(root):
    list_directory = root / "PASCAL3D+_release1.1" / "PASCAL" / "VOCdevkit" / "VOC2012" / "ImageSets" / "Main"
    list_directory.mkdir(parents=True)
    (list_directory / "car_train.txt").write_text("2008_000008 -1\n")

    assert len(VehicleSemanticPart(root).annotations.splits["train"]) == 3


def test_vehicle_occlusion_omits_objects_without_a_stored_image(root):
    write_split_list(root, "car", "test", "n3 2\nn3 1\n")
    (root / "PASCAL3D+_occ" / "occ" / "carLEVELNINE" / "n3_2.mat").unlink()

    samples = VehicleOcclusion(root, levels=[1, 3]).test_samples

    assert [sample.level for sample in samples] == [1, 1, 3]
    assert samples[-1].load_image() == create_occluded_image(3, 1)


def test_vehicle_reader_names_missing_class_level_and_object(root):
    with pytest.raises(InputError, match="object_class to one of: car, train"):
        PartData(root).test_dataloader()
    with pytest.raises(InputError, match="LEVELONE"):
        VehicleOcclusion(root, "train").test_dataloader()
    write_split_list(root, "car", "test", "n3 3")
    with pytest.raises(InputError, match=r"n3.mat.*no object 3"):
        VehicleSemanticPart(root).test_dataloader()


def test_real_vehicle_parts_are_100_pixels_at_training_scale(real_data, root):
    car = load_json(real_data / "formats" / "vehicle-semantic-part" / "one-car.json")
    rows = np.array(car["rows"])
    part_ids = rows[:, 8]
    part_arrays = [
        rows[part_ids == part_id] if part_id in part_ids else np.zeros((0, 0))
        for part_id in range(1, car["num_parts"] + 1)
    ]
    image_size = (car["image_width"], car["image_height"])
    write_annotated_image(root, "car", "real", image_size, [(car["object_bbox"], part_arrays)] * 2)
    write_split_list(root, "car", "test", f"real {car['object_index']}")

    [sample] = VehicleSemanticPart(root, levels=[0]).test_samples

    assert len(sample.parts) == len(rows)
    scaled_sizes = box_size(get_part_boxes(sample.parts)) * 224 / sample.objects[0].short_edge
    np.testing.assert_allclose(scaled_sizes, 100, atol=1.5)
