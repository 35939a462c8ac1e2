"""The keys of a recipe."""

from dataclasses import dataclass, field
from typing import Literal

from jsonargparse import ArgumentParser
from lightning import LightningDataModule, LightningModule, Trainer
from lightning.pytorch.cli import LightningArgumentParser
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from lightning_modules.optimization import SchedulerInterval

PATH_KEYS = ("data.root", "data.occluders", "model.backbone_weights", "model.scale_run", "init_from")
TRAINER_DEFAULTS = {"trainer.devices": 1, "trainer.num_sanity_val_steps": 0, "trainer.enable_model_summary": False}
# The sections that have a `class_path` and `init_args`
BASE_CLASSES: dict[str, type] = {
    "model": LightningModule,
    "data": LightningDataModule,
    "optimizer": Optimizer,
    "lr_scheduler": LRScheduler,
}
# The top-level keys that only a model trained by gradient descent accepts. Each is None by default.
GRADIENT_TRAINING_KEYS = ("optimizer", "lr_scheduler", "lr_scheduler_interval", "init_from", "best_metric", "best_mode")


@dataclass
class WandbSettings:
    """Tracking with Weights & Biases.

    Args:
        project: If set, the run is tracked online, as with `WANDB_PROJECT`. `WANDB_MODE` overrides both.
        entity: The user or team that owns the project.
        group: Runs of one group are shown together.
        name: The run's name; by default, that of its directory.
        factors: Additional keys for the run's config, such as the names of a sweep's variants.
    """

    project: str | None = None
    entity: str | None = None
    group: str | None = None
    name: str | None = None
    factors: dict[str, str] = field(default_factory=dict)


def add_seed_argument(parser: ArgumentParser) -> None:
    parser.add_argument("--seed_everything", type=int, default=0, help="Seeds the weights and the training.")


def add_gradient_training_arguments(parser: ArgumentParser) -> None:
    """Add the scalar settings among `GRADIENT_TRAINING_KEYS`."""
    parser.add_argument(
        "--lr_scheduler_interval",
        type=SchedulerInterval | None,
        help="When lr_scheduler is stepped. By default, step for OneCycleLR and CyclicLR, and otherwise epoch.",
    )
    parser.add_argument("--init_from", type=str | None, help="A run whose weights the training starts from.")
    parser.add_argument(
        "--best_metric", type=str | None, help="Save the epoch that is best by this metric, such as val/mAP."
    )
    parser.add_argument(
        "--best_mode",
        type=Literal["min", "max"] | None,
        help="Which value of best_metric is best. By default, min for a training loss or an error, and otherwise max.",
    )


def create_parser() -> LightningArgumentParser:
    parser = LightningArgumentParser(prog="partwise", exit_on_error=False, allow_abbrev=False, add_help=False)
    parser.add_argument("--config", action="config")
    add_seed_argument(parser)
    parser.add_lightning_class_args(LightningModule, "model", subclass_mode=True)
    parser.add_lightning_class_args(LightningDataModule, "data", subclass_mode=True)
    parser.add_lightning_class_args(Trainer, "trainer")
    parser.add_argument("--wandb", type=WandbSettings, default=WandbSettings())
    parser.add_optimizer_args()
    parser.add_lr_scheduler_args()
    add_gradient_training_arguments(parser)
    parser.set_defaults(TRAINER_DEFAULTS)
    return parser
