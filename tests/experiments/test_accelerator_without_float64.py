"""Training, testing and prediction on a device that has no float64, as Apple's MPS."""

import json
import sys
from pathlib import Path

from tests.emulated_accelerator import DEVICE_TYPE
from tests.helpers import (
    BACKBONE,
    PART_SHARING_ARGS,
    REPRESENTATION_ARGS,
    load_json,
    save_image,
    write_color_class_dataset,
    write_shape_dataset,
)
from tests.lightning_modules.detection.helpers import CONCEPT_ARGS, FASTER_RCNN_ARGS, SMALL_DETECT_ARGS
from tests.processes import run_process

DETECTOR_ARGS = {
    "detect": SMALL_DETECT_ARGS,
    "deepvoting-plus": CONCEPT_ARGS,
    "vt": CONCEPT_ARGS | {"num_supporting": 12},
    "faster-rcnn-fpn": FASTER_RCNN_ARGS | {"image_size": 64, "num_proposals": 10, "num_regions": 8},
}
CATEGORIZER_ARGS = {
    "categorize": PART_SHARING_ARGS | {"rounds": 3},
    "bag-of-parts": REPRESENTATION_ARGS | {"num_candidates": 100, "budget": 6},
    "linear-probe": {"backbone": BACKBONE, "image_size": 96},
}
RECIPES_WITHOUT_TESTING = ("detect", "vt")  # Their figures are slow under emulation, so they are only validated.
TRAINER_OPTIONS = [f"--trainer.accelerator={DEVICE_TYPE}", f"--trainer.strategy={DEVICE_TYPE}"]
DETECTOR_OPTIONS = ["--trainer.max_epochs=1", "--data.min_epoch_size=0", "--data.levels=[0]", "--data.num_workers=0"]


def test_recipes_train_and_predict_without_float64(tmp_path, monkeypatch):
    monkeypatch.chdir(Path(__file__).parents[2])
    shape_root = write_shape_dataset(tmp_path / "shapes", {"train": 8, "test": 2})
    class_root = write_color_class_dataset(tmp_path / "colors", {"train": 6, "test": 3})
    image_path = save_image(tmp_path / "image.png", size=(128, 96))
    commands = []
    for recipe, model_args in (CATEGORIZER_ARGS | DETECTOR_ARGS).items():
        options = [f"--model.{key}={value}" for key, value in model_args.items()]
        if recipe in DETECTOR_ARGS:
            options += [f"--data.root={shape_root}", "--data.val_fraction=0.25", *DETECTOR_OPTIONS]
        else:
            options += [f"--data.root={class_root}"]
        if recipe in RECIPES_WITHOUT_TESTING:
            options += ["--trainer.limit_test_batches=0", "--trainer.check_val_every_n_epoch=1"]
        run_directory = tmp_path / recipe
        commands.append(["train", recipe, f"--out={run_directory}", *TRAINER_OPTIONS, *options])
        predict_options = [f"--out={run_directory}-predictions", f"--device={DEVICE_TYPE}:0", "--no-pictures"]
        commands.append(["predict", str(run_directory), str(image_path), *predict_options])

    command = [sys.executable, "-m", "tests.emulated_accelerator", json.dumps(commands)]
    completed = run_process(command, PARTWISE_CACHE=str(tmp_path / "cache"))

    assert completed.returncode == 0, completed.stderr
    for recipe in DETECTOR_ARGS | CATEGORIZER_ARGS:
        assert load_json(tmp_path / recipe / "result.json")["hardware"]["device"] == DEVICE_TYPE
