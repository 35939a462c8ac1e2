"""The classes that a recipe selects, and the settings that it gives them, found without the parser."""

import pkgutil
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import yaml

import datamodules
import lightning_modules
from experiments.config.schema import BASE_CLASSES, PATH_KEYS
from experiments.settings import flatten_settings, read_settings
from experiments.user_modules import add_working_directory_to_path
from lightning_modules.hyperparameters import get_init_parameters
from partwise.errors import InputError, format_suggestion

BUILTIN_CLASS_NAMES = {"model": lightning_modules.__all__, "data": datamodules.__all__}


def _iterate_subclasses(base_class: type[object]) -> Iterator[type]:
    for subclass in base_class.__subclasses__():
        yield subclass
        yield from _iterate_subclasses(subclass)


def resolve_class(section: str, class_path: str) -> type:
    """Return the class of a section of `BASE_CLASSES`, by its import path or, if it is imported, by its name."""
    base_class = BASE_CLASSES[section]
    if "." not in class_path:
        subclasses = {subclass.__name__: subclass for subclass in _iterate_subclasses(base_class)}
        if class_path not in subclasses:
            suggestion = format_suggestion(class_path, BUILTIN_CLASS_NAMES.get(section, subclasses))
            raise InputError(f"unknown {section} class '{class_path}'.{suggestion}")
        return subclasses[class_path]

    add_working_directory_to_path()
    try:
        resolved = pkgutil.resolve_name(class_path)
    except (ImportError, AttributeError, ValueError) as error:
        raise InputError(
            f"cannot import the {section} class '{class_path}': {error}. "
            "Its module must be in the working directory or on PYTHONPATH."
        ) from error
    if not isinstance(resolved, type) or not issubclass(resolved, base_class):
        raise InputError(f"{section}.class_path must name a subclass of {base_class.__name__}, got {class_path!r}")
    return resolved


def get_constructor_parameters(class_path: str) -> set[str]:
    """Return the names of the arguments that a model class accepts."""
    return set(get_init_parameters(resolve_class("model", class_path)))


def iterate_overrides(overrides: Sequence[str]) -> Iterator[tuple[str, str]]:
    """Yield the key and the unparsed value of each `--key=value` and `--key value`."""
    arguments = iter(overrides)
    for argument in arguments:
        option, separator, value = argument.partition("=")
        if not option.startswith("--"):
            raise InputError(f"unexpected argument '{argument}'; a setting is given as --section.key VALUE")
        yield option.removeprefix("--"), value if separator else next(arguments, "")


def _parse_override_value(key: str, text: str) -> Any:
    try:
        value = yaml.safe_load(text)
    except yaml.YAMLError:
        return text
    if key in PATH_KEYS and value is not None:
        return text
    if key in ("config", *BASE_CLASSES) and isinstance(value, str) and Path(value).is_file():
        return read_settings(Path(value))
    return value


def merge_settings(recipe: dict[str, Any], overrides: Sequence[str]) -> dict[str, Any]:
    """Return the last value of each dotted key in `recipe` and `overrides`, for help texts and error messages.

    A section's class is under `SECTION.class_path`.
    """
    sources = [recipe]
    for key, text in iterate_overrides(overrides):
        value = _parse_override_value(key, text)
        sources.append(value if key == "config" and isinstance(value, dict) else {key: value})

    settings = {}
    for source in sources:
        for key, value in flatten_settings(source).items():
            if key in BASE_CLASSES:
                settings[f"{key}.class_path"] = value
            else:
                settings[key.replace(".init_args.", ".").removesuffix("+")] = value
    return settings


def resolve_section_classes(settings: dict[str, Any]) -> dict[str, type]:
    """Return the class of each section of `BASE_CLASSES` for which the merged `settings` name one."""
    classes = {}
    for section in BASE_CLASSES:
        class_path = settings.get(f"{section}.class_path")
        if class_path is not None:
            classes[section] = resolve_class(section, str(class_path))
    return classes
