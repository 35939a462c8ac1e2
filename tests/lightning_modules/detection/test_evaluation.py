"""`Trainer.test` and `Trainer.predict` score each image once, in the coordinates of the original image."""

import json

import numpy as np
import pytest
import torch
from PIL import Image

from lightning_modules.detection.base import PartDetectionModule
from partwise import InputError
from partwise.detection.base import DetectionOutput, PartDetector
from partwise.inference.detection_predictor import DetectionPredictor
from partwise.metrics.coco_results import score_files
from partwise.ops import boxes as box_ops
from tests.helpers import draw_shape, write_coco
from tests.lightning_modules.detection.helpers import create_data, create_module, create_trainer, fit_module

OBJECT_BOXES = [[100 * index, 0, 90, 90] for index in range(10)]
WHEEL_BOXES = [[100 * index + 20, 40, 30, 30] for index in range(10)]
FALSE_POSITIVE_BOX = [500, 150, 30, 30]


class ConstantDetector(PartDetector):
    """Returns the same wheels, given as `xywh` in the input's pixels, for every image."""

    max_input_pixels = 1000 * 200

    def __init__(self, boxes):
        super().__init__({"wheel": 2})
        self.boxes = torch.tensor(boxes).float()
        self.boxes[:, 2:] += self.boxes[:, :2]
        self.input_shapes = []

    def forward(self, images):
        self.input_shapes += [tuple(image.shape) for image in images]
        image_indices = torch.arange(len(images)).repeat_interleave(len(self.boxes))
        scores = torch.linspace(1, 0.5, len(self.boxes)).repeat(len(images))
        return DetectionOutput(
            self.boxes.repeat(len(images), 1), scores, torch.zeros_like(image_indices), image_indices
        )


class ConstantModule(PartDetectionModule):
    def evaluate_batch(self, batch, evaluator):
        for target, detections in zip(batch.targets, self.detect_parts(batch), strict=True):
            evaluator.add_detections(evaluator.read_target(target), detections)


def create_constant_module(boxes):
    module = ConstantModule()
    module.set_model(ConstantDetector(boxes))
    return module


def create_ten_object_data(root, scale=1, extra_annotations=(), has_negative_image=False):
    """Return a test set with one image of ten cars, each with one wheel."""
    annotations = [("car", box) for box in OBJECT_BOXES] + [("wheel", box) for box in WHEEL_BOXES]
    annotations += extra_annotations
    boxes_by_image = {"cars.png": [(name, [scale * value for value in box]) for name, box in annotations]}
    if has_negative_image:
        boxes_by_image["empty.png"] = []
    (root / "test").mkdir()
    for index, name in enumerate(boxes_by_image):
        Image.new("RGB", (1000 * scale, 200 * scale), (index, 0, 0)).save(root / "test" / name)
    write_coco(root / "test.json", boxes_by_image)
    return create_data(root, object_class="car")


def run_test(module, data):
    [metrics] = create_trainer().test(module, data, verbose=False)
    return metrics


def test_image_with_ten_objects_gets_ap_of_score_command(tmp_path):
    data = create_ten_object_data(tmp_path)
    boxes = [FALSE_POSITIVE_BOX, *WHEEL_BOXES]
    module = create_constant_module(boxes)

    metrics = run_test(module, data)

    results = [{"image_id": 1, "category_id": 2, "bbox": box, "score": -rank} for rank, box in enumerate(boxes)]
    (tmp_path / "results.json").write_text(json.dumps(results))
    expected_ap = score_files(tmp_path / "test.json", tmp_path / "results.json")["wheel"]
    assert expected_ap == pytest.approx(10 / 11)
    assert metrics["test/L0/mAP"] == pytest.approx(expected_ap)
    assert len(data.test_samples[0].objects) == 10
    assert len(module.model.input_shapes) == 1


def test_detections_in_negative_image_are_false_positives(tmp_path):
    data = create_ten_object_data(tmp_path, has_negative_image=True)

    metrics = run_test(create_constant_module(WHEEL_BOXES), data)

    # True and false positives alternate, since both images have the same scores.
    precisions = [count / (2 * count - 1) for count in range(1, 11)]
    assert metrics["test/L0/mAP"] == pytest.approx(np.mean(precisions))


def test_part_unknown_to_model_scores_zero(tmp_path):
    data = create_ten_object_data(tmp_path, extra_annotations=[("door", [10, 5, 40, 30])])

    metrics = run_test(create_constant_module(WHEEL_BOXES), data)

    assert metrics["test/L0/AP/door"] == 0
    assert metrics["test/L0/AP/wheel"] == 1
    assert metrics["test/L0/mAP"] == 0.5


def test_check_test_data_rejects_data_without_model_parts(tiny_data):
    with pytest.raises(InputError, match=r"none of the model's parts \(wheel\)"):
        create_constant_module(WHEEL_BOXES).check_test_data(tiny_data)


def test_large_image_is_downscaled_and_scored_in_original_pixels(tmp_path):
    data = create_ten_object_data(tmp_path, scale=3)
    module = create_constant_module(WHEEL_BOXES)

    metrics = run_test(module, data)

    assert module.model.input_shapes == [(3, 200, 1000)]
    assert metrics["test/L0/mAP"] == 1


@pytest.fixture(scope="module")
def multi_object_dataset(tmp_path_factory):
    """Test images with three objects of different sizes, with none, and with one in a very large image."""
    root = tmp_path_factory.mktemp("multi_object")
    (root / "test").mkdir()
    layouts = {
        "1-three.png": ((400, 160), [[10, 20, 90, 100], [120, 20, 240, 140], [280, 40, 380, 140]]),
        "2-negative.png": ((200, 160), []),
        "3-large.png": ((4000, 3200), [[1000, 600, 3000, 2600]]),
    }
    boxes_by_image = {}
    for name, (size, object_boxes) in layouts.items():
        image = Image.new("RGB", size, (20, 50, 30))
        boxes_by_image[name] = []
        for left, top, right, bottom in object_boxes:
            boxes_by_image[name].append(("shape", [left, top, right - left, bottom - top]))
            boxes_by_image[name] += draw_shape(image, [left, top, right, bottom])
        image.save(root / "test" / name, compress_level=1)
    write_coco(root / "test.json", boxes_by_image)
    return root


@pytest.fixture
def multi_object_data(multi_object_dataset):
    return create_data(multi_object_dataset, object_class="shape")


@pytest.mark.parametrize("accelerator", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("true_scale", [False, True])
@pytest.mark.parametrize("name", ["detect", "deepvoting"])
def test_voting_module_runs_model_once_per_image(name, true_scale, accelerator, tiny_data, multi_object_data):
    module = create_module(name, true_scale=true_scale)
    precision = "bf16-mixed" if accelerator == "cuda" else "32-true"
    trainer = fit_module(module, tiny_data, max_steps=1, accelerator=accelerator, precision=precision)
    batch_sizes = []
    module.model.register_forward_pre_hook(lambda model, inputs: batch_sizes.append(len(inputs[0])))

    [metrics] = trainer.test(module, multi_object_data, verbose=False)

    assert batch_sizes == [3]
    assert 0 <= metrics["test/L0/mAP"] <= 1
    if name == "detect" and true_scale:
        assert "test/L0/scale_error" not in metrics
    else:
        assert len(module.evaluator.scale_ratios[0]) == 4  # One for each object


def test_deepvoting_true_scale_uses_largest_object_or_image(tiny_data, multi_object_data):
    module = create_module("deepvoting", true_scale=True)

    [results] = fit_module(module, tiny_data, max_steps=1).predict(module, multi_object_data)

    assert [detections.object_size for detections in results] == pytest.approx([120, 160, 2000])


def test_detect_true_scale_crops_every_annotated_object(tiny_data, multi_object_data):
    module = create_module("detect", true_scale=True)

    [results] = fit_module(module, tiny_data, max_steps=1).predict(module, multi_object_data)

    for sample, detections in zip(multi_object_data.test_samples, results, strict=True):
        expected_boxes = [annotated_object.box for annotated_object in sample.objects] or [sample.image_box]
        np.testing.assert_allclose(detections.objects, expected_boxes, atol=1e-2)


@pytest.mark.parametrize("name", ["detect", "deepvoting", "faster_rcnn"])
def test_trainer_predict_matches_predictor(name, tiny_data, multi_object_dataset):
    module = create_module(name)
    data = create_data(multi_object_dataset, object_class="shape", batch_size=1)

    batches = fit_module(module, tiny_data, max_steps=2).predict(module, data)

    predictor = DetectionPredictor(module.eval().model)
    for sample, [actual] in zip(data.test_samples, batches, strict=True):
        [expected] = predictor(sample.path)
        assert actual.labels == expected.labels
        np.testing.assert_allclose(actual.boxes, expected.boxes, atol=1e-3)
        np.testing.assert_array_equal(actual.boxes, box_ops.clip_boxes(actual.boxes, sample.size))
        assert actual.load_image().size == sample.size


def test_scalenet_predicts_size_in_original_pixels(tiny_data, multi_object_data):
    module = create_module("scalenet_dense")
    trainer = fit_module(module, tiny_data, max_steps=1)
    # The head returns the logarithm of the object's size relative to the image's long edge.
    module.model.head.register_forward_hook(lambda head, inputs, output: torch.full_like(output, 0.25).log())

    [object_sizes] = trainer.predict(module, multi_object_data)

    assert object_sizes == pytest.approx([100, 50, 1000], abs=1)


def test_report_accepts_levels_with_different_image_counts(tiny_dataset):
    module = create_module("deepvoting")
    data = create_data(tiny_dataset, levels=[0, 1])
    data.test_samples = data.test_samples[:-1]
    fit_module(module, data, max_steps=1).test(module, data, verbose=False)

    report = module.create_report()

    assert len(report.examples) == 5
    assert {"scale.png", "detections.jpg", "concepts.jpg", "heatmaps.jpg"} <= report.figures.keys()
