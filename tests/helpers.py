"""Small model settings, synthetic datasets and naive reference implementations that several test files share."""

import json
import sys
from pathlib import Path

import numpy as np
import safetensors.torch
import torch
import torch.nn.functional as F
from PIL import Image, ImageDraw

from experiments import catalog
from partwise.scenes import AnnotatedObject, DetectionSample, Part

COMMAND = [str(Path(sys.executable).with_name("partwise"))]
BACKBONE = "test_resnet.r160_in1k"
ON_CPU = "--trainer.accelerator=cpu"
QUIET_TRAINER_ARGS = {
    "logger": False,
    "enable_progress_bar": False,
    "enable_model_summary": False,
    "enable_checkpointing": False,
}

DEEPVOTING_ARGS = {
    "num_views": 1,
    "voting_lr": 3e-4,
    "box_lr": 1e-3,
    "box_kernel_size": 3,
    "sigma": 1.0,
    "weight_decay": 0.01,
    "backbone": BACKBONE,
    "object_size": 128,
    "num_concepts": 48,
    "kernel_size": 9,
    "scale_views": 2,
}
SMALL_RUN_ARGUMENTS = [
    *(f"--model.{key}={value}" for key, value in DEEPVOTING_ARGS.items()),
    "--data.batch_size=6",
    "--data.min_epoch_size=0",
    ON_CPU,
]
DETECT_ARGS = {
    "backbone": BACKBONE,
    "layer": "layer2",
    "object_size": 96,
    "kernel_size": 9,
    "box_kernel_size": 3,
    "num_concepts": 32,
    "num_views": 300,
    "voting_lr": 1e-3,
    "weight_decay": 0.01,
    "lr": 4e-3,
}
REPRESENTATION_ARGS = {
    "backbone": BACKBONE,
    "layer": "layer2",
    "image_size": 96,
    "grid_scales": [0.25, 0.5],
    "half_precision": False,
}
PART_SHARING_ARGS = REPRESENTATION_ARGS | {"num_candidates": 300, "budget": 12, "rounds": 20}
CATEGORY_RECIPES = [
    name for name in catalog.list_recipes() if "CategoryData" in catalog.find_recipe(name).read_text("utf-8")
]

CLASS_COLORS = {"blue": (20, 40, 255), "green": (20, 230, 40), "red": (255, 30, 20)}
COLOR_SQUARE_SIDE = 28
COLOR_COLUMN_WIDTH = 42
# Each part's `xyxy` box, in fractions of the object's width and height.
SHAPE_PARTS = {"left lamp": (0, 0.1, 0.3, 0.5), "right lamp": (0.7, 0.1, 1, 0.5), "grille": (0.25, 0.6, 0.75, 1)}


def load_json(path):
    return json.loads(Path(path).read_text())


def get_model_arguments(model_args):
    """Return the command-line arguments that construct a model with `model_args` and run it on the CPU."""
    return [*(f"--model.{key}={value}" for key, value in model_args.items()), ON_CPU]


@torch.no_grad()
def fit_batch_norm_statistics(model):
    """Run `model` on low-frequency noise, so that its random weights give features of a usable scale."""
    for _ in range(30):
        model(F.interpolate(torch.randn(8, 3, 6, 6), size=64, mode="bilinear"))


def write_hub_weights(hub_directory, model_name, state_dict):
    """Store a timm model's weights in the layout of the hub's cache, and return the path of the file."""
    revision = "0" * 40
    repository = hub_directory / f"models--timm--{model_name}"
    (repository / "refs").mkdir(parents=True)
    (repository / "refs" / "main").write_text(revision)
    weights_path = repository / "snapshots" / revision / "model.safetensors"
    weights_path.parent.mkdir(parents=True)
    safetensors.torch.save_file(state_dict, weights_path)
    return weights_path


def make_noise_image(seed, size=(64, 48)):
    """Return an RGB image of low-frequency noise."""
    coarse_pixels = np.random.default_rng(seed).integers(0, 256, (6, 8, 3), np.uint8)
    return Image.fromarray(coarse_pixels).resize(size, Image.Resampling.BICUBIC)


def save_image(path, seed=0, size=(64, 48)):
    """Write a noise image as PNG, whatever the suffix of `path`, and return `path`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    make_noise_image(seed, size).save(path, "PNG")
    return path


def make_color_class_image(seed, class_names):
    """Return gray noise with one colored square for each of `class_names`, and the `xyxy` boxes by class name."""
    rng = np.random.default_rng(seed)
    image = make_noise_image(seed, (128, 96)).convert("L").convert("RGB")
    boxes = {}
    for class_name, column_index in zip(class_names, rng.permutation(3), strict=False):
        left = int(COLOR_COLUMN_WIDTH * column_index + rng.integers(4, 12))
        top = int(rng.integers(4, 64))
        boxes[class_name] = (left, top, left + COLOR_SQUARE_SIDE, top + COLOR_SQUARE_SIDE)
        image.paste(CLASS_COLORS[class_name], boxes[class_name])
    return image, boxes


def write_color_class_dataset(root, image_counts):
    """Write a directory for each split and color. `image_counts` gives each split's number of images per class."""
    for split_index, (split, image_count) in enumerate(image_counts.items()):
        for class_index, class_name in enumerate(CLASS_COLORS):
            class_directory = root / split / class_name
            class_directory.mkdir(parents=True)
            for image_index in range(image_count):
                image, _ = make_color_class_image([split_index, class_index, image_index], [class_name])
                image.save(class_directory / f"{image_index:02}.png")
    return root


def write_voc_annotation(path, named_boxes):
    """Write VOC XML, whose coordinates are 1-based and inclusive, for (class name, `xyxy` box) pairs."""
    elements = []
    for name, (left, top, right, bottom) in named_boxes:
        corners = f"<xmin>{left + 1}</xmin><ymin>{top + 1}</ymin><xmax>{right}</xmax><ymax>{bottom}</ymax>"
        elements.append(f"<object><name>{name}</name><bndbox>{corners}</bndbox></object>")
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"<annotation>{''.join(elements)}</annotation>")


def write_color_voc_dataset(root, image_counts):
    """Write a multi-label dataset in VOC's layout, whose images alternate between one and two colors."""
    image_directory = root / "JPEGImages"
    list_directory = root / "ImageSets" / "Main"
    image_directory.mkdir(parents=True)
    list_directory.mkdir(parents=True)
    all_class_names = list(CLASS_COLORS)
    for split_index, (split, image_count) in enumerate(image_counts.items()):
        lines_by_class = {class_name: [] for class_name in all_class_names}
        for image_index in range(image_count):
            stem = f"{split}{image_index:03}"
            label_count = 1 + image_index % 2
            labels = [all_class_names[(image_index + offset) % len(all_class_names)] for offset in range(label_count)]
            image, boxes = make_color_class_image([len(split), split_index, image_index], labels)
            image.save(image_directory / f"{stem}.jpg", quality=95)
            write_voc_annotation(root / "Annotations" / f"{stem}.xml", boxes.items())
            for class_name, lines in lines_by_class.items():
                flag = 1 if class_name in labels else -1
                lines.append(f"{stem} {flag:2}\n")
        for class_name, lines in lines_by_class.items():
            (list_directory / f"{class_name}_{split}.txt").write_text("".join(lines))
    return root


def make_detection_sample(
    size=(200, 150), object_box=(20, 30, 180, 130), parts=(("wheel", (30, 90, 70, 130)),), **fields
):
    """Return a noise image with one object, or with none if `object_box` is None."""
    objects = ()
    if object_box is not None:
        objects = (AnnotatedObject(np.array(object_box, float), tuple(Part(*part) for part in parts)),)
    return DetectionSample(Path("scene.png"), size, "digest", make_noise_image(0, size).copy, objects, **fields)


def write_coco(path, rows_by_file_name, **image_fields):
    """Write a COCO annotation file, and return `path`.

    Args:
        path: The output file.
        rows_by_file_name: Each image's rows: a category name, an `xywh` box, and optionally a dict of further fields.
        image_fields: Further fields of every image.
    """
    category_names = sorted({row[0] for rows in rows_by_file_name.values() for row in rows})
    category_ids = {name: category_id for category_id, name in enumerate(category_names, 1)}
    images = []
    annotations = []
    for image_id, (file_name, rows) in enumerate(rows_by_file_name.items(), 1):
        images.append({"id": image_id, "file_name": file_name} | image_fields)
        for category_name, box, *optional_fields in rows:
            annotation = {
                "id": len(annotations) + 1,
                "image_id": image_id,
                "category_id": category_ids[category_name],
                "bbox": box,
            }
            annotations.append(annotation | dict(*optional_fields))
    categories = [{"id": category_id, "name": name} for name, category_id in category_ids.items()]
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps({"images": images, "categories": categories, "annotations": annotations}))
    return path


def draw_shape(image, object_box):
    """Draw an object that even random features can detect. Return its parts as (name, `xywh` box) pairs."""
    left, top, right, bottom = object_box
    width = right - left
    height = bottom - top
    draw = ImageDraw.Draw(image)
    draw.rectangle([left, top + 0.1 * height, right, bottom], "white")
    parts = []
    for name, relative_box in SHAPE_PARTS.items():
        part_box = np.tile([left, top], 2) + np.tile([width, height], 2) * relative_box
        draw.rectangle(part_box.tolist(), "red" if "lamp" in name else "blue")
        part_size = part_box[2:] - part_box[:2]
        parts.append((name, [*part_box[:2].tolist(), *part_size.tolist()]))
    return parts


def write_shape_dataset(root, image_counts):
    """Write a COCO dataset with one `draw_shape` object per image. `image_counts` gives each split's size."""
    rng = np.random.default_rng(0)
    for split, image_count in image_counts.items():
        (root / split).mkdir(parents=True)
        rows_by_file_name = {}
        for image_index in range(image_count):
            background_color = (20, int(rng.integers(20, 90)), 30)
            image = Image.new("RGB", (200, 160), background_color)
            object_size = rng.uniform(70, 130, 2)
            top_left = rng.uniform(0, image.size - object_size)
            file_name = f"{image_index}.png"
            rows_by_file_name[file_name] = draw_shape(image, [*top_left, *(top_left + object_size)])
            image.save(root / split / file_name)
        write_coco(root / f"{split}.json", rows_by_file_name)
    return root


def compute_naive_iou(first_box, second_box):
    """Return the IoU of two `xyxy` boxes."""
    overlap_width = min(first_box[2], second_box[2]) - max(first_box[0], second_box[0])
    overlap_height = min(first_box[3], second_box[3]) - max(first_box[1], second_box[1])
    intersection = max(0, overlap_width) * max(0, overlap_height)
    first_area = (first_box[2] - first_box[0]) * (first_box[3] - first_box[1])
    second_area = (second_box[2] - second_box[0]) * (second_box[3] - second_box[1])
    return intersection / (first_area + second_area - intersection)


def compute_naive_ap(detections, ground_truth, eleven_point=False):
    """Return VOC's AP of one class, matching one detection at a time.

    Args:
        detections: (image id, `xyxy` box, score) tuples.
        ground_truth: (image id, `xyxy` box, difficult) tuples.
        eleven_point: Use VOC 2007's 11 recall levels instead of all points.
    """
    matched_indices = set()
    false_positive_count = 0
    curve = []  # The true positive count and the precision after each detection
    for image_id, box, _ in sorted(detections, key=lambda detection: -detection[2]):
        ious = [
            compute_naive_iou(box, true_box) if true_image_id == image_id else -1
            for true_image_id, true_box, _ in ground_truth
        ]
        best_index = int(np.argmax(ious))
        is_match = ious[best_index] >= 0.5
        is_difficult = ground_truth[best_index][2]
        if is_match and is_difficult:
            continue
        if is_match and best_index not in matched_indices:
            matched_indices.add(best_index)
        else:
            false_positive_count += 1
        true_positive_count = len(matched_indices)
        curve.append((true_positive_count, true_positive_count / (true_positive_count + false_positive_count)))

    def interpolate_precision(min_true_positive_count):
        return max((precision for count, precision in curve if count >= min_true_positive_count), default=0)

    positive_count = sum(not difficult for _, _, difficult in ground_truth)
    if eleven_point:
        return sum(interpolate_precision(level * positive_count / 10) for level in range(11)) / 11
    return sum(interpolate_precision(count) for count in range(1, positive_count + 1)) / positive_count
