"""Small configurations of the detection modules, and a stock Trainer for them."""

from functools import partial

from lightning import Trainer, seed_everything

from datamodules import PartData
from lightning_modules import DVC, KVC, VT, DeepVoting, DeepVotingPlus, Detect, FasterRCNN, ScaleNet
from tests.helpers import BACKBONE, DEEPVOTING_ARGS, DETECT_ARGS, QUIET_TRAINER_ARGS

CONCEPT_ARGS = DEEPVOTING_ARGS | {"layer": "layer2", "object_size": 64, "num_concepts": 24, "scale_views": 1}
# An untrained locator proposes `max_objects` objects in every image, which would make calibration slow.
SMALL_DETECT_ARGS = DETECT_ARGS | {"num_views": 1, "object_size": 64, "max_objects": 2, "max_reframings": 0}
FASTER_RCNN_ARGS = {
    "backbone": BACKBONE,
    "image_size": 128,
    "pyramid_channels": 16,
    "num_proposals": 200,
    "num_regions": 32,
}
VOTING_MODULE_FACTORIES = {
    "detect": partial(Detect, **SMALL_DETECT_ARGS),
    "detect_without_occlusion": partial(Detect, **SMALL_DETECT_ARGS, occlusion=0),
    "deepvoting": partial(DeepVoting, **CONCEPT_ARGS | {"num_views": 2}),
    "deepvoting_plus": partial(DeepVotingPlus, **CONCEPT_ARGS, dice="image"),
    "dvc": partial(DVC, **CONCEPT_ARGS),
    "kvc": partial(KVC, **CONCEPT_ARGS),
    "vt": partial(VT, **CONCEPT_ARGS, num_supporting=12),
    "scalenet_dense": partial(ScaleNet, BACKBONE, head="dense", num_views=2),
    "scalenet_fc": partial(ScaleNet, BACKBONE, head="fc", num_views=2),
}
MODULE_FACTORIES = VOTING_MODULE_FACTORIES | {"faster_rcnn": partial(FasterRCNN, **FASTER_RCNN_ARGS)}


def create_module(name, **arguments):
    """Seed the global generators, and return a small module."""
    seed_everything(0, verbose=False)
    return MODULE_FACTORIES[name](**arguments)


def create_data(root, **arguments):
    return PartData(root, **{"levels": [0], "batch_size": 4, "min_epoch_size": 0, "num_workers": 0} | arguments)


def create_trainer(**arguments):
    """Return a Trainer that by default runs on the CPU without validation."""
    return Trainer(**QUIET_TRAINER_ARGS | {"accelerator": "cpu", "devices": 1, "limit_val_batches": 0} | arguments)


def fit_module(module, data, **trainer_arguments):
    trainer = create_trainer(**trainer_arguments)
    trainer.fit(module, data)
    return trainer
