"""Recognizes that a sweep directory, its data or its weights are at other paths than its stored runs name."""

from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from experiments.config import PATH_KEYS, Config
from experiments.sweep_directory import SweepDirectory
from experiments.sweeping.identity import describe_data
from experiments.sweeping.input_checks import DataChecker
from experiments.sweeping.spec import Settings
from experiments.sweeping.stored_runs import StoredRun, StoredRuns
from experiments.training.weight_files import compute_weight_hashes
from partwise.errors import InputError

DATA_PATH_KEYS = ("data.root", "data.occluders")


class MoveDetector:
    """Calls `stored_runs.move_path` for each path whose contents the sweep now reads from another path.

    Args:
        stored_runs: The runs of the sweep directory.
        data_checker: Compares datasets.
        requested_settings: The settings that the sweep gives its trials. A path among them has not moved.
    """

    def __init__(
        self, stored_runs: StoredRuns, data_checker: DataChecker, requested_settings: Iterable[Settings]
    ) -> None:
        self._stored_runs = stored_runs
        self._data_checker = data_checker
        values = {str(settings[key]) for settings in requested_settings for key in PATH_KEYS if key in settings}
        self._requested_paths = {str(Path(value).expanduser().resolve()) for value in values}
        self._examined_inputs: set[str] = set()

    def detect_moved_directory(self, directory: SweepDirectory) -> None:
        """Point each setting that names a shared trial in another copy of the sweep at the one in `directory`."""
        shared_names = {run.name for run in self._stored_runs if run.is_shared}
        for run in self._stored_runs:
            for key in PATH_KEYS:
                old_path = run.settings.get(key)
                if old_path is None or old_path in self._requested_paths or Path(old_path).name not in shared_names:
                    continue
                new_path = str(directory.get_run_path(Path(old_path).name))
                if new_path != old_path:
                    self._stored_runs.move_path(key, old_path, new_path)

    def detect_moved_inputs(self, config: Config) -> None:
        """Find the stored runs that read the data or the weights of `config` from other paths."""
        settings = config.flat_settings
        paths = {key: settings[key] for key in PATH_KEYS if settings.get(key) is not None}
        inputs = f"{paths} {describe_data(settings)}"
        if inputs in self._examined_inputs:
            return
        self._examined_inputs.add(inputs)
        self._requested_paths.update(paths.values())

        for run in self._stored_runs:
            changed_keys = {key for key in paths if run.settings.get(key) not in (None, *self._requested_paths)}
            if not changed_keys or not run.is_training:
                continue
            moved_keys = self._find_keys_of_equal_weights(run, config)
            if not changed_keys.isdisjoint(DATA_PATH_KEYS) and self._has_moved_data(run, config):
                moved_keys.update(DATA_PATH_KEYS)
            for key in moved_keys & changed_keys:
                self._stored_runs.move_path(key, run.settings[key], paths[key])

    @staticmethod
    def _find_keys_of_equal_weights(run: StoredRun, config: Config) -> set[str]:
        equal_items = run.directory.read_weight_hashes().items() & compute_weight_hashes(config).items()
        return {key for key, _ in equal_items}

    def _has_moved_data(self, run: StoredRun, config: Config) -> bool:
        settings = config.flat_settings
        if describe_data(run.settings, DATA_PATH_KEYS) != describe_data(settings, DATA_PATH_KEYS):
            return False
        if run.settings.get("data.root") == settings.get("data.root") and Path(run.settings["data.occluders"]).exists():
            return False  # Other occluders call for a new test.
        with suppress(InputError):  # The trial reports data that cannot be read.
            return self._data_checker.has_same_data(run, config)
        return False
