"""A trial of a sweep, and the name of its run directory."""

import json
import re
from dataclasses import dataclass, field
from typing import Any

from experiments.config import Config
from experiments.sweep_directory import SweepDirectory
from experiments.sweeping.spec import Settings
from partwise.features.cache import compute_cache_key
from partwise.io.files import write_text

MAX_NAME_LENGTH = 100
NAME_HASH_LENGTH = 4


@dataclass
class Trial:
    """One run of a sweep.

    Attributes:
        name: The name of its run directory. It spells the factors that the sweep had when the run began.
        factors: Its value of each factor.
        config: All of its settings.
        dependencies: The trials that must finish before it starts.
        source_trial: A trial that differs only in test-time settings. Its model is tested, and none is trained.
        is_shared: Other trials depend on it, and it is excluded from the comparison.
        is_in_grid: False for a trial that only other trials need. Its `factors` are empty.
    """

    name: str
    factors: Settings
    config: Config
    dependencies: list[Trial] = field(default_factory=list)
    source_trial: Trial | None = None
    is_shared: bool = False
    is_in_grid: bool = True

    def prepare_arguments(self, directory: SweepDirectory) -> list[str]:
        """Write the trial's recipe to `directory`, and return the arguments of the `partwise` command that runs it."""
        recipe_path = directory.get_recipe_path(self.name)
        write_text(recipe_path, self.config.text)
        output_option = f"--out={directory.get_run_path(self.name)}"
        if self.source_trial is None:
            return ["train", str(recipe_path), output_option]
        return ["test", str(directory.get_run_path(self.source_trial.name)), output_option, f"--config={recipe_path}"]


def format_argument(value: Any) -> str:
    """Return the command-line form of a setting's value."""
    return value if isinstance(value, str) else json.dumps(value, default=str)


def compute_name_hash(*values: str) -> str:
    return compute_cache_key(*values)[:NAME_HASH_LENGTH]


def format_directory_name(settings: Settings) -> str:
    """Return a name for `settings` that is valid on any file system."""
    description = ",".join(f"{key.removeprefix('model.')}={format_argument(value)}" for key, value in settings.items())
    name = re.sub(r"[^a-z0-9_.,=+-]+", "-", description.lower())
    name = name[:MAX_NAME_LENGTH].lstrip(".-")
    if name != description:  # Different descriptions can be sanitized to the same name.
        name = f"{name}-{compute_name_hash(description)}"
    return name


def format_trial_name(factors: Settings, seed: int) -> str:
    """Return the name of a new trial. Stored sweeps are resumed by it, so it must not change."""
    name = format_directory_name(factors)
    return f"{name},seed={seed}" if name else f"seed={seed}"
