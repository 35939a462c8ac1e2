from dataclasses import replace

import pytest

from datamodules import PartData
from partwise.scenes import get_object_instances
from partwise.transforms.flip import get_flip_label_map, infer_flip_label_map


def rename_parts(instances, get_new_name):
    def rename_object(annotated_object):
        parts = tuple(part._replace(name=get_new_name(part.name)) for part in annotated_object.parts)
        return replace(annotated_object, parts=parts)

    return [
        replace(instance, sample=replace(instance.sample, objects=tuple(map(rename_object, instance.sample.objects))))
        for instance in instances
    ]


def test_flip_label_map_pairs_sides_in_any_spelling():
    pairs = [("Left Eye", "Right Eye"), ("lfleg", "rfleg"), ("door_L", "door_R"), ("headlightLeft", "headlightRight")]
    expected = dict(pairs) | {right: left for left, right in pairs}
    expected |= {name: name for name in ("light", "roof", "left only")}
    assert get_flip_label_map(list(expected)) == expected


def test_infer_flip_label_map_disables_flips_for_unrecognized_side_names(instances):
    new_names = {"left lamp": "port lamp", "right lamp": "starboard lamp", "grille": "grille"}
    assert infer_flip_label_map(instances)["left lamp"] == "right lamp"
    assert infer_flip_label_map(rename_parts(instances, new_names.get)) is None


@pytest.mark.parametrize("dataset_name", ["car-parts", "cub-small"])
def test_infer_flip_label_map_needs_side_names_on_real_data(real_data, dataset_name):
    instances = get_object_instances(PartData(real_data / dataset_name).train_samples)
    assert infer_flip_label_map(instances) is not None
    assert infer_flip_label_map(rename_parts(instances, lambda name: name.replace("left", "near"))) is None
