import pytest
from PIL import Image

from datamodules.occluders import VEHICLES_AND_PEOPLE, load_occluders
from partwise import InputError
from tests.helpers import save_image, write_coco


def test_voc_occluders_exclude_vehicles_and_people_and_differ_between_splits(real_data):
    val_names = [occluder.name for occluder in load_occluders(real_data / "voc2007-small", "val")]
    test_names = [occluder.name for occluder in load_occluders(real_data / "voc2007-small", "test")]

    # A name has the form "IMAGE/CLASS-INDEX".
    val_images = {name.split("/")[0] for name in val_names}
    test_images = {name.split("/")[0] for name in test_names}
    class_names = {name.split("/")[1].split("-")[0] for name in val_names + test_names}
    assert len(test_names) > 200
    assert val_images.isdisjoint(test_images)
    assert class_names.isdisjoint(VEHICLES_AND_PEOPLE)


def test_generated_occluders_differ_between_splits():
    val_textures = {occluder.rgb.tobytes() for occluder in load_occluders(None, "val")}
    test_textures = {occluder.rgb.tobytes() for occluder in load_occluders(None, "test")}

    assert val_textures.isdisjoint(test_textures)


def test_load_occluders_crops_transparent_pngs_and_rejects_opaque_ones(tmp_path):
    image = Image.new("RGBA", (40, 40))
    image.paste((0, 200, 0, 255), (5, 10, 25, 20))
    image.save(tmp_path / "leaf.png")

    [occluder] = load_occluders(tmp_path, "test")

    assert occluder.rgb.getcolors() == [(200, (0, 200, 0))]
    save_image(tmp_path / "opaque.png")
    with pytest.raises(InputError, match=r"opaque.png.*transparent"):
        load_occluders(tmp_path, "test")


def test_load_occluders_reads_coco_masks_of_allowed_classes(tmp_path):
    save_image(tmp_path / "a.png", size=(100, 100))
    geometry = ([10, 10, 60, 50], {"segmentation": [[10, 10, 70, 10, 70, 60, 10, 60]]})
    write_coco(tmp_path / "masks.json", {"a.png": [("Dog", *geometry), ("Car", *geometry)]})

    [occluder] = load_occluders(tmp_path, "test")

    assert occluder.name == "a/Dog-0"
    assert occluder.alpha.size == (60, 50)
    with pytest.raises(InputError, match="found no test occluder"):
        load_occluders(tmp_path, "test", ["dog", "car"])
