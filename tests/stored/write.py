"""Write the archive of models, finished runs, a sweep and a booster file that `test_stored.py` reads.

    python -m tests.stored.write tests/stored/format-N.zip

Run it once for each new format. The archive of a released format is never written again.
"""

import json
import shutil
import sys

import numpy as np

import partwise
from boosting import PartBudgetClassifier
from experiments.cli import main
from partwise import saving
from tests.helpers import (
    BACKBONE,
    DETECT_ARGS,
    REPRESENTATION_ARGS,
    get_model_arguments,
    write_color_class_dataset,
    write_shape_dataset,
)
from tests.stored.archives import (
    BACKBONE_WEIGHTS_ARGUMENT,
    TINY_DEEPVOTING_ARGS,
    TINY_FASTER_RCNN_ARGS,
    TINY_PART_SHARING_ARGS,
    disable_bfloat16,
    get_first_test_image_path,
    get_prediction_values,
    sparsify_weights,
    write_archive,
    write_backbone_weights,
)

PART_DATASET_NAME = "shapes"
CLASS_DATASET_NAME = "marked"
# The recipe and the model's arguments, by the name of the run directory.
STORED_MODELS = {
    "detect": ("detect", DETECT_ARGS | {"num_concepts": 12, "num_views": 100}),
    "deepvoting": ("deepvoting-plus", TINY_DEEPVOTING_ARGS),
    "kvc": ("kvc", TINY_DEEPVOTING_ARGS | {"scale_run": "deepvoting"}),
    "vt": ("vt", TINY_DEEPVOTING_ARGS | {"scale_run": "deepvoting", "num_supporting": 6}),
    "scalenet": ("scalenet", {"backbone": BACKBONE, "layer": "layer2"}),
    "rcnn": ("faster-rcnn-fpn", TINY_FASTER_RCNN_ARGS),
    "categorize": ("categorize", TINY_PART_SHARING_ARGS),
    "trees": ("categorize", TINY_PART_SHARING_ARGS | {"refit": False, "fusion": "bootstrap"}),
}
COMPLETE_RUNS = ("detect", "categorize")  # Of the other runs, only the model directory is stored.
SWEEP_ARGUMENTS = ["sweep", "sweep.yaml", "--out=sweep", f"--data.root={CLASS_DATASET_NAME}", BACKBONE_WEIGHTS_ARGUMENT]


def get_dataset_name(run_name):
    recipe, _ = STORED_MODELS[run_name]
    return CLASS_DATASET_NAME if recipe == "categorize" else PART_DATASET_NAME


def predict_test_image(root, run_name):
    predictor = partwise.load(root / run_name, "cpu")
    with disable_bfloat16():
        return get_prediction_values(predictor, get_first_test_image_path(root / get_dataset_name(run_name)))


def make_booster_data():
    """Return (60, 10) features and (60,) labels that depend on no random generator."""
    features = np.sin(np.arange(600.0).reshape(60, 10) ** 2)
    return features, features[:, :3].argmax(axis=1)


def write_run(root, run_name):
    recipe, model_args = STORED_MODELS[run_name]
    dataset_name = get_dataset_name(run_name)
    arguments = [f"--data.root={dataset_name}", BACKBONE_WEIGHTS_ARGUMENT, *get_model_arguments(model_args)]
    if dataset_name == PART_DATASET_NAME:
        epoch_count = 1 if run_name == "rcnn" else 8
        arguments += [f"--trainer.max_epochs={epoch_count}", "--data.min_epoch_size=64", "--data.levels=[0]"]
    assert main(["train", recipe, f"--out={run_name}", *arguments]) == 0

    if run_name not in COMPLETE_RUNS:
        model = sparsify_weights(saving.load_model(run_name))
        shutil.rmtree(run_name)
        saving.save(model, root / run_name / "model")


def write_sweep(root):
    """Write a finished sweep of one trial."""
    settings = {f"model.{key}": value for key, value in REPRESENTATION_ARGS.items()}
    grid = {"model.image_size": [settings.pop("model.image_size")]}
    sweep_config = {"recipe": "linear-probe", "settings": settings, "grid": grid, "gpus": 0}
    (root / "sweep.yaml").write_text(json.dumps(sweep_config))
    assert main(SWEEP_ARGUMENTS) == 0


def write_booster(root):
    """Write a booster file, and return its probabilities on the training data."""
    features, labels = make_booster_data()
    classifier = PartBudgetClassifier(budget=5, n_rounds=10, random_state=0).fit(features, labels)
    classifier.save(root / "booster.safetensors")
    return classifier.predict_proba(features).tolist()


def write_archive_contents(root):
    write_backbone_weights(root)
    write_shape_dataset(root / PART_DATASET_NAME, {"train": 16, "test": 2})
    write_color_class_dataset(root / CLASS_DATASET_NAME, {"train": 4, "test": 1})

    expected = {}
    for run_name in STORED_MODELS:
        write_run(root, run_name)
        expected[run_name] = predict_test_image(root, run_name)
    write_sweep(root)
    expected["booster"] = write_booster(root)
    return expected


if __name__ == "__main__":
    write_archive(sys.argv[1], write_archive_contents)
