"""Where a backbone's configuration and weights come from. Cached files are used without a network request.

A name is that of a model in timm's registry, `googlenet`, `hf-hub:OWNER/REPOSITORY[@REVISION]` or `local-dir:PATH`.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import timm
from huggingface_hub import hf_hub_download, try_to_load_from_cache
from huggingface_hub.errors import RemoteEntryNotFoundError
from timm.models import parse_model_name

from partwise.backbones import googlenet
from partwise.errors import InputError, format_suggestion, summarize_error
from partwise.io.files import read_json

LOCAL_SOURCE = "local-dir"
CONFIG_FILE_NAME = "config.json"
# In order of preference. timm loads the pickle files with weights_only=True.
HUB_WEIGHTS_FILE_NAMES = ("model.safetensors", "pytorch_model.bin")
LOCAL_WEIGHTS_FILE_NAMES = (*HUB_WEIGHTS_FILE_NAMES, "pytorch_model.pth", "model.pth")

SourceConfig = dict[str, Any]  # The contents of the config.json that timm writes next to a model's weights


def _parse_name(name: str) -> tuple[str | None, str]:
    """Return the source prefix of `name`, or None for a registered model, and the rest of `name`."""
    try:
        return parse_model_name(name)
    except ValueError as error:
        raise InputError(f"invalid backbone: {error}") from error


def is_local_name(name: str) -> bool:
    return _parse_name(name)[0] == LOCAL_SOURCE


def make_name_absolute(name: str) -> str:
    """Return `name`, with the directory of a `local-dir:` name resolved."""
    source, identifier = _parse_name(name)
    return f"{source}:{Path(identifier).expanduser().resolve()}" if source == LOCAL_SOURCE else name


def _check_registered_name(name: str) -> None:
    if name == googlenet.NAME:
        return
    if not timm.is_model(name):
        raise InputError(f"timm has no backbone '{name}'.{format_suggestion(name, timm.list_pretrained())}")
    try:
        timm.get_pretrained_cfg(name)
    except RuntimeError as error:
        architecture, _, tag = name.partition(".")
        tagged_names = timm.list_pretrained(f"{architecture}.*")
        raise InputError(
            f"cannot get the pretrained weights of '{name}': timm has no tag '{tag}' for {architecture}."
            f"{format_suggestion(name, tagged_names)} Without a tag, the default weights are used."
        ) from error


def _get_hub_file(repository: str, file_names: Sequence[str]) -> Path:
    """Return the first of `file_names` that is cached, or else the first that `OWNER/NAME[@REVISION]` has."""
    repository_id, _, revision = repository.partition("@")
    for file_name in file_names:
        cached_path = try_to_load_from_cache(repository_id, file_name, revision=revision or None)
        if isinstance(cached_path, str):
            return Path(cached_path)
    for file_name in file_names:
        try:
            return Path(hf_hub_download(repository_id, file_name, revision=revision or None))
        except RemoteEntryNotFoundError:
            continue
    raise LookupError(f"{repository_id} has no {' or '.join(file_names)}")


def _get_local_file(directory: str, file_names: Sequence[str]) -> Path:
    for file_name in file_names:
        path = Path(directory, file_name).expanduser()
        if path.is_file():
            return path
    raise InputError(
        f"backbone '{LOCAL_SOURCE}:{directory}': the directory has no {' or '.join(file_names)}; "
        "name one that timm.models.save_for_hf wrote"
    )


def read_source_config(name: str) -> SourceConfig | None:
    """Validate `name`, and return the config.json of an `hf-hub:` or `local-dir:` name, or None for other names."""
    source, identifier = _parse_name(name)
    if source is None:
        _check_registered_name(name)
        return None

    if source == LOCAL_SOURCE:
        config_path = _get_local_file(identifier, [CONFIG_FILE_NAME])
    else:
        try:
            config_path = _get_hub_file(identifier, [CONFIG_FILE_NAME])
        except Exception as error:
            raise InputError(
                f"cannot get the {CONFIG_FILE_NAME} of backbone '{name}' ({summarize_error(error)}). Check the name "
                f"and connect to huggingface.co once, or name a copy of the repository as {LOCAL_SOURCE}:DIRECTORY."
            ) from error

    config = read_json(config_path)
    if not isinstance(config, dict) or not isinstance(config.get("architecture"), str):
        raise InputError(
            f"backbone '{name}' is not a timm model: its {CONFIG_FILE_NAME} has no 'architecture'. "
            "Models of other libraries, such as transformers, need their timm equivalent."
        )
    _check_registered_name(config["architecture"])
    return config


def get_pretrained_weights_path(name: str) -> Path:
    """Return the pretrained weights file of the model `name`, downloading it if it is not cached."""
    read_source_config(name)  # An invalid name is reported before any weights are downloaded.
    if name == googlenet.NAME:
        return googlenet.get_weights_path()
    source, identifier = _parse_name(name)
    if source == LOCAL_SOURCE:
        return _get_local_file(identifier, LOCAL_WEIGHTS_FILE_NAMES)

    repository = identifier if source else getattr(timm.get_pretrained_cfg(name), "hf_hub_id", None)
    if not repository:
        raise InputError(
            f"cannot get the pretrained weights of '{name}' (timm lists no hub repository for it). "
            "Pass a local file as --model.backbone_weights."
        )
    try:
        return _get_hub_file(repository, HUB_WEIGHTS_FILE_NAMES)
    except Exception as error:
        raise InputError(
            f"cannot get the pretrained weights of '{name}' ({summarize_error(error)}). "
            "Connect to huggingface.co once, or pass a local file as --model.backbone_weights."
        ) from error
