"""Write the archive of interrupted runs, models stored by hub hash and a custom model for `test_interrupted.py`.

    python -m tests.stored.write_interrupted tests/stored/interrupted-format-N.zip

Run it once for each new format. The archive of a released format is never written again.
"""

import shutil
import sys
import tempfile
from pathlib import Path
from unittest.mock import patch

import pytest
import timm
import torch
from lightning import Trainer
from PIL import Image

import partwise
from experiments.cli import main
from experiments.signals import Interrupted
from partwise import saving
from partwise.saving.builders import get_class_path
from tests.helpers import (
    BACKBONE,
    CATEGORY_RECIPES,
    DETECT_ARGS,
    REPRESENTATION_ARGS,
    draw_shape,
    get_model_arguments,
    load_json,
    write_coco,
    write_color_class_dataset,
    write_hub_weights,
)
from tests.stored.archives import (
    BACKBONE_WEIGHTS_ARGUMENT,
    TINY_DEEPVOTING_ARGS,
    TINY_FASTER_RCNN_ARGS,
    TINY_PART_SHARING_ARGS,
    get_first_test_image_path,
    get_prediction_values,
    sparsify_tensor,
    sparsify_weights,
    write_archive,
    write_backbone_weights,
)
from tests.stored.custom_model import GainDeepVoting

PART_DATASET_NAME = "scenes"
CLASS_DATASET_NAME = "classes"
DINOV2 = "vit_small_patch14_reg4_dinov2.lvd142m"
RESNET = "resnet18.tv_in1k"
TINY_DETECT_ARGS = DETECT_ARGS | {"num_concepts": 12, "num_views": 24}
# The recipe and the model's arguments, by the name of the model directory.
HUB_MODELS = {
    "hub-detect": ("detect", TINY_DETECT_ARGS | {"backbone": DINOV2, "layer": "pair"}),
    "hub-deepvoting": ("deepvoting", TINY_DEEPVOTING_ARGS | {"backbone": RESNET, "layer": "layer3"}),
    "hub-categorize": ("categorize", TINY_PART_SHARING_ARGS | {"backbone": DINOV2, "layer": "last"}),
}
CUSTOM_MODEL_NAME = "custom-deepvoting"
CUSTOM_INITIAL_GAIN = 2.0
# The model's arguments by recipe, which is also the name of the run directory.
INTERRUPTED_RUNS = {
    "detect": TINY_DETECT_ARGS,
    "deepvoting-plus": TINY_DEEPVOTING_ARGS,
    "scalenet": {"backbone": BACKBONE, "layer": "layer2", "num_views": 2},
    "kvc": TINY_DEEPVOTING_ARGS,
    "dvc": TINY_DEEPVOTING_ARGS,
    "vt": TINY_DEEPVOTING_ARGS | {"num_supporting": 6},
    "faster-rcnn-fpn": TINY_FASTER_RCNN_ARGS,
    "categorize": TINY_PART_SHARING_ARGS | {"rounds": 130},
    "bag-of-parts": REPRESENTATION_ARGS | {"num_candidates": 60, "budget": 6},
    "linear-probe": REPRESENTATION_ARGS,
}


def make_reproducible_state_dict(model_name):
    """Return pseudorandom weights for a timm model. Integer arithmetic makes them equal on every machine."""
    with torch.device("meta"):
        template = timm.create_model(model_name).state_dict()
    state_dict = {}
    for tensor_index, (key, tensor) in enumerate(template.items()):
        positions = torch.arange(tensor.numel()) + tensor_index
        hashes = positions * positions % 65521 * 40503 % 65521
        uniform = (hashes - 32760).view(tensor.shape) / 32768
        if tensor.ndim > 1:
            fan_in = tensor[0].numel()
            state_dict[key] = uniform / 2 ** (fan_in.bit_length() // 2 - 1)
        elif key.endswith(("weight", "running_var")):
            state_dict[key] = 1 + uniform / 8
        else:
            state_dict[key] = (uniform / 8).to(tensor.dtype)
    return state_dict


def install_hub_weights(hub_directory):
    for model_name in (DINOV2, RESNET):
        write_hub_weights(hub_directory, model_name, make_reproducible_state_dict(model_name))


def use_hub_directory(hub_directory):
    return patch("huggingface_hub.constants.HF_HUB_CACHE", str(hub_directory))


def predict_test_image(root, model_name):
    dataset_name = CLASS_DATASET_NAME if "categorize" in model_name else PART_DATASET_NAME
    predictor = partwise.load(root / model_name, "cpu")
    return get_prediction_values(predictor, get_first_test_image_path(root / dataset_name))


def write_multi_object_dataset(root):
    """Write a COCO dataset in which every other image has two objects."""
    for split, image_count in {"train": 10, "test": 2}.items():
        (root / split).mkdir(parents=True)
        rows_by_file_name = {}
        for image_index in range(image_count):
            image = Image.new("RGB", (240, 160), (20, 20 + 5 * image_index + len(split), 30))
            top = 20 + 3 * image_index
            width = 90
            height = 80 + 2 * image_index
            left_edges = [10 + image_index, 130] if image_index % 2 else [10 + image_index]
            rows = []
            for left in left_edges:
                rows += draw_shape(image, [left, top, left + width, top + height])
                rows.append(("car", [left, top, width, height]))
            rows_by_file_name[f"{image_index}.png"] = rows
            image.save(root / split / f"{image_index}.png")
        write_coco(root / f"{split}.json", rows_by_file_name)


def get_train_arguments(recipe, model_args, output_directory):
    arguments = ["train", recipe, f"--out={output_directory}", *get_model_arguments(model_args)]
    if recipe in CATEGORY_RECIPES:
        return [*arguments, f"--data.root={CLASS_DATASET_NAME}"]
    return [
        *arguments,
        f"--data.root={PART_DATASET_NAME}",
        "--data.object_class=car",
        "--data.levels=[0,2]",
        "--data.min_epoch_size=0",
        "--trainer.max_epochs=2",
    ]


def write_model(model_name, recipe, model_args, extra_arguments=()):
    """Train a model, and store a sparse version of it without its run directory."""
    run_directory = f"{model_name}-run"
    assert main([*get_train_arguments(recipe, model_args, run_directory), *extra_arguments]) == 0
    model = sparsify_weights(saving.load_model(run_directory))
    for key, buffer in model.named_buffers():
        if key.endswith("whitening"):
            buffer.copy_(buffer.diagonal().diag())
        elif key.endswith("threshold"):  # A diagonal whitening would otherwise close every gate.
            buffer.add_(100)
    saving.save(model, model_name)
    shutil.rmtree(run_directory)


def write_custom_model():
    """Store a model that a user's subclass builds. Its backbone is a hub model, so the archive does not contain it."""
    recipe, model_args = HUB_MODELS["hub-deepvoting"]
    subclass_arguments = [f"--model={get_class_path(GainDeepVoting)}", f"--model.initial_gain={CUSTOM_INITIAL_GAIN}"]
    write_model(CUSTOM_MODEL_NAME, recipe, model_args, subclass_arguments)


def sparsify_checkpoint(checkpoint_path):
    """Zero most elements of the large optimizer states and of the large weights outside the backbone."""
    checkpoint = torch.load(checkpoint_path)
    tensors = [tensor for key, tensor in checkpoint["state_dict"].items() if "backbone" not in key]
    for parameter_state in checkpoint["optimizer_states"][0]["state"].values():
        tensors.extend(parameter_state.values())
    for tensor in tensors:
        if tensor.is_floating_point():
            sparsify_tensor(tensor, nonzero_count=200)
    torch.save(checkpoint, checkpoint_path)


def write_interrupted_run(recipe):
    """Interrupt a run after its first checkpoint, and return the metrics that a copy of it resumes to."""
    arguments = get_train_arguments(recipe, INTERRUPTED_RUNS[recipe], recipe)
    checkpoint_path = Path(recipe, "checkpoints", "last.ckpt")
    save_checkpoint = Trainer.save_checkpoint

    def save_and_interrupt(trainer, *args, **kwargs):
        save_checkpoint(trainer, checkpoint_path, weights_only=False)
        raise Interrupted

    with patch.object(Trainer, "save_checkpoint", save_and_interrupt), pytest.raises(Interrupted):
        main([*arguments, BACKBONE_WEIGHTS_ARGUMENT])
    if recipe not in CATEGORY_RECIPES:
        sparsify_checkpoint(checkpoint_path)

    shutil.copytree(recipe, "resumed")
    assert main(["train", "resumed/config.yaml", "--out=resumed"]) == 0
    metrics = load_json("resumed/result.json")["metrics"]
    shutil.rmtree("resumed")
    return metrics


def write_archive_contents(root):
    write_backbone_weights(root)
    write_multi_object_dataset(root / PART_DATASET_NAME)
    write_color_class_dataset(root / CLASS_DATASET_NAME, {"train": 3, "test": 1})

    with tempfile.TemporaryDirectory() as hub_directory, use_hub_directory(hub_directory):
        install_hub_weights(Path(hub_directory))
        write_custom_model()
        for model_name, (recipe, model_args) in HUB_MODELS.items():
            write_model(model_name, recipe, model_args)
        expected = {name: predict_test_image(root, name) for name in (CUSTOM_MODEL_NAME, *HUB_MODELS)}
    for recipe in INTERRUPTED_RUNS:
        expected[recipe] = write_interrupted_run(recipe)
    return expected


if __name__ == "__main__":
    write_archive(sys.argv[1], write_archive_contents)
