"""One-line errors for settings that the parser rejects, found by checking them against the constructors."""

import inspect
import json
from collections.abc import Mapping
from types import NoneType, UnionType
from typing import Any, ForwardRef, Literal, TypeAliasType, Union, get_args, get_origin

from jsonargparse import ArgumentError, ArgumentParser
from lightning import Trainer

from experiments.config.schema import BASE_CLASSES, GRADIENT_TRAINING_KEYS, WandbSettings
from experiments.config.signatures import resolve_section_classes
from lightning_modules.hyperparameters import get_init_parameters
from partwise.errors import InputError, check_argument, format_suggestion

REQUIRED_SECTIONS = ("model", "data")
TOP_LEVEL_KEYS = ("config", "seed_everything", "trainer", "wandb", *GRADIENT_TRAINING_KEYS)
TOP_LEVEL_CHOICES = {"best_mode": ("min", "max"), "lr_scheduler_interval": ("step", "epoch")}
MODULE_PROVIDED_ARGUMENTS = {"optimizer": ["params"], "lr_scheduler": ["optimizer"]}

Parameters = Mapping[str, inspect.Parameter]


def _get_parameters_by_key(classes: Mapping[str, type]) -> Parameters:
    parameters = {}
    for section, section_class in classes.items():
        # The parser omits the arguments that a subclass passes to its base class itself.
        accepted_keys = ArgumentParser().add_class_arguments(
            section_class, section, fail_untyped=False, skip=set(MODULE_PROVIDED_ARGUMENTS.get(section, ()))
        )
        for name, parameter in get_init_parameters(section_class).items():
            if f"{section}.{name}" in accepted_keys:
                parameters[f"{section}.{name}"] = parameter
    return parameters


def _get_argument_key(key: str) -> str:
    """Return `section.argument` for a key that may be nested further, such as `trainer.logger.save_dir`."""
    return ".".join(key.split(".")[:2])


def _check_classes_are_named(settings: Mapping[str, Any], classes: Mapping[str, type]) -> None:
    for section in BASE_CLASSES:
        has_arguments = any(key.startswith(f"{section}.") and value is not None for key, value in settings.items())
        if section not in classes and (has_arguments or section in REQUIRED_SECTIONS):
            raise InputError(f"{section}.class_path is required: set it in the recipe, or pass --{section} CLASS")


def _check_known_keys(settings: Mapping[str, Any], parameters: Parameters) -> None:
    known_keys = {*parameters, *TOP_LEVEL_KEYS, *(f"{section}.class_path" for section in BASE_CLASSES)}
    for key in settings:
        if _get_argument_key(key) not in known_keys:
            raise InputError(f"unknown key '{key}'.{format_suggestion(key, known_keys)}")


def _check_value_types(settings: Mapping[str, Any], parameters: Parameters) -> None:
    for key, value in settings.items():
        if key not in parameters or parameters[key].annotation is inspect.Parameter.empty:
            continue
        if isinstance(value, list) and any(isinstance(item, dict) for item in value):
            continue  # For a list of classes, the parser's own message says which argument is wrong.
        annotation = parameters[key].annotation
        parser = ArgumentParser(exit_on_error=False)
        try:
            parser.add_argument("--value", type=annotation)
            parser.parse_args([f"--value={value if isinstance(value, str) else json.dumps(value, default=str)}"])
        except ArgumentError as error:
            raise InputError(f"{key} must be of type {inspect.formatannotation(annotation)}, got {value!r}") from error
        except ValueError, TypeError:
            continue  # The annotation is one that the parser cannot check alone, such as a string.


def _check_top_level_values(settings: Mapping[str, Any]) -> None:
    for key, choices in TOP_LEVEL_CHOICES.items():
        value = settings.get(key)
        check_argument(value is None or value in choices, key, value, " or ".join(map(repr, choices)))
    seed = settings.get("seed_everything", 0)
    check_argument(isinstance(seed, int), "seed_everything", seed, "an integer")


def _check_required_keys(settings: Mapping[str, Any], parameters: Parameters) -> None:
    given_keys = {_get_argument_key(key) for key, value in settings.items() if value is not None}
    for key, parameter in parameters.items():
        if parameter.default is inspect.Parameter.empty and key not in given_keys:
            raise InputError(f"{key} is required: set it in the recipe, or pass --{key}")


def _accepts_none(annotation: Any) -> bool:
    """Return whether `annotation` includes None. One that is missing or unresolved might."""
    if isinstance(annotation, TypeAliasType):
        return _accepts_none(annotation.__value__)
    if get_origin(annotation) in (Union, UnionType, Literal):
        return any(
            argument is None or _accepts_none(argument)
            for argument in get_args(annotation)
            if not isinstance(argument, str)
        )
    return isinstance(annotation, str | ForwardRef) or annotation in (NoneType, Any, object, inspect.Parameter.empty)


def check_null_values(settings: dict[str, Any]) -> None:
    """Raise `InputError` for a None among the flat parsed `settings` that its argument does not accept.

    The parser accepts null for every type, and a constructor would fail on it without naming the key.
    """
    for section, section_class in {**resolve_section_classes(settings), "trainer": Trainer}.items():
        for name, parameter in get_init_parameters(section_class).items():
            key = f"{section}.{name}"
            is_null = key in settings and settings[key] is None
            has_default = parameter.default is not None and parameter.default is not inspect.Parameter.empty
            if is_null and has_default and not _accepts_none(parameter.annotation):
                raise InputError(f"{key} is empty; give it a value, or remove it to use {parameter.default!r}")


def check_settings(settings: dict[str, Any]) -> None:
    """Raise `InputError` for the first unknown class, unknown key, invalid value or missing key in `settings`.

    Args:
        settings: The result of `merge_settings`.
    """
    classes = resolve_section_classes(settings)
    _check_classes_are_named(settings, classes)
    parameters = _get_parameters_by_key({**classes, "trainer": Trainer, "wandb": WandbSettings})
    _check_known_keys(settings, parameters)
    _check_value_types(settings, parameters)
    _check_top_level_values(settings)
    _check_required_keys(settings, parameters)
