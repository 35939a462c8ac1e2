"""Schedulers decide which trial starts next, and which running trial is pruned."""

from typing import TYPE_CHECKING, Any

from experiments.results.collecting import read_curves
from experiments.sweep_directory import TrialStatus
from experiments.sweeping.heartbeat import HeartbeatWriter
from experiments.sweeping.planning import Planner
from experiments.sweeping.spec import SearchConfig, Settings
from experiments.sweeping.trials import Trial
from partwise.errors import InputError, check_argument

if TYPE_CHECKING:
    from optuna import Study
    from optuna.distributions import BaseDistribution

MIN_TRIALS_BEFORE_PRUNING = 3


class Scheduler:
    """Tracks the status of the trials of `planner`, and starts them in order as their dependencies finish.

    Attributes:
        example_trial: A trial with typical settings, available even before a search has proposed one.
    """

    example_trial: Trial

    def __init__(self, planner: Planner) -> None:
        self.planner = planner
        self.directory = planner.directory
        self.heartbeat = HeartbeatWriter(planner.directory)
        self._statuses: dict[str, TrialStatus] = {}

    @property
    def trials(self) -> list[Trial]:
        return list(self.planner.trials.values())

    @property
    def unproposed_count(self) -> int:
        """The number of trials that are still to be added to `trials`."""
        return 0

    @property
    def has_waiting_trials(self) -> bool:
        return self.unproposed_count > 0 or TrialStatus.WAITING in self.get_statuses().values()

    def get_statuses(self) -> dict[str, TrialStatus]:
        return {trial.name: self.get_status(trial) for trial in self.trials}

    def update_heartbeat(self, slot_count: int = 1) -> None:
        self.heartbeat.update(self.get_statuses(), slot_count, self.unproposed_count)

    def get_status(self, trial: Trial) -> TrialStatus:
        if trial.name not in self._statuses:
            stored_status = self.directory.read_final_status(trial.name)
            if stored_status is None or stored_status == TrialStatus.FAILED:  # An earlier failure is retried.
                stored_status = TrialStatus.WAITING
            self._statuses[trial.name] = stored_status
        if self._statuses[trial.name] == TrialStatus.WAITING:
            dependency_statuses = {self.get_status(dependency) for dependency in trial.dependencies}
            if dependency_statuses & {TrialStatus.FAILED, TrialStatus.SKIPPED}:
                self._statuses[trial.name] = TrialStatus.SKIPPED
        return self._statuses[trial.name]

    def start_next_trial(self) -> Trial | None:
        """Mark the first waiting trial whose dependencies have finished as running, and return it."""
        for trial in self.trials:
            if self.get_status(trial) != TrialStatus.WAITING:
                continue
            if all(self.get_status(dependency) == TrialStatus.FINISHED for dependency in trial.dependencies):
                self._statuses[trial.name] = TrialStatus.RUNNING
                self.directory.clear_final_status(trial.name)
                return trial
        return None

    def should_prune(self, trial: Trial) -> bool:
        """Return whether the running `trial` should be stopped early."""
        return False

    def end_trial(self, trial: Trial, is_pruned: bool) -> None:
        """Record that the process of `trial` has exited. A trial that wrote its result counts as finished."""
        status = self.directory.read_final_status(trial.name)
        if status != TrialStatus.FINISHED:
            status = TrialStatus.PRUNED if is_pruned else TrialStatus.FAILED
            self.directory.write_final_status(trial.name, status)
        self._statuses[trial.name] = status


class GridScheduler(Scheduler):
    """Runs every combination of the grid with every seed."""

    def __init__(self, planner: Planner) -> None:
        super().__init__(planner)
        for seed in planner.sweep.seeds:  # Seeds vary slowest, so that every cell of the table has a value early.
            for factors in planner.sweep.iterate_grid():
                self.example_trial = planner.add_trial(factors, seed)
        planner.check_unknown_keys()


def _create_distribution(key: str, domain: Any) -> BaseDistribution:
    """Convert an entry of `search.space` to an Optuna distribution."""
    from optuna import distributions

    if isinstance(domain, list) and domain:
        # Optuna samples the index, because a choice can itself be a list.
        return distributions.CategoricalDistribution(range(len(domain)))
    is_range = isinstance(domain, dict) and {"low", "high"} <= domain.keys() <= {"low", "high", "log"}
    check_argument(is_range, f"search.space.{key}", domain, "a list of choices, or low, high and optionally log")
    try:
        if isinstance(domain["low"], int) and isinstance(domain["high"], int):
            return distributions.IntDistribution(**domain)
        return distributions.FloatDistribution(float(domain["low"]), float(domain["high"]), domain.get("log", False))
    except (ValueError, TypeError) as error:
        raise InputError(f"search.space.{key}: {error}") from error


def _create_study(search: SearchConfig, seed: int) -> Study:
    import optuna

    optuna.logging.set_verbosity(optuna.logging.ERROR)
    direction: Any = "maximize" if search.mode == "max" else "minimize"
    if search.method == "random":
        return optuna.create_study(
            direction=direction, sampler=optuna.samplers.RandomSampler(seed=seed), pruner=optuna.pruners.NopPruner()
        )
    return optuna.create_study(
        direction=direction,
        sampler=optuna.samplers.TPESampler(seed=seed),
        pruner=optuna.pruners.MedianPruner(n_startup_trials=MIN_TRIALS_BEFORE_PRUNING),
    )


class OptunaScheduler(Scheduler):
    """Runs the trials that Optuna proposes. The study is not stored, but rebuilt from the sweep directory."""

    def __init__(self, planner: Planner, search: SearchConfig) -> None:
        super().__init__(planner)
        self.search = search
        self._seed = planner.sweep.seeds[0]
        self._distributions = {key: _create_distribution(key, domain) for key, domain in search.space.items()}
        self._optuna_trials: dict[str, Any] = {}
        self._last_reported_steps: dict[str, int] = {}
        self._validate_search_space()
        planner.check_unknown_keys()

        stored_entries = [entry for entry in planner.stored_runs.manifest_entries.values() if not entry["shared"]]
        # With an unchanged seed, a resumed search would repeat its first proposals.
        self._study = _create_study(search, self._seed + len(stored_entries))
        for entry in stored_entries:
            self._restore_trial(entry["name"], entry["factors"])

    def _validate_search_space(self) -> None:
        """Build a config for every choice, and for both bounds of every range."""
        for key, domain in self.search.space.items():
            distribution: Any = self._distributions[key]
            values = domain if isinstance(domain, list) else [distribution.low, distribution.high]
            for value in values:
                self.example_trial = self.planner.create_trial({key: value}, self._seed, name="")

    def _convert_to_factors(self, optuna_parameters: Settings) -> Settings:
        factors = {}
        for key, value in optuna_parameters.items():
            domain = self.search.space[key]
            factors[key] = domain[value] if isinstance(domain, list) else value
        return factors

    def _convert_to_optuna_parameters(self, factors: Settings) -> Settings:
        mismatch_message = f"{self.directory.root} contains a sweep with a different search.space; choose another --out"
        if factors.keys() != self.search.space.keys():
            raise InputError(mismatch_message)
        parameters = {}
        for key, domain in self.search.space.items():
            if not isinstance(domain, list):
                parameters[key] = factors[key]
            elif factors[key] in domain:
                parameters[key] = domain.index(factors[key])
            else:
                raise InputError(mismatch_message)
        return parameters

    def _restore_trial(self, name: str, factors: Settings) -> None:
        self._study.enqueue_trial(self._convert_to_optuna_parameters(factors))
        self._optuna_trials[name] = self._study.ask(self._distributions)
        trial = self.planner.add_trial(factors, self._seed, name)
        if self.get_status(trial) != TrialStatus.WAITING:
            self._report_new_values(trial)
            self._report_result(trial)

    @property
    def unproposed_count(self) -> int:
        return max(0, self.search.trials - len(self._optuna_trials))

    def start_next_trial(self) -> Trial | None:
        if self.unproposed_count > 0 and TrialStatus.WAITING not in self.get_statuses().values():
            name = f"trial-{len(self._optuna_trials):03}"
            optuna_trial = self._study.ask(self._distributions)
            self._optuna_trials[name] = optuna_trial
            self.planner.add_trial(self._convert_to_factors(optuna_trial.params), self._seed, name)
            self.planner.write_manifest()
        return super().start_next_trial()

    def _report_new_values(self, trial: Trial) -> bool:
        """Pass the unreported values of the search metric in metrics.csv to Optuna. Return whether there were any."""
        curve = read_curves(self.directory.get_run_path(trial.name) / "metrics.csv").get(self.search.metric)
        if curve is None:
            return False
        last_reported_step = self._last_reported_steps.get(trial.name, -1)
        for step, value in zip(curve.steps, curve.values, strict=True):
            if step > last_reported_step:
                self._optuna_trials[trial.name].report(value, step)
                self._last_reported_steps[trial.name] = step
        return self._last_reported_steps.get(trial.name, -1) > last_reported_step

    def should_prune(self, trial: Trial) -> bool:
        if trial.is_shared or not self._report_new_values(trial):
            return False
        return bool(self._optuna_trials[trial.name].should_prune())

    def _report_result(self, trial: Trial) -> None:
        from optuna.trial import TrialState

        optuna_trial = self._optuna_trials[trial.name]
        status = self.get_status(trial)
        if status != TrialStatus.FINISHED:
            self._study.tell(optuna_trial, state=TrialState.PRUNED if status == TrialStatus.PRUNED else TrialState.FAIL)
            return

        metrics = self.directory.read_metrics(trial.name)
        if self.search.metric not in metrics:
            available_keys = ", ".join(key for key in metrics if key.startswith("val/") and "/AP/" not in key)
            remedy = f"choose one of {available_keys}" if available_keys else "set --data.val_fraction"
            raise InputError(f"{trial.name} did not report search.metric {self.search.metric}; {remedy}")
        self._study.tell(optuna_trial, metrics[self.search.metric])

    def end_trial(self, trial: Trial, is_pruned: bool) -> None:
        super().end_trial(trial, is_pruned)
        if not trial.is_shared:
            self._report_new_values(trial)
            self._report_result(trial)
