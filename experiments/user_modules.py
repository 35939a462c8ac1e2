"""Importing the user's modules, which define the classes that recipes and model files name."""

import importlib
import sys
from collections.abc import Iterable
from pathlib import Path

from partwise.errors import InputError


def add_working_directory_to_path() -> None:
    """Make the working directory's modules importable. It comes last, so that it shadows no installed package."""
    working_directory = str(Path.cwd())
    if working_directory not in sys.path:
        sys.path.append(working_directory)
    importlib.invalidate_caches()


def import_user_modules(module_names: Iterable[str]) -> None:
    """Import each of the `--import` arguments."""
    for module_name in module_names:
        if module_name.endswith(".py") or not all(name.isidentifier() for name in module_name.split(".")):
            raise InputError(f"--import must be a module name such as my_models, got {module_name!r}")
        add_working_directory_to_path()
        try:
            importlib.import_module(module_name)
        except ModuleNotFoundError as error:
            raise InputError(f"--import {module_name}: {error} in the working directory or on PYTHONPATH") from error
