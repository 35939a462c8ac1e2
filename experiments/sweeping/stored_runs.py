"""The runs that earlier commands have left in a sweep directory, found by name or by their settings."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import cached_property

import yaml

from experiments.config import Config, load_config
from experiments.settings import flatten_settings, read_settings
from experiments.sweep_directory import SweepDirectory
from experiments.sweeping.identity import describe_settings, describe_training, is_steered_by_validation
from experiments.sweeping.spec import Settings
from experiments.training.run_directory import RUN_FORMAT, RunDirectory, diff_configs
from partwise.errors import InputError, wrap_read_errors
from partwise.io.files import read_json, write_text

SHARED_NAME_PREFIX = "shared-"


class StoredRun:
    """The finished or interrupted run of a trial.

    Attributes:
        settings: Its config by dotted key, with `moved_paths` applied.
        moved_paths: The new value of each setting whose file or directory has moved since the run began.
        fingerprint: The fingerprint of its data, or None if it was killed before it recorded one.
        run_format: The format of `fingerprint`.
        is_training: It trains a model, rather than testing another trial's.
    """

    def __init__(self, directory: RunDirectory) -> None:
        self.directory = directory
        self.name = directory.path.name
        self.is_shared = self.name.startswith(SHARED_NAME_PREFIX)
        self.settings = flatten_settings(read_settings(directory.config_path))
        self.moved_paths: dict[str, str] = {}

        with wrap_read_errors(directory.data_path, "data record"):
            data_record = dict(read_json(directory.data_path)) if directory.data_path.exists() else {}
            self.run_format: int = data_record.get("format", 1)
            if self.run_format > RUN_FORMAT:
                raise ValueError(f"it has format {self.run_format}; upgrade Partwise")
        self.fingerprint: str | None = data_record.get("fingerprint")
        self.is_training = bool(data_record.get("training_images")) or directory.model_directory.exists()

    def load_config(self, overrides: Sequence[str] = ()) -> Config:
        path_overrides = [f"--{key}={path}" for key, path in self.moved_paths.items()]
        return load_config(self.directory.config_path, [*path_overrides, *overrides])

    def check_config(self, config: Config) -> None:
        """Like `RunDirectory.check_config`, but with `moved_paths` applied."""
        if not self.moved_paths:
            self.directory.check_config(config)
            return
        for difference in diff_configs(self.settings, config.flat_settings).values():
            raise InputError(
                f"{self.directory.path} holds a run with another config ({difference}); choose another --out"
            )

    def write_moved_paths(self) -> None:
        """Apply `moved_paths` to the run's config.yaml."""
        config = read_settings(self.directory.config_path)
        for key, path in self.moved_paths.items():
            section, _, name = key.rpartition(".")
            arguments = config[section]["init_args"] if section else config
            arguments[name] = path
        write_text(self.directory.config_path, yaml.safe_dump(config, sort_keys=False, allow_unicode=True))
        self.moved_paths = {}


class StoredRuns:
    """The runs in `directory`. Other runs than those of its trials are ignored, since `--out` can be any directory.

    Args:
        directory: The sweep directory, which need not exist.
        compares_validation: The sweep's table shows a validation metric, which a test of another model lacks.

    Attributes:
        manifest_entries: The manifest's entry of each trial, by name. A trial that `--only` has run has none.
    """

    def __init__(self, directory: SweepDirectory, compares_validation: bool = False) -> None:
        entries = directory.read_manifest()["trials"] if directory.manifest_path.exists() else []
        self.manifest_entries = {entry["name"]: entry for entry in entries}
        self._compares_validation = compares_validation
        self._runs: dict[str, StoredRun] = {}
        for name in dict.fromkeys([*self.manifest_entries, *directory.list_started_trials()]):
            run_directory = RunDirectory(directory.get_run_path(name))
            if run_directory.config_path.exists():
                self._runs[name] = StoredRun(run_directory)

    def __iter__(self) -> Iterator[StoredRun]:
        return iter(self._runs.values())

    def get_run(self, name: str) -> StoredRun | None:
        return self._runs.get(name)

    def uses_validation(self, settings: Settings) -> bool:
        """Return whether the validation metrics of a trial with `settings` affect what the sweep reports."""
        return self._compares_validation or is_steered_by_validation(settings)

    def describe_training(self, settings: Settings) -> str:
        return describe_training(settings, self.uses_validation(settings))

    @cached_property
    def _runs_by_description(self) -> dict[str, list[StoredRun]]:
        """Each run under its `describe_settings`, and if it trains, its `describe_training`; finished ones first."""
        runs = defaultdict(list)
        for run in sorted(self, key=lambda run: (not run.is_training, not run.directory.is_finished)):
            if run.is_shared:
                continue
            runs[describe_settings(run.settings)].append(run)
            if run.is_training:
                runs[self.describe_training(run.settings)].append(run)
        return dict(runs)

    def find_equal_runs(self, settings: Settings) -> list[StoredRun]:
        """Return the runs whose effective settings are `settings`."""
        return self._runs_by_description.get(describe_settings(settings), [])

    def find_training_run(self, settings: Settings) -> StoredRun | None:
        """Return a run that trains the model that `settings` would."""
        return next(iter(self._runs_by_description.get(self.describe_training(settings), [])), None)

    def find_tested_run(self, test_run: StoredRun) -> StoredRun | None:
        """Return the run whose model `test_run` has tested, unless that was deleted."""
        source_name = self.manifest_entries.get(test_run.name, {}).get("source")
        if source_name is not None:
            return self.get_run(source_name)
        # `--only` and older versions do not record the source.
        description = describe_training(test_run.settings)
        candidates = (run for run in self if run.is_training and describe_training(run.settings) == description)
        return self.find_training_run(test_run.settings) or next(candidates, None)

    def move_path(self, key: str, old_path: str, new_path: str) -> None:
        """Record that `old_path`, as the value of the setting `key`, is now at `new_path`. Nothing is written."""
        for run in self:
            if run.settings.get(key) == old_path:
                run.settings[key] = new_path
                run.moved_paths[key] = new_path
        vars(self).pop("_runs_by_description", None)
