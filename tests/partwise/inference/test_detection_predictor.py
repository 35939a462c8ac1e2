import numpy as np
import pytest
import torch
from PIL import Image

import partwise
from tests.partwise.detection.builders import make_shape_image

DETECTOR_NAMES = ["detect", "deepvoting", "kvc", "vt", "rcnn"]


@pytest.fixture
def image_paths(vehicle_dataset):
    return sorted((vehicle_dataset / "test").iterdir())


def test_predictor_returns_boxes_in_pixels_of_upscaled_image(deepvoting_run, image_paths):
    image = Image.open(image_paths[0])
    small, large = partwise.load(deepvoting_run)([image, image.resize((3 * image.width, 3 * image.height))])
    np.testing.assert_allclose(large.boxes[large.labels.index(small.labels[0])] / 3, small.boxes[0], atol=15)


@pytest.mark.parametrize("name", ["detect", "deepvoting", "rcnn"])
def test_predictor_undoes_downscaling_of_large_image(stored_archive, monkeypatch, name):
    predictor = partwise.load(stored_archive / name, "cpu")
    monkeypatch.setattr(type(predictor.model), "max_input_pixels", 200 * 160)
    image = make_shape_image((200, 160), [50, 20, 160, 130])

    [expected] = predictor(image)
    [actual] = predictor(image.resize((600, 480), Image.Resampling.NEAREST))

    np.testing.assert_allclose(actual.scores, expected.scores)
    np.testing.assert_allclose(actual.boxes, 3 * expected.boxes)
    if predictor.can_explain:
        assert actual.object_size == pytest.approx(3 * expected.object_size)
        np.testing.assert_allclose(actual.explain().cells, 3 * expected.explain().cells, atol=1e-9)
    if name == "detect":
        np.testing.assert_allclose(actual.objects, 3 * expected.objects)


@pytest.mark.parametrize("name", DETECTOR_NAMES)
@pytest.mark.parametrize("size", [(1, 1), (3, 900), (2000, 9)])
def test_predictor_returns_boxes_inside_image_of_extreme_shape(stored_archive, name, size):
    [detections] = partwise.load(stored_archive / name)(Image.new("RGB", size, "red"))
    assert ((detections.boxes >= 0) & (detections.boxes <= size * 2)).all()


@pytest.mark.parametrize("name", ["detect", "deepvoting", "rcnn"])
def test_predictor_returns_empty_results_without_positive_scores(stored_archive, name):
    predictor = partwise.load(stored_archive / name)
    if name == "rcnn":
        predictor.model.network.roi_heads.score_thresh = 1
    else:
        predictor.model.head.voting.bias.fill_(-1e3)
    image = make_shape_image((330, 150), [10, 20, 120, 130], [200, 30, 290, 120])

    for detections in predictor([image, image]):
        assert detections.boxes.shape == (0, 4)
        assert len(detections.above()) == 0
        assert detections.to_coco(1, "image.png", predictor.parts) == []
        with pytest.raises(partwise.InputError):
            detections.explain()


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("run_fixture", "dataset_fixture"), [("deepvoting_run", "vehicle_dataset"), ("detect_run", "shape_dataset")]
)
def test_predictor_on_cuda_matches_cpu(request, run_fixture, dataset_fixture):
    run_directory = request.getfixturevalue(run_fixture)
    image_path = min((request.getfixturevalue(dataset_fixture) / "test").iterdir())
    [expected] = partwise.load(run_directory, "cpu")(image_path)
    [actual] = partwise.load(run_directory, "cuda")(image_path)
    np.testing.assert_allclose(actual.boxes[actual.labels.index(expected.labels[0])], expected.boxes[0], atol=8)


@pytest.mark.parametrize("thread_count", [2, 7])
def test_predictor_with_threads_keeps_order_and_bounds_prefetch(deepvoting_run, image_paths, thread_count):
    predictor = partwise.load(deepvoting_run, "cpu")
    expected_boxes = [predictor(path)[0].boxes[0] for path in image_paths]
    remaining_paths = iter([image_paths[0]] * 1000)

    torch.set_num_threads(thread_count)
    try:
        actual_boxes = [detections.boxes[0] for detections in predictor(image_paths * 2)]
        next(predictor.stream(remaining_paths))
        with pytest.raises(partwise.InputError, match=r"absent\.jpg"):
            predictor([*image_paths, "absent.jpg", *image_paths])
        assert torch.get_num_threads() == thread_count
    finally:
        torch.set_num_threads(1)

    np.testing.assert_allclose(actual_boxes, expected_boxes * 2, atol=0.1)
    assert len(list(remaining_paths)) >= 1000 - 16
