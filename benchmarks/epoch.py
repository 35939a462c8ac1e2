"""Time a DeepVoting+ epoch on stored features against a plain implementation of the same network."""

import argparse
import statistics
import tempfile
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import torch
import torch.nn.functional as F
from lightning import Callback, LightningModule, Trainer
from timm.data.constants import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD
from torch import Tensor, nn
from torchvision.transforms.functional import normalize, to_tensor

from benchmarks.models import QUIET_TRAINER_ARGS
from benchmarks.timing import DEVICE, get_synchronized_time, measure_seconds, print_report
from datamodules import PartData
from lightning_modules import DeepVotingPlus
from partwise import saving
from partwise.backbones.pretrained import create_timm_model
from partwise.backbones.sources import get_pretrained_weights_path
from partwise.detection.deepvoting.detector import DeepVotingDetector
from partwise.detection.losses import compute_box_loss, compute_voting_loss
from partwise.scenes import ObjectInstance, get_object_instances

POOL4_LAYER_COUNT = 24  # Of VGG-16's `features`
WARMUP_STEP_COUNT = 4
TIMED_EPOCH_COUNT = 3


class EpochTimer(Callback):
    """Records the duration of each training epoch in `epoch_seconds`."""

    def __init__(self) -> None:
        self.epoch_seconds: list[float] = []
        self.start_time = 0.0

    def on_train_epoch_start(self, trainer: Trainer, module: LightningModule) -> None:
        self.start_time = get_synchronized_time()

    def on_train_epoch_end(self, trainer: Trainer, module: LightningModule) -> None:
        self.epoch_seconds.append(get_synchronized_time() - self.start_time)


def measure_cached_epoch(module: DeepVotingPlus, data: PartData) -> float:
    """Return the median seconds of an epoch in a stock Trainer, after one warmup epoch."""
    timer = EpochTimer()
    trainer = Trainer(max_epochs=1 + TIMED_EPOCH_COUNT, limit_val_batches=0, callbacks=timer, **QUIET_TRAINER_ARGS)
    trainer.fit(module, data)
    return statistics.median(timer.epoch_seconds[1:])


class PlainNetwork(nn.Module):
    """The layers of `model` as `nn.Conv2d`, on a frozen VGG-16."""

    def __init__(self, model: DeepVotingDetector) -> None:
        super().__init__()
        config = model.config
        num_parts = len(model.parts)
        vgg = create_timm_model(model.backbone.name, get_pretrained_weights_path(model.backbone.name))
        self.backbone = vgg.features[:POOL4_LAYER_COUNT].requires_grad_(False)
        self.concepts = nn.Sequential(
            nn.Conv2d(model.backbone.channels, config.num_concepts, 1), nn.ReLU(), nn.Dropout(config.dropout)
        )
        self.voting = nn.Conv2d(config.num_concepts, num_parts, config.kernel_size, padding="same")
        self.regression = nn.Conv2d(config.num_concepts, 4 * num_parts, config.box_kernel_size, padding="same")

    def forward(self, pixels: Tensor) -> tuple[Tensor, Tensor]:
        """Return the (B, H, W, S) vote maps and the (B, H, W, S, 4) box deltas of normalized `pixels`."""
        activations = self.concepts(F.normalize(self.backbone(pixels)))
        vote_maps = self.voting(activations).permute(0, 2, 3, 1)
        delta_maps = self.regression(activations).permute(0, 2, 3, 1).unflatten(-1, (-1, 4))
        return vote_maps, delta_maps


def gather_deltas(delta_maps: Tensor, cell_indices: Tensor) -> Tensor:
    """Return the (S, N, 4) entries of (B, H, W, S, 4) `delta_maps` at each part's (S, N) flat `cell_indices`."""
    part_indices = torch.arange(len(cell_indices), device=cell_indices.device)
    return delta_maps.flatten(0, 2)[cell_indices, part_indices[:, None]]


def measure_plain_epoch(module: DeepVotingPlus, instances: Sequence[ObjectInstance]) -> float:
    """Return the seconds of an epoch with a batch size of one and a backbone pass at every step."""
    network = PlainNetwork(module.model).to(DEVICE)
    trainable_parameters = [parameter for parameter in network.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(trainable_parameters, lr=1e-4)
    views = module.create_views(instances)
    anchors = module.model.anchors.to(DEVICE)
    stride = module.model.backbone.stride

    def run_steps(step_count: int) -> None:
        for instance_index in range(step_count):
            view_index = instance_index * views.views_per_instance + instance_index % views.views_per_instance
            width, height = views.sizes[view_index]
            image, view_targets = views.render_view(view_index, (height // stride, width // stride))
            pixels = normalize(to_tensor(image), IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD)
            targets = {key: values[None].to(DEVICE) for key, values in view_targets.items()}

            vote_maps, delta_maps = network(pixels[None].to(DEVICE))
            dice_loss = compute_voting_loss(vote_maps, targets, "batch")
            box_loss = compute_box_loss(partial(gather_deltas, delta_maps), targets, anchors)
            optimizer.zero_grad()
            (dice_loss + box_loss).backward()
            optimizer.step()

    run_steps(min(WARMUP_STEP_COUNT, len(instances)))
    return measure_seconds(partial(run_steps, len(instances)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("root", type=Path, help="a dataset with annotated parts")
    data = PartData(parser.parse_args().root, min_epoch_size=0)
    instances = get_object_instances(data.train_samples)

    joint_module = DeepVotingPlus()
    joint_seconds = measure_cached_epoch(joint_module, data)
    with tempfile.TemporaryDirectory() as scale_run:
        saving.save(joint_module.model.scale, scale_run)
        cached_seconds = measure_cached_epoch(DeepVotingPlus(scale_run=scale_run), data)
    plain_seconds = measure_plain_epoch(joint_module, instances)

    timings = {"Plain": plain_seconds, "Cached": cached_seconds, "Cached, training ScaleNet too": joint_seconds}
    rows = [[name, f"{seconds:.2f}", f"{plain_seconds / seconds:.1f}"] for name, seconds in timings.items()]
    print_report(f"One epoch of {len(instances)} objects", ["", "Seconds", "Speed-up"], rows)


if __name__ == "__main__":
    main()
