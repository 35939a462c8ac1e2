"""The data of a recipe, without its model. For a built-in detector it is created without importing torch."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from jsonargparse import ArgumentError, ArgumentParser

from datamodules.part_source import PartSource
from experiments.catalog import RECIPE_DIRECTORY
from experiments.settings import read_settings

PATH_ARGUMENTS = ("root", "occluders")


def _parse_part_source_arguments(recipe_path: Path, overrides: Sequence[str]) -> dict[str, Any] | None:
    """Return the arguments of the recipe's `PartData`, or None if any setting needs the parser of whole recipes."""
    if recipe_path.parent != RECIPE_DIRECTORY:
        return None
    section = read_settings(recipe_path)["data"]
    if section["class_path"] != "datamodules.PartData":
        return None
    parser = ArgumentParser(exit_on_error=False, allow_abbrev=False, add_help=False)
    parser.add_class_arguments(PartSource, "data")
    try:
        parsed = parser.parse_args([f"--data={json.dumps(section.get('init_args', {}))}", *overrides])
    except ArgumentError:
        return None

    arguments: dict[str, Any] = parsed.data.as_dict()
    for name in PATH_ARGUMENTS:
        if arguments[name] == "":
            return None
        if arguments[name] is not None:
            arguments[name] = str(Path(arguments[name]).expanduser().resolve())
    return arguments


def load_data(recipe_path: Path, overrides: Sequence[str]) -> Any:
    """Return the source of the samples of a recipe with `overrides`, which are command-line arguments."""
    arguments = _parse_part_source_arguments(recipe_path, overrides)
    if arguments is not None:
        return PartSource(**arguments)
    from experiments.config import load_config  # It imports Lightning, which takes longer than reading most datasets.

    return load_config(recipe_path, overrides).data
