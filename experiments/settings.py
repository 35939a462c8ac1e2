"""YAML settings as plain values. Reading them does not import torch."""

from pathlib import Path
from typing import Any

import yaml

from partwise.errors import InputError, wrap_read_errors
from partwise.io.files import read_bytes

MAX_FILE_BYTES = 10**7


def flatten_settings(settings: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    """Return nested `settings` under the dotted keys of the command line, which omit `init_args`."""
    flat_settings: dict[str, Any] = {}
    for key, value in settings.items():
        if isinstance(value, dict):
            nested_prefix = prefix if key == "init_args" else f"{prefix}{key}."
            flat_settings |= flatten_settings(value, nested_prefix)
        elif key != "init_args" or value is not None:
            flat_settings[f"{prefix}{key}"] = value
    return flat_settings


class _UniqueKeyLoader(yaml.CSafeLoader):
    """Rejects a duplicate key, of which PyYAML would silently keep the last value."""

    def flatten_mapping(self, node: yaml.MappingNode) -> None:
        # Once `<<` has been merged into a node, its duplicates are overrides.
        if not hasattr(node, "is_merged"):
            _check_unique_keys(node)
        node.is_merged = True  # type: ignore[attr-defined]
        super().flatten_mapping(node)


def _check_unique_keys(node: yaml.MappingNode) -> None:
    line_numbers: dict[str, int] = {}
    for key_node, _ in node.value:
        key = str(key_node.value)
        line_number = key_node.start_mark.line + 1
        if key in line_numbers:
            raise ValueError(f"'{key}' is set twice, in lines {line_numbers[key]} and {line_number}")
        line_numbers[key] = line_number


# A date stays a string, since it may be the name of a directory.
_UniqueKeyLoader.add_constructor("tag:yaml.org,2002:timestamp", lambda _, node: node.value)


def read_settings(path: Path, file_kind: str = "recipe") -> dict[str, Any]:
    """Return the mapping in a YAML file. `file_kind` names the file in error messages."""
    with wrap_read_errors(path, file_kind):
        settings = yaml.load(read_bytes(path, MAX_FILE_BYTES), _UniqueKeyLoader)
    if not isinstance(settings, dict):
        raise InputError(f"{path}: a {file_kind} is a YAML mapping of keys to values")
    return settings
