"""The trials that sweep.json lists: those of the present grid, and those that earlier commands have run."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from typing import Any

from experiments.sweeping.identity import SEED_KEY, add_defaults, describe_settings
from experiments.sweeping.spec import Settings
from experiments.sweeping.stored_runs import StoredRuns
from experiments.sweeping.trials import Trial

Entry = dict[str, Any]


def _create_entry(trial: Trial) -> Entry:
    entry = {"name": trial.name, "factors": trial.factors, "shared": trial.is_shared}
    if trial.source_trial is not None:
        entry["source"] = trial.source_trial.name
    return entry


def _select_closest_factors(candidates: Sequence[Settings], factors: Settings) -> Settings:
    """Return the candidate that agrees with most of `factors`. There are several if variants have equal settings."""
    return max(candidates, key=lambda candidate: sum(item in candidate.items() for item in factors.items()))


def create_manifest_entries(
    trials: Collection[Trial], stored_runs: StoredRuns, swept_factors: Sequence[str]
) -> list[Entry]:
    """Return an entry for each of `trials`, and for each stored run of other seeds or values.

    Runs that differ only in their seed get the same factors, even if the grid has changed between them.
    """
    entries = {trial.name: _create_entry(trial) for trial in trials if trial.is_in_grid or trial.is_shared}
    settings = {run.name: run.settings for run in stored_runs}
    settings |= {trial.name: trial.config.flat_settings for trial in trials}
    experiments = {name: describe_settings(run_settings, [SEED_KEY]) for name, run_settings in settings.items()}
    grid_factors = defaultdict(list)
    for name, entry in entries.items():
        grid_factors[experiments[name]].append(entry["factors"])

    earlier_factors: dict[str, Settings] = defaultdict(dict)
    for run in stored_runs:
        default_entry = {"name": run.name, "factors": {}, "shared": run.is_shared}
        stored_entry = stored_runs.manifest_entries.get(run.name, default_entry)
        experiment = experiments[run.name]
        earlier_factors[experiment] |= stored_entry["factors"]
        if run.name not in entries:
            candidates = grid_factors.get(experiment, [stored_entry["factors"]])
            entries[run.name] = stored_entry | {"factors": _select_closest_factors(candidates, stored_entry["factors"])}

    # A factor that only some of the trials were planned with still has a value in the others.
    factor_names = dict.fromkeys([*swept_factors, *(name for entry in entries.values() for name in entry["factors"])])
    for name, entry in entries.items():
        if not entry["shared"]:
            values = add_defaults(settings[name]) | earlier_factors[experiments[name]] | entry["factors"]
            entry["factors"] = {factor: values[factor] for factor in factor_names if factor in values}
    return list(entries.values())
