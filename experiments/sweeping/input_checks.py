"""Checks that a sweep's stored runs used the data and weights that are in the files now."""

import copy
from collections.abc import Collection
from dataclasses import replace

from experiments.config import Config
from experiments.sweeping.identity import describe_data
from experiments.sweeping.stored_runs import StoredRun, StoredRuns
from experiments.sweeping.trials import Trial
from experiments.training.splits import SPLITS, restore_splits
from experiments.training.tested_samples import exclude_training_images
from experiments.training.weight_files import compute_weight_hashes
from partwise.errors import InputError


class DataChecker:
    """Compares the data fingerprints of runs with the files. Runs that recorded the same one cost a single read."""

    def __init__(self) -> None:
        self._results: dict[tuple[str, str | None], bool] = {}

    def has_same_data(self, run: StoredRun, config: Config, tested_run: StoredRun | None = None) -> bool:
        """Return whether `run` began on the samples that `config.data` reads now.

        Args:
            run: A run that has recorded a fingerprint.
            config: Its DataModule must be unread, and stays so.
            tested_run: If `run` is a test, the run whose model it has tested.
        """
        cache_key = (describe_data(config.flat_settings), run.fingerprint)
        if cache_key not in self._results:
            data = copy.copy(config.data)
            if tested_run is None:
                fingerprint = restore_splits(run.directory, data).compute_fingerprint(SPLITS, run.run_format)
            else:
                exclude_training_images(replace(config, data=data), tested_run.directory, tested_run.load_config())
                fingerprint = data.compute_fingerprint(("test",), run.run_format)
            self._results[cache_key] = fingerprint == run.fingerprint
        return self._results[cache_key]


def check_stored_data(stored_runs: StoredRuns, trials: Collection[Trial], checker: DataChecker) -> None:
    """Raise `InputError` if the data of one of `trials` has changed since any stored run began on it."""
    configs_by_name = {trial.name: trial.config for trial in trials}
    configs_by_data = {describe_data(trial.config.flat_settings): trial.config for trial in trials}
    for run in stored_runs:
        config = configs_by_name.get(run.name) or configs_by_data.get(describe_data(run.settings))
        tested_run = None if run.is_training else stored_runs.find_tested_run(run)
        is_checkable = run.fingerprint is not None and (run.is_training or tested_run is not None)
        if config is None or not is_checkable:
            continue
        if not checker.has_same_data(run, config, tested_run):
            raise InputError(
                f"{run.directory.path}: the data has changed since this trial began (data.root is "
                f"{config.data.root}); restore it, choose another --out to train on the new data, or score the trained "
                f"models on it with `partwise test {run.directory.path.parents[1]}`"
            )


def check_stored_weights(stored_runs: StoredRuns, trials: Collection[Trial]) -> None:
    """Raise `InputError` if a weights file of one of `trials` has changed since any stored run began with it."""
    current_hashes = {
        (key, trial.config.flat_settings[key]): file_hash
        for trial in trials
        for key, file_hash in compute_weight_hashes(trial.config).items()
    }
    for run in stored_runs:
        for key, stored_hash in run.directory.read_weight_hashes().items():
            path = run.settings.get(key)
            if run.directory.is_finished and current_hashes.get((key, path), stored_hash) != stored_hash:
                raise InputError(
                    f"{run.directory.path}: the weights in {key} ({path}) have changed since this trial began; "
                    "restore them or choose another --out"
                )
