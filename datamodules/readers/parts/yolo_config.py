"""The class names and splits of a YOLO dataset: Ultralytics' `data.yaml`, or a file of names such as `classes.txt`."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import yaml

from datamodules.readers.directory import DatasetDirectory, read_lines
from datamodules.readers.split_names import SPLIT_BY_KEYWORD
from partwise.errors import InputError, wrap_read_errors
from partwise.io.coco import normalize_name
from partwise.io.files import read_bytes, split_path

YAML_SUFFIXES = (".yaml", ".yml")
NAME_FILE_SUFFIXES = (".names", ".labels")
NAME_FILE_NAMES = ("classes.txt", "labels.txt", "names.txt")
PREFERRED_STEMS = ("data", "dataset")
MAX_CONFIG_BYTES = 10**7
YAML_NULLS = ("", "~", "null", "None")


@dataclass(frozen=True)
class YoloConfig:
    """The contents of a `data.yaml` or a file of names.

    Attributes:
        path: The file.
        class_names: By class index. It is empty if the classes are only numbered.
        keypoint_shape: For poses, the number of keypoints and the number of values of each, 2 or 3.
        keypoint_names: By class index, if the file has them.
        entries_by_split: Each split's directories and list files, as they were on the machine that wrote the file.
    """

    path: Path
    class_names: Mapping[int, str]
    keypoint_shape: tuple[int, int] | None = None
    keypoint_names: Mapping[int, list[str]] = field(default_factory=dict)
    entries_by_split: Mapping[str, list[str]] = field(default_factory=dict)


def _index_values(values: Any) -> dict[int, Any]:
    """Return a YAML list, or a mapping from indices, as a dict."""
    return {int(key): value for key, value in values.items()} if isinstance(values, dict) else dict(enumerate(values))


def _parse_keypoint_names(values: Any, class_names: Mapping[int, str]) -> dict[int, list[str]]:
    """Parse `kpt_names`: a list for each class index or class name, or one list for all classes."""
    if isinstance(values, list):
        return dict.fromkeys(class_names, values)
    index_by_name = {name: index for index, name in class_names.items()}
    return {int(key) if key.isdecimal() else index_by_name[key]: names for key, names in values.items()}


def _parse_split_entries(document: Mapping[str, Any]) -> dict[str, list[str]]:
    base_directory = document.get("path", "")
    entries_by_split: dict[str, list[str]] = {}
    for key, value in document.items():
        if key.lower() in SPLIT_BY_KEYWORD and value not in YAML_NULLS:
            entries = entries_by_split.setdefault(SPLIT_BY_KEYWORD[key.lower()], [])
            entries += [f"{base_directory}/{entry}" for entry in ([value] if isinstance(value, str) else value)]
    return entries_by_split


def _read_yaml_config(path: Path) -> YoloConfig | None:
    """Return None for a YAML file that does not describe a dataset. Its `download` script is never run."""
    with wrap_read_errors(path, "YAML file"):
        # The base loader keeps every scalar a string, also class names such as `no` and `007`.
        document = yaml.load(read_bytes(path, MAX_CONFIG_BYTES), yaml.BaseLoader)
        if not isinstance(document, dict) or not ("names" in document or {"nc", "train"} <= document.keys()):
            if path.stem.lower() == "data":
                raise InputError(f"{path}: has no class names; add `names`, or remove the file")
            return None
        names = document.get("names", [])
        if isinstance(names, str):
            raise ValueError(f"names must be a list or a mapping from class indices, got '{names}'")
        class_names = {index: normalize_name(name) or str(index) for index, name in _index_values(names).items()}
        keypoint_shape = None
        if "kpt_shape" in document:
            keypoint_count, value_count = map(int, document["kpt_shape"])
            keypoint_shape = (keypoint_count, value_count)
        keypoint_names = _parse_keypoint_names(document.get("kpt_names") or {}, class_names)
        return YoloConfig(path, class_names, keypoint_shape, keypoint_names, _parse_split_entries(document))


def is_name_file(path: Path) -> bool:
    return path.suffix.lower() in NAME_FILE_SUFFIXES or path.name.lower() in NAME_FILE_NAMES


def _read_name_file(path: Path) -> YoloConfig:
    names = [normalize_name(line) for line in read_lines(path)]
    if not names:
        raise InputError(f"{path}: is empty; write one class name on each line, or remove the file")
    return YoloConfig(path, dict(enumerate(names)))


def read_configs(directory: DatasetDirectory) -> list[YoloConfig]:
    """Return the dataset's YAML files, or else its files of names."""
    yaml_paths = [path for path in directory.files if path.suffix.lower() in YAML_SUFFIXES]
    yaml_configs = [
        _read_yaml_config(path)
        if path.stem.lower() in PREFERRED_STEMS
        else directory.parse_file(path, _read_yaml_config)
        for path in yaml_paths
    ]
    configs = [config for config in yaml_configs if config is not None]
    if any(config.class_names for config in configs):
        return configs
    name_configs = [_read_name_file(path) for path in directory.files if is_name_file(path)]
    if configs and name_configs:  # The YAML files have only `nc`.
        directory.mark_used(name_configs[0].path)
        return [replace(config, class_names=name_configs[0].class_names) for config in configs]
    return configs or name_configs


def select_config(configs: list[YoloConfig], label_directory: Path) -> YoloConfig | None:
    """Return the config that is nearest to `label_directory`. Several that are equally near must agree."""

    def compute_priority(config: YoloConfig) -> tuple[int, ...]:
        shared_ancestor_count = len({label_directory, *label_directory.parents}.intersection(config.path.parents))
        return shared_ancestor_count, -len(config.path.parts), config.path.stem.lower() in PREFERRED_STEMS

    if not configs:
        return None
    best, *others = sorted(configs, key=compute_priority, reverse=True)
    for other in others:
        is_equally_near = compute_priority(other) == compute_priority(best)
        if is_equally_near and other.class_names != best.class_names:
            raise InputError(
                f"{best.path} and {other.path} name the classes of {label_directory} differently; keep one"
            )
    return best


def resolve_entry(entry: str, config: YoloConfig, directory: DatasetDirectory) -> Path | None:
    """Return the directory or list file that has the most trailing components of `entry`, or None if it is missing."""
    components = split_path(entry)
    base_directories = [parent for parent in config.path.parents if parent.is_relative_to(directory.root)]
    for start in range(len(components)):
        for base_directory in base_directories:
            path = base_directory.joinpath(*components[start:])
            if path.is_relative_to(directory.root) and path.exists():
                return path
        if components[start].lower() in SPLIT_BY_KEYWORD and start >= len(components) - 2:
            return None  # `images` is not a substitute for a missing `test/images`.
    return None
