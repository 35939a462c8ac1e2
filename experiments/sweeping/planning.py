"""Turns a sweep's factors into trials, each with a validated config and its dependencies."""

import json
from pathlib import Path
from typing import Any

from experiments import catalog
from experiments.config import Config, get_constructor_parameters, load_config
from experiments.config.schema import GRADIENT_TRAINING_KEYS
from experiments.settings import flatten_settings, read_settings
from experiments.sweep_directory import SweepDirectory
from experiments.sweeping.identity import (
    SEED_KEY,
    TEST_TIME_DATA_KEYS,
    describe_settings,
    describe_training,
    get_test_time_keys,
)
from experiments.sweeping.input_checks import DataChecker, check_stored_data, check_stored_weights
from experiments.sweeping.manifest import create_manifest_entries
from experiments.sweeping.relocation import MoveDetector
from experiments.sweeping.spec import Settings, Sweep, is_nonblank_text
from experiments.sweeping.stored_runs import SHARED_NAME_PREFIX, StoredRun, StoredRuns
from experiments.sweeping.trials import Trial, compute_name_hash, format_argument, format_trial_name
from experiments.training.run_directory import IGNORED_CONFIG_KEYS, RunDirectory, diff_configs
from partwise.errors import InputError, check_argument, format_suggestion

# The only model settings that a shared trial takes from the sweep.
SHARED_MODEL_KEYS = ("model.backbone", "model.backbone_weights", "model.layer", "model.cache")

Overrides = dict[str, str]  # Command-line values by key


def _get_model_keys(recipe_path: Path) -> set[str]:
    """Return the `model.` keys that the model class of a recipe accepts."""
    recipe = flatten_settings(read_settings(recipe_path))
    class_path = recipe.get("model.class_path", recipe.get("model"))
    check_argument(isinstance(class_path, str), f"{recipe_path}: model.class_path", class_path, "a class's import path")
    return {f"model.{name}" for name in get_constructor_parameters(str(class_path))}


def _applies_to_shared_trial(key: str) -> bool:
    """The settings of the compared models and of their optimization do not apply to a shared trial."""
    if key.startswith("model."):
        return key in SHARED_MODEL_KEYS
    return key.partition(".")[0] not in GRADIENT_TRAINING_KEYS


class Planner:
    """Creates the trials of `sweep`.

    Args:
        sweep: The sweep to plan.
        directory: Its output directory. A trial takes over the run there that has its effective settings.
        recipe_directory: The base of relative recipe paths.

    Attributes:
        trials: The trials added so far by name, each after its dependencies.
        stored_runs: The runs that `directory` has already.
        max_device_count: The largest `trainer.devices` of any trial.
    """

    def __init__(self, sweep: Sweep, directory: SweepDirectory, recipe_directory: Path) -> None:
        self.sweep = sweep
        self.directory = directory
        self.trials: dict[str, Trial] = {}
        self.stored_runs = StoredRuns(directory, sweep.compares_validation)
        self.max_device_count = 1
        self._recipe_directory = recipe_directory
        self._training_trials: dict[str, Trial] = {}
        self._shared_configs: dict[str, Config] = {}
        self._reserved_names = {
            format_trial_name(factors, seed) for factors in sweep.iterate_grid() for seed in sweep.seeds
        }

        self._common_overrides = {key: format_argument(value) for key, value in sweep.settings.items()}
        self._common_overrides.update(sweep.trial_overrides)
        if sweep.gpus is not None and sweep.gpus > 1:
            self._common_overrides["trainer.devices"] = str(int(sweep.gpus))
        # Keys outside `model.` go to every trial, so `load_config` validates them.
        self._known_keys = {key for key in self._common_overrides if not key.startswith("model.")}

        grid_overrides = [self._expand_factors(factors) for factors in sweep.iterate_grid()]
        self._swept_keys = {key for overrides in grid_overrides for key in overrides}
        self._data_checker = DataChecker()
        self._move_detector = MoveDetector(
            self.stored_runs, self._data_checker, [self._common_overrides, *grid_overrides]
        )
        self._move_detector.detect_moved_directory(directory)

    def _find_recipe(self, name: Any) -> Path:
        check_argument(is_nonblank_text(name), "recipe", name, "the name or path of a recipe")
        if name in catalog.list_recipes():
            return catalog.find_recipe(name)
        return catalog.find_recipe(str(self._recipe_directory / Path(name).expanduser()))

    def _load_config(self, recipe_path: Path, overrides: Overrides, name: str, variant_names: Settings) -> Config:
        overrides = {"wandb.group": self.sweep.name, **overrides, "wandb.name": name}
        arguments = [f"--{key}={value}" for key, value in overrides.items()]
        tracking_config = json.dumps({"wandb": {"factors": variant_names}}, default=str, ensure_ascii=False)
        config = load_config(recipe_path, [*arguments, f"--config={tracking_config}"])
        self._move_detector.detect_moved_inputs(config)
        return config

    def _register_trial(self, trial: Trial) -> Trial:
        run = self.stored_runs.get_run(trial.name) or RunDirectory(self.directory.get_run_path(trial.name))
        run.check_config(trial.config)
        registered_trial = self.trials.setdefault(trial.name, trial)
        vars(registered_trial).update(vars(trial))  # It may have been added before, as another trial's dependency.
        return registered_trial

    def _get_or_add_stored_trial(self, run: StoredRun) -> Trial:
        """Return the trial of a stored run that another trial needs. It keeps the settings that it began with."""
        if run.name not in self.trials:
            monitoring_overrides = [
                f"--{key}={value}"
                for key, value in self._common_overrides.items()
                if key.startswith(IGNORED_CONFIG_KEYS) and not key.startswith("model.")
            ]
            config = run.load_config(monitoring_overrides)
            self._register_trial(Trial(run.name, {}, config, is_shared=run.is_shared, is_in_grid=False))
        return self.trials[run.name]

    def _find_shared_runs(self, config: Config) -> list[StoredRun]:
        """Return the stored shared runs that serve for `config`, whatever their seed."""
        # A common setting that has become a factor no longer reaches `config`.
        ignored_keys = {SEED_KEY, *(key for key in self._swept_keys if not key.startswith("data"))}
        description = describe_training(config.flat_settings, ignored_keys=ignored_keys)
        return [
            run
            for run in self.stored_runs
            if run.is_shared and describe_training(run.settings, ignored_keys=ignored_keys) == description
        ]

    def _get_or_add_shared_trial(self, recipe_name: str, factor_overrides: Overrides, preferred_name: str) -> Trial:
        """Return the one trial of `recipe_name` for the dataset that `factor_overrides` selects.

        If the directory has several, `preferred_name` selects among them.
        """
        recipe_path = self._find_recipe(recipe_name)
        data_overrides = {
            key: value
            for key, value in factor_overrides.items()
            if key.startswith("data") and key not in TEST_TIME_DATA_KEYS
        }
        seed = self.sweep.seeds[0]
        # Stored sweeps are resumed by this name, so it must not change.
        name_hash = compute_name_hash(recipe_name, repr(data_overrides))
        name = f"{SHARED_NAME_PREFIX}{recipe_path.stem}-{name_hash},seed={seed}"
        if name not in self._shared_configs:
            overrides = {key: value for key, value in self._common_overrides.items() if _applies_to_shared_trial(key)}
            overrides |= data_overrides | {SEED_KEY: str(seed)}
            self._shared_configs[name] = self._load_config(recipe_path, overrides, name, variant_names={})

        config = self._shared_configs[name]
        runs = self._find_shared_runs(config)
        if runs:
            return self._get_or_add_stored_trial(max(runs, key=lambda run: run.name == preferred_name))
        return self.trials.get(name) or self._register_trial(Trial(name, {}, config, is_shared=True, is_in_grid=False))

    def _expand_factors(self, factors: Settings) -> Overrides:
        """Return the settings that `factors` stand for, with each variant name replaced by the variant's settings."""
        settings: Settings = {}
        for factor, value in factors.items():
            variants = self.sweep.grid.get(factor)
            if isinstance(variants, dict):
                settings.update(variants[value])
            else:
                settings[factor] = value

        conflicting_keys = settings.keys() & self.sweep.trial_overrides.keys()
        if SEED_KEY in settings or SEED_KEY in self._common_overrides:
            conflicting_keys.add(SEED_KEY)
        if conflicting_keys:
            raise InputError(
                f"{min(conflicting_keys)} is set by the sweep; change its values with --sweep.grid.KEY or --sweep.seeds"
            )
        return {key: format_argument(value) for key, value in settings.items()}

    def create_trial(self, factors: Settings, seed: int, name: str) -> Trial:
        """Return a validated trial. Only the shared trials that it depends on are added to `trials`."""
        factor_overrides = self._expand_factors(factors)
        recipe_path = self._find_recipe(factor_overrides.pop("recipe", self.sweep.recipe))
        model_keys = _get_model_keys(recipe_path)
        self._known_keys.update(model_keys)

        def applies_to_model(key: str) -> bool:
            return key in model_keys or not key.startswith("model.")

        overrides = {key: value for key, value in self._common_overrides.items() if applies_to_model(key)}
        overrides.update(factor_overrides)
        dependencies = []
        stored_run = self.stored_runs.get_run(name)
        for key, shared_recipe_name in self.sweep.shared.items():
            if applies_to_model(key) and key not in overrides:
                stored_name = "" if stored_run is None else Path(stored_run.settings.get(key) or "").name
                dependency = self._get_or_add_shared_trial(shared_recipe_name, factor_overrides, stored_name)
                dependencies.append(dependency)
                overrides[key] = str(self.directory.get_run_path(dependency.name))
        overrides[SEED_KEY] = str(seed)

        variant_names = {factor: str(value) for factor, value in factors.items() if "." not in factor}
        config = self._load_config(recipe_path, overrides, name, variant_names)
        devices = str(config.trainer["devices"])
        check_argument(
            devices.isdecimal(), "trainer.devices", devices, "a count in a sweep, where Ray assigns the GPUs"
        )
        self.max_device_count = max(self.max_device_count, int(devices))
        return Trial(name, factors, config, dependencies)

    def _select_run_name(self, trial: Trial) -> str:
        """Return the name of a stored run with the effective settings of `trial`, or else a name for a new run."""
        settings = trial.config.flat_settings
        own_run = self.stored_runs.get_run(trial.name)
        changed_keys = set() if own_run is None else set(diff_configs(own_run.settings, settings))
        if own_run is not None and not changed_keys:
            return trial.name
        for run in self.stored_runs.find_equal_runs(settings):
            if run.name not in self._reserved_names:
                return run.name
        if changed_keys and changed_keys <= get_test_time_keys(settings, self.stored_runs.uses_validation(settings)):
            return f"{trial.name},test={compute_name_hash(describe_settings(settings))}"
        return trial.name

    def _find_source_trial(self, trial: Trial) -> Trial | None:
        """Return the trial whose model `trial` can test, or None if it must train its own."""
        settings = trial.config.flat_settings
        own_run = self.stored_runs.get_run(trial.name)
        if own_run is not None and own_run.is_training:
            return None
        training_run = self.stored_runs.find_training_run(settings)
        if training_run is not None:
            return self._get_or_add_stored_trial(training_run)

        description = self.stored_runs.describe_training(settings)
        source_trial = self._training_trials.get(description)
        if source_trial is None and (own_run is None or not own_run.directory.is_finished):
            self._training_trials[description] = trial
        return source_trial

    def add_trial(self, factors: Settings, seed: int, name: str | None = None) -> Trial:
        """Add a trial to `trials`. In a grid, it reuses the run or the model of a trial with equal settings."""
        trial = self.create_trial(factors, seed, name or format_trial_name(factors, seed))
        if self.sweep.search is None:
            run_name = self._select_run_name(trial)
            if run_name != trial.name:
                self._reserved_names.add(run_name)
                trial = self.create_trial(factors, seed, run_name)
            trial.source_trial = self._find_source_trial(trial)
            if trial.source_trial is not None:
                trial.dependencies.append(trial.source_trial)
        return self._register_trial(trial)

    def check_stored_inputs(self) -> None:
        """Raise `InputError` if the trials' data or weights have changed since a stored run began with them."""
        check_stored_weights(self.stored_runs, self.trials.values())
        check_stored_data(self.stored_runs, self.trials.values(), self._data_checker)

    def update_stored_runs(self) -> None:
        """Check the inputs of the stored runs, and write the new paths of those that have moved to their configs."""
        self.check_stored_inputs()
        for run in self.stored_runs:
            if run.moved_paths:
                run.write_moved_paths()

    def write_manifest(self) -> None:
        entries = create_manifest_entries(self.trials.values(), self.stored_runs, self.sweep.factors)
        self.directory.write_manifest(self.sweep.name, self.sweep.table_layout, entries)

    def check_unknown_keys(self) -> None:
        """Reject a common or shared setting that the model of no trial accepts."""
        unknown_keys = (self._common_overrides.keys() | self.sweep.shared.keys()) - self._known_keys
        if unknown_keys:
            key = min(unknown_keys)
            raise InputError(f"unknown key '{key}'.{format_suggestion(key, self._known_keys)}")
