"""What the writers of the stored archives share with each other and with the tests that read them."""

import contextlib
import json
import os
import shutil
import tempfile
import zipfile
from pathlib import Path
from unittest.mock import patch

import safetensors.torch
import timm
import torch

from tests.helpers import BACKBONE, DEEPVOTING_ARGS, PART_SHARING_ARGS, fit_batch_norm_statistics

ROOT_PLACEHOLDER = "{root}"  # In a stored config, the directory into which the archive is unpacked
BACKBONE_FILE_NAME = "backbone.safetensors"
BACKBONE_WEIGHTS_ARGUMENT = f"--model.backbone_weights={BACKBONE_FILE_NAME}"
MAX_DENSE_ELEMENT_COUNT = 5000

TINY_DEEPVOTING_ARGS = DEEPVOTING_ARGS | {
    "layer": "layer2",
    "object_size": 64,
    "num_concepts": 12,
    "kernel_size": 5,
    "scale_views": 1,
}
TINY_FASTER_RCNN_ARGS = {"backbone": BACKBONE, "image_size": 96, "pyramid_channels": 4, "num_proposals": 20}
TINY_PART_SHARING_ARGS = PART_SHARING_ARGS | {"num_candidates": 60, "budget": 4}


def disable_bfloat16():
    """Return a context in which the CPU reports no bfloat16 support, so that results do not depend on the machine."""
    return patch.object(torch.cpu, "get_capabilities", dict)


def get_first_test_image_path(dataset_root):
    return min((dataset_root / "test").rglob("*.png"))


def get_prediction_values(predictor, image_path):
    """Return a list of numbers that summarizes the result of any kind of predictor on one image."""
    [result] = predictor(image_path)
    if isinstance(result, float):
        return [result]
    if hasattr(result, "label"):
        return list(result.scores.values())
    scaled_box = result.boxes[0] / 100  # To the magnitude of the scores, since both have one tolerance.
    return [result.ranking_scores[0], *scaled_box]


def sparsify_tensor(tensor, nonzero_count):
    """Zero all but about `nonzero_count` elements of a large `tensor` in place, so that it compresses well."""
    if tensor.numel() <= MAX_DENSE_ELEMENT_COUNT:
        return
    step = (tensor.numel() // nonzero_count) | 1  # An even step would keep the same few channels in every row.
    is_zeroed = torch.arange(tensor.numel()) % step > 0
    tensor.detach().masked_fill_(is_zeroed.view(tensor.shape), 0)


def sparsify_weights(model):
    for parameter in model.parameters():
        sparsify_tensor(parameter, nonzero_count=1000)
    return model


def write_backbone_weights(root):
    """Write seeded, sparse weights for `BACKBONE`."""
    torch.manual_seed(0)
    backbone = sparsify_weights(timm.create_model(BACKBONE, zero_init_last=False))
    fit_batch_norm_statistics(backbone)
    safetensors.torch.save_file(backbone.state_dict(), root / BACKBONE_FILE_NAME)


def _replace_in_configs(root, old_text, new_text):
    for config_path in root.rglob("*.yaml"):
        config_path.write_text(config_path.read_text().replace(old_text, new_text))


def _compress_directory(root, archive_path):
    with zipfile.ZipFile(archive_path, "w", zipfile.ZIP_DEFLATED, compresslevel=9) as archive:
        for path in sorted(root.rglob("*")):
            archive.write(path, path.relative_to(root))


def write_archive(archive_path, write_contents):
    """Write an archive of the files that `write_contents` creates.

    Args:
        archive_path: The zip file. It must not exist, because the archive of a released format is never rewritten.
        write_contents: Fills the directory that it is given, which is also the working directory. It returns the
            values that the tests expect, by name.
    """
    archive_path = Path(archive_path).resolve()
    if archive_path.exists():
        raise FileExistsError(f"{archive_path} exists. If its format is not released yet, delete it first.")
    with tempfile.TemporaryDirectory() as directory, tempfile.TemporaryDirectory() as cache_directory:
        root = Path(directory).resolve()
        environment = {"PARTWISE_CACHE": cache_directory, "WANDB_MODE": "disabled"}
        with contextlib.chdir(root), patch.dict(os.environ, environment), disable_bfloat16():
            expected = write_contents(root)
        (root / "expected.json").write_text(json.dumps(expected))
        for unused_directory in [*root.rglob("wandb"), *root.rglob("figures")]:
            shutil.rmtree(unused_directory)
        for unused_path in [*root.rglob("*.log"), *root.rglob("*.html")]:
            unused_path.unlink()
        _replace_in_configs(root, str(root), ROOT_PLACEHOLDER)
        _compress_directory(root, archive_path)


def unpack_archive(archive_path, root):
    """Unpack an archive into `root`, point the paths in its configs there, and return `root`."""
    shutil.unpack_archive(archive_path, root)
    _replace_in_configs(root, ROOT_PLACEHOLDER, str(root))
    return root
