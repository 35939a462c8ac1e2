"""The file format of a fitted classifier: one safetensors file, with a JSON header in its metadata."""

import json
import zlib
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
from torch import Tensor

from boosting.atomic_write import write_atomically
from boosting.calibration import Calibration
from boosting.fitting import BoosterState, extract_model_forest
from boosting.ranks import RankMap
from boosting.samplers import SAMPLERS, EpsilonGreedy, Uniform

FORMAT_VERSION = 2  # Format 2 adds rank maps, without which a reader of format 1 would predict wrongly.
# The classifier's attribute for each key of the header's "fields".
FIELD_ATTRIBUTES = {
    "n_features_in_": "n_features_in_",
    "_task": "_task",
    "_negative": "_negative_label",
    "_seed": "_seed",
    "_identity": "_fit_signature",
}
# The same for keys that the first files lack. The attributes then keep the class's defaults.
OPTIONAL_FIELD_ATTRIBUTES = {"has_adaptive_bins": "_has_adaptive_bins", "column_labels": "_column_labels"}
ARRAY_ATTRIBUTES = ("classes_", "feature_names_in_")
PARAMETERIZED_SAMPLERS = {"Uniform": Uniform, "EpsilonGreedy": EpsilonGreedy}
# A custom sampler is stored as this prefix and its name. The result is a placeholder, and never a valid import path.
CUSTOM_SAMPLER_PREFIX = "your own "


def is_sampler_placeholder(sampler: object) -> bool:
    """Return whether `sampler` is the string that stands for a custom sampler in a loaded classifier."""
    return isinstance(sampler, str) and sampler.startswith(CUSTOM_SAMPLER_PREFIX)


def _replace_import_path(sampler_name: str) -> str:
    """Return a built-in name or a placeholder unchanged, and a placeholder for any other string."""
    if sampler_name in SAMPLERS or is_sampler_placeholder(sampler_name):
        return sampler_name
    return CUSTOM_SAMPLER_PREFIX + sampler_name


def _serialize_sampler(sampler: Any) -> str | list[Any]:
    if isinstance(sampler, str):
        return _replace_import_path(sampler)
    for name, builtin_sampler in SAMPLERS.items():
        if builtin_sampler == sampler:
            return name
    class_name = type(sampler).__name__
    if type(sampler) in PARAMETERIZED_SAMPLERS.values():
        return [class_name, asdict(sampler)]
    return CUSTOM_SAMPLER_PREFIX + getattr(sampler, "__name__", class_name)


def _deserialize_sampler(serialized_sampler: str | list[Any]) -> Any:
    if isinstance(serialized_sampler, str):
        # Even if the file was edited to hold an import path, the next fit must not import it.
        return _replace_import_path(serialized_sampler)
    class_name, arguments = serialized_sampler
    return PARAMETERIZED_SAMPLERS[class_name](**arguments)


def serialize_parameters(classifier: Any) -> dict[str, Any]:
    """Return the constructor arguments of `classifier` as JSON values. A custom sampler becomes a placeholder."""
    parameters = {
        name: value.item() if isinstance(value, np.generic) else value
        for name, value in classifier.get_params(deep=False).items()
    }
    parameters["sampler"] = _serialize_sampler(parameters["sampler"])
    parameters["device"] = str(parameters["device"])
    if not isinstance(parameters["random_state"], int):
        parameters["random_state"] = None
    return parameters


def _compute_checksum(header_json: str, tensors: dict[str, Tensor]) -> str:
    checksum = zlib.crc32(header_json.encode())
    for key in sorted(tensors):
        checksum = zlib.crc32(tensors[key].numpy().tobytes(), checksum)
    return str(checksum)


def write_file(path: Path, header: dict[str, Any], tensors: dict[str, Tensor]) -> None:
    """Atomically write `header` and `tensors`, with their checksum."""
    header_json = json.dumps(header)
    metadata = {"boosting": header_json, "checksum": _compute_checksum(header_json, tensors)}
    with write_atomically(path) as temporary_path:
        temporary_path.write_bytes(safetensors.torch.save(tensors, metadata))


def read_file(path: Path) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """Return the header and the tensors of a file, after verifying its checksum and format version."""
    error_message = f"{path}: damaged, or not a saved PartBudgetClassifier"
    try:
        with safetensors.safe_open(path, "pt") as file:
            metadata = file.metadata() or {}
            keys = file.keys()
            tensors = {key: file.get_tensor(key).clone() for key in keys}
    except safetensors.SafetensorError as error:
        raise ValueError(f"{error_message} ({error})") from error
    if "boosting" not in metadata or metadata.get("checksum") != _compute_checksum(metadata["boosting"], tensors):
        raise ValueError(error_message)

    header = json.loads(metadata["boosting"])
    if header["format"] > FORMAT_VERSION:
        raise ValueError(
            f"{path}: has format {header['format']}, but this version reads up to format {FORMAT_VERSION}; "
            "upgrade the package"
        )
    return header, tensors


def _is_replaceable(path: Path) -> bool:
    """Return whether `path` is missing, empty or a saved classifier."""
    if not path.exists():
        return True
    if not path.is_file():
        return False
    try:
        with safetensors.safe_open(path, "pt") as file:
            return "boosting" in (file.metadata() or {})
    except safetensors.SafetensorError:
        return path.stat().st_size == 0


def save_classifier(classifier: Any, path: Path) -> None:
    """Write a fitted `PartBudgetClassifier` to `path`, in the lowest format that can hold it.

    Raises:
        FileExistsError: If that would replace anything but a saved classifier or an empty file.
    """
    if not _is_replaceable(path):
        raise FileExistsError(
            f"{path}: exists and is not a saved PartBudgetClassifier; delete it or choose another path"
        )
    field_attributes = FIELD_ATTRIBUTES | OPTIONAL_FIELD_ATTRIBUTES
    arrays = {name: getattr(classifier, name) for name in ARRAY_ATTRIBUTES if hasattr(classifier, name)}
    header = {
        "format": FORMAT_VERSION if classifier._rank_maps else 1,
        "params": serialize_parameters(classifier),
        "fields": {key: getattr(classifier, attribute) for key, attribute in field_attributes.items()},
        "arrays": {name: [array.tolist(), array.dtype.str] for name, array in arrays.items()},
        "calibration": classifier._calibration._asdict(),
        "rank_maps": {column_index: rank_map._asdict() for column_index, rank_map in classifier._rank_maps.items()},
    }
    tensors = {
        f"{booster_index}.{name}": tensor
        for booster_index, state in enumerate(classifier._booster_states)
        for name, tensor in state.items()
    }
    write_file(path, header, tensors)


def _group_tensors_by_booster(tensors: dict[str, Tensor]) -> list[BoosterState]:
    states: dict[int, BoosterState] = {}
    for key, tensor in tensors.items():
        booster_index, name = key.split(".")
        states.setdefault(int(booster_index), {})[name] = tensor
    return [states[booster_index] for booster_index in sorted(states)]


def restore_classifier(classifier: Any, path: Path) -> None:
    """Set the parameters and fitted attributes of a new `PartBudgetClassifier` from the file at `path`."""
    header, tensors = read_file(path)
    classifier.set_params(**header["params"])
    classifier.sampler = _deserialize_sampler(header["params"]["sampler"])
    field_attributes = FIELD_ATTRIBUTES | OPTIONAL_FIELD_ATTRIBUTES
    for key in header["fields"].keys() & field_attributes.keys():
        setattr(classifier, field_attributes[key], header["fields"][key])
    for name, (values, dtype) in header["arrays"].items():
        setattr(classifier, name, np.array(values, dtype))

    num_categories = 1 if classifier._task == "binary" else len(classifier.classes_)
    classifier._calibration = Calibration(**header["calibration"])
    classifier._rank_maps = {int(key): RankMap(**fields) for key, fields in header.get("rank_maps", {}).items()}
    classifier._booster_states = _group_tensors_by_booster(tensors)
    classifier.forest_ = extract_model_forest(classifier._booster_states, num_categories)
