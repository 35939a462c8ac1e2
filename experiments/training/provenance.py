"""Which code a run used: its git commits, and the hash of the model's source."""

import subprocess
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import yaml

from experiments.config import Config
from experiments.training.source_code import (
    HASH_LENGTH,
    PROJECT_ROOT,
    hash_model_source,
    is_installed,
    parse_user_modules,
)
from partwise.features.cache import compute_cache_key

GIT_TIMEOUT_SECONDS = 10
IGNORED_TRAINER_KEYS = ("logger", "plugins", "profiler")


def _find_class_modules(settings: Any) -> Iterator[str]:
    """Yield the module of each `class_path` in nested `settings`."""
    if isinstance(settings, dict):
        if isinstance(settings.get("class_path"), str):
            yield settings["class_path"].rpartition(".")[0]
        settings = [value for key, value in settings.items() if key not in IGNORED_TRAINER_KEYS]
    if isinstance(settings, list):
        for value in settings:
            yield from _find_class_modules(value)


def _list_recipe_modules(config: Config) -> list[str]:
    class_modules = _find_class_modules(yaml.safe_load(config.text))
    return [type(config.model).__module__, *(name for name in class_modules if name)]


def compute_source_hash(config: Config) -> str:
    """Hash Partwise's model code, and the user's modules that the classes of `config` are defined in or import."""
    return hash_model_source(_list_recipe_modules(config))


def _read_git_state(directory: Path) -> tuple[str, bool] | None:
    """Return the commit that is checked out at `directory` and whether tracked files differ from it, if git knows."""
    # Without optional locks, parallel trials do not make the user's own git commands fail.
    command = ["git", "--no-optional-locks", "status", "--porcelain=v2", "--branch", "--untracked-files=no"]
    try:
        output = subprocess.run(command, cwd=directory, capture_output=True, check=True, timeout=GIT_TIMEOUT_SECONDS)
    except OSError, subprocess.SubprocessError:
        return None
    lines = output.stdout.splitlines()
    commit = next(line.split()[-1].decode() for line in lines if line.startswith(b"# branch.oid"))
    return None if commit == "(initial)" else (commit, any(not line.startswith(b"#") for line in lines))


def get_commits(config: Config) -> dict[str, Any]:
    """Return `commit` and `dirty` for the user's code, and both with the prefix `partwise_` for a checkout of Partwise.

    The user's repository is that of the recipe's own classes, or else that of the working directory. Code that is not
    in a repository has no keys.
    """
    user_paths = [path for path in parse_user_modules(_list_recipe_modules(config)) if not is_installed(path)]
    directories = {"": user_paths[0].parent if user_paths else Path.cwd()}
    if (PROJECT_ROOT / ".git").exists():  # An installed copy may lie inside another project's repository.
        directories["partwise_"] = PROJECT_ROOT
    fields: dict[str, Any] = {}
    for prefix, directory in directories.items():
        state = _read_git_state(directory)
        if state is not None:
            fields[f"{prefix}commit"], fields[f"{prefix}dirty"] = state
    return fields


def append_source_hash(earlier_hashes: Sequence[str], source_hash: str) -> list[str]:
    """Return the versions of the code that a model has passed through, now that `source_hash` continues or tests it."""
    is_unchanged = bool(earlier_hashes) and earlier_hashes[-1] == source_hash
    return list(earlier_hashes) if is_unchanged else [*earlier_hashes, source_hash]


def describe_source_hashes(source_hashes: Sequence[str]) -> dict[str, Any]:
    """Return their fields in result.json. A run on several versions gets a `source_hash` that equals none of them."""
    if len(source_hashes) == 1:
        return {"source_hash": source_hashes[0]}
    return {"source_hash": compute_cache_key(*source_hashes)[:HASH_LENGTH], "source_hashes": list(source_hashes)}
