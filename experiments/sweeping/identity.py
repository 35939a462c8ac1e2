"""Decides which runs have the same effective settings, train the same model, or read the same data.

Each `describe_` function takes settings under their dotted keys, and returns a string that is equal for such runs.
"""

import inspect
import json
from collections.abc import Collection
from functools import cache
from typing import Any

from lightning import Trainer

from datamodules import PartData
from experiments.config.signatures import resolve_class
from experiments.sweeping.spec import Settings
from experiments.training.run_directory import IGNORED_CONFIG_KEYS
from lightning_modules.detection.deepvoting import SingleScaleVotingModule
from lightning_modules.hyperparameters import get_init_parameters
from partwise.errors import InputError

SEED_KEY = "seed_everything"
SCALE_RUN_KEY = "model.scale_run"
OCCLUDER_KEYS = ("data.occluders", "data.occluder_exclude")
TEST_TIME_DATA_KEYS = ("data.levels", *OCCLUDER_KEYS)
LOADER_KEYS = ("data.batch_size", "data.min_epoch_size")


@cache
def _find_class(section: str, class_path: str) -> type:
    """Return the class of `section`, or `object` if an earlier trial names one that cannot be imported any more."""
    try:
        return resolve_class(section, class_path)
    except InputError:
        return object


def get_section_class(settings: Settings, section: str) -> type:
    return _find_class(section, str(settings.get(f"{section}.class_path")))


@cache
def _get_defaults(section: str, section_class: type) -> Settings:
    return {
        f"{section}.{name}": parameter.default
        for name, parameter in get_init_parameters(section_class).items()
        if parameter.default is not inspect.Parameter.empty
    }


def add_defaults(settings: Settings) -> Settings:
    """Return `settings` with the default of each argument that is newer than the run."""
    defaults = dict(_get_defaults("trainer", Trainer))
    for section in ("model", "data"):
        defaults |= _get_defaults(section, get_section_class(settings, section))
    return defaults | settings


def _format_settings(settings: Settings, ignored_keys: Collection[str]) -> str:
    effective_settings = {
        key: value
        for key, value in settings.items()
        if value is not None and key not in ignored_keys and not key.startswith(IGNORED_CONFIG_KEYS)
    }
    return json.dumps(effective_settings, sort_keys=True, default=str)


def is_steered_by_validation(settings: Settings) -> bool:
    """Return whether a validation metric selects the saved epoch, schedules the learning rate or reaches a callback."""
    default_monitor = "val/mAP" if settings.get("lr_scheduler.mode") == "max" else None
    consumers: list[Any] = [settings.get("best_metric"), settings.get("lr_scheduler.monitor", default_monitor)]
    consumers += [value for key, value in settings.items() if key.startswith("trainer.callbacks")]
    return '"val/' in json.dumps(consumers, default=str)


def get_test_time_keys(settings: Settings, uses_validation: bool = False) -> set[str]:
    """Return the keys that can differ between a trained run and a test of its model.

    Args:
        settings: The settings of either.
        uses_validation: Omit the keys that also change the validation metrics.
    """
    keys = {"trainer.limit_test_batches"}
    if issubclass(get_section_class(settings, "data"), PartData):
        keys.add("data.levels")
        validates_with_occluders = any(settings.get("data.val_levels", ()))
        if not (uses_validation and validates_with_occluders):
            keys.update(OCCLUDER_KEYS)

    model_class = get_section_class(settings, "model")
    if not uses_validation:
        keys.update(f"model.{name}" for name in getattr(model_class, "test_time_settings", ()))
    elif issubclass(model_class, SingleScaleVotingModule):
        keys.add("model.true_scale")  # These models always validate at the annotated scale.
    return keys


def describe_settings(settings: Settings, ignored_keys: Collection[str] = ()) -> str:
    """Describe all settings that affect a run's result, except `ignored_keys`."""
    return _format_settings(add_defaults(settings), ignored_keys)


def describe_training(settings: Settings, uses_validation: bool = False, ignored_keys: Collection[str] = ()) -> str:
    """Describe the settings that affect the trained model, and the validation metrics if `uses_validation` is set."""
    test_time_keys = get_test_time_keys(settings, uses_validation)
    # One run's ScaleNet can replace another's, but not one that was trained with the detector.
    trains_scale = settings.get(SCALE_RUN_KEY) is None
    return describe_settings(settings | {"trains_scale": trains_scale}, {*test_time_keys, *ignored_keys})


def describe_data(settings: Settings, ignored_keys: Collection[str] = ()) -> str:
    """Describe the settings that select a run's samples, except `ignored_keys`."""
    data_settings = {key: value for key, value in add_defaults(settings).items() if key.startswith("data.")}
    return _format_settings(data_settings, {*LOADER_KEYS, *ignored_keys})
