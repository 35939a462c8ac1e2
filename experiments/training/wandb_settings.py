"""Where a run is tracked, according to the recipe, the environment and W&B's settings files."""

import os
import re
from pathlib import Path
from typing import Any, NamedTuple

from partwise.errors import InputError, check_argument

DEFAULT_PROJECT = "partwise"
PROJECT_PATTERN = re.compile(r"(?:(?P<entity>[^/\\#?%:]+)/)?(?P<project>[^/\\#?%:]{1,128})")
OFFLINE_MODES = ("offline", "dryrun", "disabled")
ONLINE_MODES = ("online", "run", "shared")
# What a sweep passes to its trials. Credentials are omitted, since Ray may write a task's arguments to disk.
FORWARDED_SETTINGS = ("base_url", "entity", "organization", "console", "disable_git", "ignore_globs", "init_timeout")
FORWARDED_VARIABLES = (
    "WANDB_PROJECT",
    "WANDB_APP_URL",
    "WANDB_TAGS",
    "WANDB_NOTES",
    "WANDB_JOB_TYPE",
    "WANDB_USERNAME",
    "WANDB_USER_EMAIL",
    "WANDB_HTTP_TIMEOUT",
    "WANDB_INSECURE_DISABLE_SSL",
    "WANDB_DISABLE_CODE",
    "WANDB_SAVE_CODE",
    "WANDB__DISABLE_STATS",
    "WANDB__DISABLE_META",
    "WANDB__SERVICE_WAIT",
)
FORWARDED_PATH_VARIABLES = (
    "WANDB_CONFIG_DIR",
    "WANDB_CACHE_DIR",
    "WANDB_DATA_DIR",
    "WANDB_IDENTITY_TOKEN_FILE",
    "WANDB_CREDENTIALS_FILE",
    "NETRC",
)


class Destination(NamedTuple):
    """A run's W&B mode, project and entity. `is_requested` is whether the user named the project for this run."""

    mode: str
    project: str
    entity: str | None
    is_requested: bool


def import_wandb() -> Any:
    """Import wandb with its error telemetry disabled."""
    os.environ["WANDB_ERROR_REPORTING"] = "false"
    import wandb

    return wandb


def _read_settings_files() -> dict[str, str]:
    """Return the global settings, overridden by those that `wandb offline` or `wandb init` wrote for this directory."""
    wandb = import_wandb()
    global_path = Path(os.environ.get("WANDB_CONFIG_DIR") or "~/.config/wandb", "settings").expanduser()
    settings: dict[str, str] = {}
    # With WANDB_DIR set, wandb reads the working directory's file, but `wandb offline` writes to that directory's.
    for root_directory in (str(Path.cwd()), os.environ.get("WANDB_DIR")):
        if root_directory:
            global_settings = None if settings else str(global_path)
            files = wandb.Settings(root_dir=root_directory, settings_system=global_settings).read_system_settings()
            settings |= files.all()
    return settings


def get_user_setting(name: str) -> str | None:
    """Return a W&B setting, such as `base_url`, from its environment variable or else from the settings files."""
    return os.environ.get(f"WANDB_{name.upper()}") or _read_settings_files().get(name)


def _get_user_mode() -> str | None:
    mode = get_user_setting("mode")
    is_valid = mode is None or mode in OFFLINE_MODES + ONLINE_MODES
    check_argument(is_valid, "W&B's mode (WANDB_MODE or wandb/settings)", mode, "online, offline or disabled")
    if mode in ONLINE_MODES and not os.environ.get("WANDB_MODE"):
        return None  # `wandb enabled` writes this to undo `wandb disabled`. It does not ask for an upload.
    return mode


def resolve_destination(project: str | None, entity: str | None) -> Destination:
    """Combine the recipe's `wandb.project`, which may be `ENTITY/PROJECT`, and `wandb.entity` with W&B's settings."""
    requested_project = project or os.environ.get("WANDB_PROJECT")
    project_path = requested_project or get_user_setting("project") or DEFAULT_PROJECT
    match = PROJECT_PATTERN.fullmatch(project_path)
    if match is None:
        raise InputError(
            f"wandb.project must be NAME or TEAM/NAME, with at most 128 characters and none of / \\ # ? % : in NAME, "
            f"got {project_path!r}"
        )
    if entity and match["entity"] not in (None, entity):
        raise InputError(f"wandb.project={project_path} and wandb.entity={entity} name different teams; remove one")
    mode = _get_user_mode() or ("online" if requested_project else "offline")
    entity = match["entity"] or entity or get_user_setting("entity")
    return Destination(mode, match["project"], entity, is_requested=bool(requested_project))


def normalize_environment() -> None:
    """Rewrite the variables that wandb would reject when it starts: empty ones, and a project with an entity."""
    for name in [name for name, value in os.environ.items() if name.startswith("WANDB_") and not value]:
        del os.environ[name]
    entity, separator, project = os.environ.get("WANDB_PROJECT", "").partition("/")
    if separator:
        os.environ.update(WANDB_ENTITY=entity, WANDB_PROJECT=project)


def get_forwarded_environment() -> dict[str, str]:
    """Return the variables that give a process with another home or working directory this one's W&B settings."""
    variables = {f"WANDB_{name.upper()}": get_user_setting(name) for name in FORWARDED_SETTINGS}
    variables["WANDB_MODE"] = _get_user_mode()
    variables |= {name: os.environ.get(name) for name in FORWARDED_VARIABLES}
    for name in FORWARDED_PATH_VARIABLES:
        if os.environ.get(name):
            variables[name] = str(Path(os.environ[name]).expanduser().resolve())
    return {name: value for name, value in variables.items() if value}
