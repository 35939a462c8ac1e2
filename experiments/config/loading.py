"""Parsing a recipe and its overrides, and creating the objects that they describe."""

import json
import pkgutil
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

import yaml
from jsonargparse import ArgumentError, Namespace
from lightning.pytorch.cli import LightningArgumentParser

from datamodules import CategoryData, PartData
from experiments.config.schema import GRADIENT_TRAINING_KEYS, PATH_KEYS, WandbSettings, create_parser
from experiments.config.signatures import iterate_overrides, merge_settings
from experiments.config.validation import check_null_values, check_settings
from experiments.settings import flatten_settings, read_settings
from experiments.user_modules import add_working_directory_to_path
from lightning_modules.base import GradientModule, PartwiseModule
from lightning_modules.categorization.base import CategorizationModule
from partwise.backbones.sources import make_name_absolute
from partwise.errors import InputError, check_argument

OPTIMIZATION_SECTIONS = ("optimizer", "lr_scheduler")
SUBSECTIONS = ("init_args", "dict_kwargs", "factors")
BACKBONE_KEY = "model.init_args.backbone"


@dataclass(frozen=True)
class Config:
    """The resolved settings of a run, and the objects that they describe.

    Attributes:
        text: All settings as YAML. It is a recipe that repeats the run.
        model: The LightningModule, with the recipe's optimizer and scheduler.
        data: The DataModule.
        trainer: The arguments of the Trainer.
        wandb: Where the run is tracked.
        seed: The value of `seed_everything`.
        init_from: The run whose weights the training starts from.
        best_metric: The metric that selects the epoch to save.
        best_mode: Whether its minimum or its maximum is best; None to infer that from its name.
    """

    text: str
    model: Any
    data: Any
    trainer: dict[str, Any]
    wandb: WandbSettings
    seed: int
    init_from: str | None = None
    best_metric: str | None = None
    best_mode: Literal["min", "max"] | None = None

    @cached_property
    def flat_settings(self) -> dict[str, Any]:
        """All settings under their dotted keys."""
        return flatten_settings(yaml.safe_load(self.text))


def _read_recipe(path: Path) -> dict[str, Any]:
    """Return the settings of a recipe file, without its empty top-level keys and empty sections."""
    recipe = {}
    for key, value in read_settings(path).items():
        if isinstance(value, dict):
            value = {name: entry for name, entry in value.items() if entry is not None or name not in SUBSECTIONS}
        if value not in (None, "", {}):
            recipe[key] = value
    return recipe


def _format_config_argument(settings: dict[str, Any]) -> str:
    return f"--config={json.dumps(settings, default=str, ensure_ascii=False)}"


def _format_override(key: str, value: str) -> str:
    """Quote a path, so that the parser does not read one such as `cars: 2024` as YAML."""
    if key not in PATH_KEYS or value in ("", "null"):
        return f"--{key}={value}"
    section, _, name = key.rpartition(".")
    return _format_config_argument({section: {"init_args": {name: value}}} if section else {name: value})


def _parse_settings(parser: LightningArgumentParser, recipe: dict[str, Any], overrides: Sequence[str]) -> Namespace:
    arguments = [_format_config_argument(recipe)]
    arguments += [_format_override(key, value) for key, value in iterate_overrides(overrides)]
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", r"(?s).*(Changing class_path|only one Jsonargparse)")  # About version 5
        try:
            parsed = parser.parse_args(arguments)
        except ArgumentError as error:
            # The parser's message lists every type that it tried, so it is only the last resort.
            check_settings(merge_settings(recipe, overrides))
            raise InputError(" ".join(str(error).split())) from error

    # Without the class's defaults, an `lr` or `weight_decay` that the user did not give leaves the model's in place.
    for section in OPTIMIZATION_SECTIONS:
        if parsed.get(section) is not None:
            given_keys = merge_settings(recipe, overrides).keys()
            given_names = {key.split(".")[1] for key in given_keys if key.startswith(f"{section}.")}
            for name in vars(parsed[section].get("init_args", Namespace())).keys() - given_names:
                del parsed[f"{section}.init_args.{name}"]
    return parsed


def _make_paths_absolute(parsed: Namespace) -> None:
    for key in PATH_KEYS:
        nested_key = key.replace(".", ".init_args.")
        path = parsed.get(nested_key)
        if path is not None:
            check_argument(path != "", key, path, "a path")
            parsed[nested_key] = str(Path(path).expanduser().resolve())
    if isinstance(parsed.get(BACKBONE_KEY), str):
        parsed[BACKBONE_KEY] = make_name_absolute(parsed[BACKBONE_KEY])


def _check_model_accepts_data(model: Any, data: Any) -> None:
    if not isinstance(model, PartwiseModule):
        raise InputError(f"model must be a subclass of one of Partwise's LightningModules, got {type(model).__name__}")
    if isinstance(model, CategorizationModule):
        required_annotations = "image-level labels"
        is_mismatched = isinstance(data, PartData)
    else:
        required_annotations = "annotated parts"
        is_mismatched = isinstance(data, CategoryData)
    if is_mismatched:
        raise InputError(
            f"{type(model).__name__} learns from {required_annotations}, which {type(data).__name__} does not "
            "provide; see `partwise list`"
        )


def _configure_gradient_training(model: Any, parsed: Namespace) -> None:
    if not isinstance(model, GradientModule):
        for key in GRADIENT_TRAINING_KEYS:
            if parsed.get(key) is not None:
                raise InputError(
                    f"{key} is for models that are trained by gradient descent, and {type(model).__name__} is not; "
                    "remove the setting"
                )
        return

    for key, required_key in (("lr_scheduler_interval", "lr_scheduler"), ("best_mode", "best_metric")):
        if parsed.get(key) is not None and parsed.get(required_key) is None:
            raise InputError(f"{key} has no effect without {required_key}; set that too")
    if parsed.get("optimizer") is not None:
        optimizer_class, init_args = _get_class_and_arguments(parsed.optimizer)
        model.set_optimizer(optimizer_class, **init_args)
    if parsed.get("lr_scheduler") is not None:
        scheduler_class, init_args = _get_class_and_arguments(parsed.lr_scheduler)
        model.set_lr_scheduler(scheduler_class, parsed.lr_scheduler_interval, **init_args)


def _get_class_and_arguments(section: Namespace) -> tuple[Any, dict[str, Any]]:
    values = section.as_dict()
    return pkgutil.resolve_name(values["class_path"]), values.get("init_args", {}) | values.get("dict_kwargs", {})


def load_config(recipe_path: Path, overrides: Sequence[str] = ()) -> Config:
    """Return the configuration of a recipe file with `overrides`, which are command-line arguments."""
    add_working_directory_to_path()
    recipe = _read_recipe(recipe_path)
    parser = create_parser()
    parsed = _parse_settings(parser, recipe, overrides)
    check_null_values(flatten_settings(parsed.as_dict()))
    _make_paths_absolute(parsed)
    text = parser.dump(parsed, skip_unset=False)
    try:
        instances = parser.instantiate(parsed)
    except ValueError as error:  # The parser wraps what a constructor raises.
        raise InputError(str(error.__cause__ or error)) from error
    _check_model_accepts_data(instances.model, instances.data)
    _configure_gradient_training(instances.model, parsed)
    return Config(
        text=text,
        model=instances.model,
        data=instances.data,
        trainer=instances.trainer.as_dict(),
        wandb=instances.wandb,
        seed=instances.seed_everything,
        init_from=instances.init_from,
        best_metric=instances.best_metric,
        best_mode=instances.best_mode,
    )
