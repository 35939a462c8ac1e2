"""Fitting of the two-stage detector's confidences on augmented holdout images."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from partwise.data import BatchDataset, BatchRequest, create_loader
from partwise.detection.two_stage.detector import TwoStageDetector
from partwise.metrics import voc_ap
from partwise.ops import boxes as box_ops
from partwise.scenes import ObjectInstance, get_part_boxes
from partwise.transforms.augmenter import Augmenter

MAX_IMAGE_COUNT = 200
MAX_VIEWS_PER_OBJECT = 5
MAX_OBJECT_PIXELS = 320
BATCH_SIZE = 20
SEED_NAMESPACE = 3


class CalibrationDataset(BatchDataset):
    """Full views of `instances`, occluded as in training. A batch is the images and their joint ground truth."""

    def __init__(self, instances: Sequence[ObjectInstance], augmenter: Augmenter, part_names: Sequence[str]) -> None:
        self.instances = instances
        self.augmenter = augmenter
        self.labels = {name: label for label, name in enumerate(part_names)}

    def __len__(self) -> int:
        return min(MAX_IMAGE_COUNT, MAX_VIEWS_PER_OBJECT * len(self.instances))

    def __getitem__(self, request: BatchRequest) -> tuple[list[Tensor], voc_ap.GroundTruth]:
        instance_step = max(1, len(self.instances) // MAX_IMAGE_COUNT)
        images = []
        boxes = []
        groups = []
        difficult = []
        for position, index in enumerate(request.indices):
            instance = self.instances[index * instance_step % len(self.instances)]
            scale = min(1, MAX_OBJECT_PIXELS / instance.short_edge)
            width, height = np.ceil(np.array(instance.sample.size) * scale).astype(int).tolist()
            rng = np.random.default_rng([SEED_NAMESPACE, index])
            sample = self.augmenter.sample_full_view(instance, (width, height), rng)
            images.append(torch.from_numpy(np.array(self.augmenter.render(sample))).permute(2, 0, 1))

            parts = [part for part in sample.parts if part.name in self.labels]
            boxes.append(box_ops.clip_boxes(get_part_boxes(parts), sample.size))
            groups += [position * len(self.labels) + self.labels[part.name] for part in parts]
            difficult += [part.difficult for part in parts]
        return images, voc_ap.GroundTruth(np.vstack(boxes), np.array(groups, np.int64), np.array(difficult, bool))


@torch.no_grad()
def calibrate_detector(model: TwoStageDetector, dataset: CalibrationDataset, num_workers: int | None = None) -> None:
    """Fit `model.calibration` to the model's true and false positives on `dataset`."""
    indices = list(range(len(dataset)))
    requests = [BatchRequest(indices[start : start + BATCH_SIZE]) for start in range(0, len(indices), BATCH_SIZE)]
    score_batches = []
    outcome_batches = []
    for images, ground_truth in create_loader(dataset, requests, model.device, num_workers):
        output = model([image.to(model.device, non_blocking=True) for image in images])
        boxes = output.boxes.cpu().double().numpy()
        scores = output.scores.cpu().double().numpy()
        groups = (output.image_indices * len(model.parts) + output.labels).cpu().numpy()
        score_batches.append(scores)
        outcome_batches.append(voc_ap.match_detections(boxes, scores, groups, ground_truth))

    outcomes = np.concatenate(outcome_batches)
    is_counted = outcomes != voc_ap.IGNORED
    model.calibration.fit(np.concatenate(score_batches)[is_counted], outcomes[is_counted] == voc_ap.TRUE_POSITIVE)
