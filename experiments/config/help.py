"""The list of a recipe's settings that `partwise train RECIPE --help` prints."""

import argparse
from collections.abc import Sequence
from pathlib import Path

from jsonargparse import ArgumentParser
from lightning import Trainer

from experiments.config import schema
from experiments.config.signatures import merge_settings, resolve_section_classes
from experiments.settings import flatten_settings, read_settings
from lightning_modules.base import GradientModule
from lightning_modules.hyperparameters import get_init_parameters

LISTED_TRAINER_ARGUMENTS = ("accelerator", "devices", "precision", "max_epochs", "max_steps", "check_val_every_n_epoch")
EPILOG = "Every other argument of Lightning's Trainer is accepted as --trainer.NAME."


def _add_optimization_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--optimizer",
        metavar="CLASS",
        help="A torch optimizer instead of AdamW. Its arguments are given as --optimizer.NAME.",
    )
    parser.add_argument(
        "--lr_scheduler",
        metavar="CLASS",
        help="A torch scheduler instead of the warmup and cosine decay, with arguments as --lr_scheduler.NAME.",
    )
    schema.add_gradient_training_arguments(parser)


def format_recipe_help(recipe_path: Path, overrides: Sequence[str] = ()) -> str:
    """Return the settings of a recipe's classes, with their descriptions and with its values as their defaults."""
    settings = schema.TRAINER_DEFAULTS | merge_settings(read_settings(recipe_path), overrides)
    classes = resolve_section_classes(settings)
    parser = ArgumentParser(usage=argparse.SUPPRESS, epilog=EPILOG, add_help=False)
    schema.add_seed_argument(parser)
    if issubclass(classes.get("model", object), GradientModule):
        _add_optimization_arguments(parser)

    listed_keys = set(flatten_settings(parser.get_defaults().as_dict()))
    for section in ("model", "data"):
        if section in classes:
            listed_keys.update(parser.add_class_arguments(classes[section], section, fail_untyped=False))
    unlisted_names = {
        name
        for name in get_init_parameters(Trainer)
        if name not in LISTED_TRAINER_ARGUMENTS and f"trainer.{name}" not in settings
    }
    listed_keys.update(parser.add_class_arguments(Trainer, "trainer", skip=set(unlisted_names), fail_untyped=False))
    listed_keys.update(parser.add_class_arguments(schema.WandbSettings, "wandb"))
    parser.set_defaults({key: value for key, value in settings.items() if key in listed_keys})
    return "\n" + parser.format_help()
