import json

import numpy as np
import pytest
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from partwise import InputError
from partwise.metrics.coco_results import score_files
from tests.helpers import compute_naive_ap, load_json, write_coco

BBOX = [0, 0, 10, 10]
DISJOINT_BBOX = [50, 50, 10, 10]
ANNOTATIONS = {"a/1.jpg": [("door", BBOX)], "b/1.jpg": [("wheel", BBOX)]}


@pytest.fixture
def score_detections(tmp_path):
    def write_and_score(detections, annotations=ANNOTATIONS):
        detections_path = tmp_path / "detections.json"
        detections_path.write_text(json.dumps(detections))
        return score_files(write_coco(tmp_path / "annotations.json", annotations), detections_path)

    return write_and_score


def make_detection(image_id=1, category_id=1, bbox=BBOX, score=1.0, **fields):
    return {"image_id": image_id, "category_id": category_id, "bbox": bbox, "score": score, **fields}


def test_score_files_matches_numeric_and_string_ids(score_detections):
    assert score_detections([make_detection("1", 1.0), make_detection(1, 2)]) == {"door": 1, "wheel": 0}


def test_score_files_returns_zero_without_detections(score_detections):
    assert score_detections([]) == {"door": 0, "wheel": 0}


def test_score_files_prefers_names_to_ids(score_detections):
    detections = [
        make_detection(7, 9, file_name="images/b/1.jpg", label="wheel"),
        make_detection(8, 3, file_name="a\\1.jpg", label="mirror"),
    ]
    assert score_detections(detections) == {"door": 0, "wheel": 1}


def test_score_files_uses_ids_if_no_file_name_matches(score_detections):
    assert score_detections([make_detection(file_name="other.jpg")]) == {"door": 1, "wheel": 0}


@pytest.mark.parametrize("label", ["Front door", "FRONT_DOOR", " front-door", "FrontDoor"])
def test_score_files_ignores_case_and_separators_in_labels(score_detections, label):
    annotations = {"1.jpg": [("front door", BBOX), ("wheel", BBOX)]}
    detections = [make_detection(label=label), make_detection(label="wheel")]
    assert score_detections(detections, annotations) == {"front door": 1, "wheel": 1}


def test_score_files_keeps_categories_apart_that_differ_in_case(score_detections):
    annotations = {"1.jpg": [("door", BBOX), ("Door", DISJOINT_BBOX)]}
    detections = [make_detection(label="door"), make_detection(label="Door", bbox=DISJOINT_BBOX)]
    assert score_detections(detections, annotations) == {"door": 1, "Door": 1}
    with pytest.raises(InputError, match="'DOOR' fits the categories"):
        score_detections([make_detection(label="DOOR")], annotations)


@pytest.mark.parametrize("file_name", ["b/1.jpg", "B/1.JPG", "/data/b/1.png", "b/1"])
def test_score_files_matches_file_names_in_either_field(score_detections, file_name):
    expected_aps = {"door": 0, "wheel": 1}
    assert score_detections([make_detection(file_name, 2)]) == expected_aps
    assert score_detections([make_detection(1, 2, file_name=file_name)]) == expected_aps


def test_score_files_matches_a_path_that_ends_another(score_detections):
    annotations = {"1.jpg": [("door", BBOX)], "b/1.jpg": [("wheel", BBOX)]}
    detections = [make_detection("1.jpg", 1), make_detection("b/1.jpg", 2)]
    assert score_detections(detections, annotations) == {"door": 1, "wheel": 1}


def test_score_names_unknown_labels_and_categories_without_detections(cli, score_detections, tmp_path):
    score_detections([make_detection(label="door"), make_detection(2, label="tire")])

    stderr = cli("score", tmp_path / "annotations.json", tmp_path / "detections.json")[2]

    assert "'tire'" in stderr
    assert "AP is 0: 'wheel'" in stderr


def test_score_files_does_not_match_a_file_in_another_listed_directory(score_detections):
    annotations = {"a/1.jpg": [("door", BBOX)], "b/2.jpg": [("door", BBOX)]}
    with pytest.raises(InputError, match="matches no images"):
        score_detections([make_detection("b/1.jpg", label="door")], annotations)


def test_score_files_ignores_crowd_boxes(score_detections):
    annotations = {"1.jpg": [("door", BBOX), ("door", DISJOINT_BBOX, {"iscrowd": 1})]}
    detections = [make_detection(bbox=DISJOINT_BBOX), make_detection(score=0.5)]
    assert score_detections(detections, annotations) == {"door": 1}


@pytest.mark.parametrize(
    ("detections", "message"),
    [
        ([make_detection(image_id=5)], "image 5, which is not listed"),
        ([make_detection(category_id=0)], "category 0, which is not listed"),
        ([make_detection(score=float("nan"))], "not a number"),
        ([make_detection(score=None)], "not a number"),
        ([make_detection(bbox=[1, 2, 3])], "four numbers"),
        ([make_detection(file_name="1.jpg", label="door")], "matches 2 images"),
        ([make_detection(file_name="2.jpg", label="door")], "matches no images"),
        ([make_detection(file_name="x/a/1.jpg"), make_detection(file_name="y/a/1.jpg")], "match the same image"),
        ([make_detection(label="roof")], "none of its labels"),
        ([make_detection(label="door"), make_detection(label="wheels")], "'wheels' is not a category"),
        ([make_detection(bbox=[0.5, 0.5, 0.2, 0.2])], "fractions of the image"),
        ([{"image_id": 1, "category_id": 1, "bbox": BBOX}], "lacks 'score'"),
        ({"annotations": []}, "not COCO results"),
    ],
)
def test_score_files_rejects_invalid_detections(score_detections, detections, message):
    with pytest.raises(InputError, match=f"detections.json.*{message}"):
        score_detections(detections)


def convert_for_naive_ap(records, category_id, value_field):
    """Return (image id, `xyxy` box, `record[value_field]`) for each record of one category."""
    return [
        (record["image_id"], np.add(record["bbox"], [0, 0, *record["bbox"][:2]]), record[value_field])
        for record in records
        if record["category_id"] == category_id
    ]


def test_score_files_matches_naive_ap_and_pycocotools_on_real_annotations(real_data, tmp_path):
    annotations_path = real_data / "car-parts" / "annotations" / "test.json"
    document = load_json(annotations_path)
    rng = np.random.default_rng(0)
    detections = []
    for annotation in document["annotations"]:
        for score in rng.random(2):
            bbox = annotation["bbox"] + rng.normal(0, 0.15, 4) * np.tile(annotation["bbox"][2:], 2)
            detections.append(make_detection(annotation["image_id"], annotation["category_id"], bbox.tolist(), score))
    detections_path = tmp_path / "detections.json"
    detections_path.write_text(json.dumps(detections))

    class_aps = score_files(annotations_path, detections_path)

    for category in document["categories"]:
        expected_ap = compute_naive_ap(
            convert_for_naive_ap(detections, category["id"], "score"),
            convert_for_naive_ap(document["annotations"], category["id"], "iscrowd"),
        )
        assert class_aps[category["name"]] == pytest.approx(expected_ap)

    coco = COCO(annotations_path)
    coco.dataset["info"] = {}
    evaluator = COCOeval(coco, coco.loadRes(detections), "bbox")
    evaluator.evaluate()
    evaluator.accumulate()
    coco_map = evaluator.eval["precision"][0, :, :, 0, 2].mean()  # IoU 0.5, all areas, 100 detections per image
    assert np.mean(list(class_aps.values())) == pytest.approx(coco_map, abs=0.01)


def test_score_files_scores_keypoints_as_squares(score_detections):
    annotations = {"1.jpg": [("person", [0, 0, 112, 200], {"keypoints": [30, 30, 2, 80, 90, 1, 0, 0, 0]})]}
    detections = [
        make_detection(bbox=[5, 5, 50, 50], label="keypoint-01"),
        make_detection(bbox=[5, 5, 50, 50], label="keypoint-02"),
    ]
    object_detections = [make_detection(bbox=[0, 0, 112, 200], label="person")]

    assert score_detections(detections, annotations) == {"keypoint-01": 1, "keypoint-02": 0}
    assert score_detections(object_detections, annotations) == {"person": 1}


def test_score_files_matches_label_studio_urls(score_detections):
    annotations = {"/data/local-files/?d=cars%5Cred%20car.jpg": [("door", BBOX)]}

    assert score_detections([make_detection(file_name="red car.jpg", label="door")], annotations) == {"door": 1}
