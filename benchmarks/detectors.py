"""Time trained detectors and the paper's Faster R-CNN from JPEG to boxes, one image at a time."""

import argparse
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path

import partwise
from benchmarks.timing import DEVICE, measure_seconds, print_report
from partwise.backbones.sources import get_pretrained_weights_path
from partwise.detection.faster_rcnn.detector import FasterRCNNDetector
from partwise.detection.faster_rcnn.network import FasterRCNNConfig
from partwise.inference.detection_predictor import DetectionPredictor
from partwise.io.images import find_images
from partwise.runtime.precision import get_compute_dtype

REPEAT_COUNT = 3
BACKGROUND_LOGIT = 100


def create_vgg_faster_rcnn(parts: Mapping[str, int | str], half_precision: bool) -> DetectionPredictor:
    """Return the paper's Faster R-CNN with untrained heads, which cost as much as trained ones.

    It classifies every proposal as background, so its time excludes the final NMS.
    """
    config = FasterRCNNConfig(half_precision=half_precision)
    model = FasterRCNNDetector(parts, config, get_pretrained_weights_path(config.backbone)).requires_grad_(False)
    roi_heads = model.network.roi_heads
    roi_heads.box_predictor.cls_score.bias[0] = BACKGROUND_LOGIT
    if half_precision:  # Autocast would otherwise convert the weights at every call.
        model.network.backbone.to(get_compute_dtype(DEVICE))
        roi_heads.box_head.to(get_compute_dtype(DEVICE))
    return DetectionPredictor(model.eval().to(DEVICE))


def predict_one_at_a_time(predictor: DetectionPredictor, image_paths: Sequence[Path]) -> None:
    for image_path in image_paths:
        predictor(image_path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("images", type=Path, help="a directory of images")
    parser.add_argument("runs", type=Path, nargs="+", help="run directories of part detectors")
    parser.add_argument("--count", type=int, default=20, help="the number of images, sampled evenly")
    args = parser.parse_args()

    all_image_paths = find_images(args.images)
    step = max(1, len(all_image_paths) // args.count)
    image_paths = all_image_paths[::step][: args.count]

    predictors: dict[str, DetectionPredictor] = {}
    for run_directory in args.runs:
        predictor = partwise.load(run_directory)
        if not isinstance(predictor, DetectionPredictor):
            parser.error(f"{run_directory} is not the run of a part detector")
        predictors[run_directory.name] = predictor
    first_name = args.runs[0].name
    parts = predictors[first_name].parts
    predictors["Faster R-CNN, VGG-16, half precision"] = create_vgg_faster_rcnn(parts, half_precision=True)
    predictors["Faster R-CNN, VGG-16, full precision"] = create_vgg_faster_rcnn(parts, half_precision=False)

    # The repeats are interleaved, so that a change in the machine's load affects all models.
    durations: dict[str, list[float]] = {name: [] for name in predictors}
    for _ in range(REPEAT_COUNT):
        for name, predictor in predictors.items():
            durations[name].append(measure_seconds(partial(predict_one_at_a_time, predictor, image_paths)))

    milliseconds = {name: 1000 * min(seconds) / len(image_paths) for name, seconds in durations.items()}
    rows = [[name, f"{value:.0f}", f"{value / milliseconds[first_name]:.1f}"] for name, value in milliseconds.items()]
    title = f"The best of {REPEAT_COUNT} repeats over {len(image_paths)} images"
    print_report(title, ["", "ms per image", "Ratio to the first"], rows)


if __name__ == "__main__":
    main()
