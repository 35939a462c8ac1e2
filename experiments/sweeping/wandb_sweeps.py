"""Weights & Biases sweeps: the file for `wandb sweep`, the trials of its agents, and a workspace."""

import json
import os
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml
from filelock import FileLock

from experiments.config import PATH_KEYS
from experiments.sweep_directory import SweepDirectory, TrialStatus
from experiments.sweeping.planning import Planner
from experiments.sweeping.process import run_partwise_command
from experiments.sweeping.spec import Sweep
from experiments.sweeping.trials import Trial
from experiments.training.tracking import AGENT_VARIABLES, RETEST_TAG, STEP_METRIC, create_tracker
from experiments.training.wandb_settings import OFFLINE_MODES, import_wandb, normalize_environment, resolve_destination
from partwise.errors import InputError, wrap_read_errors
from partwise.io.files import write_text
from partwise.io.outputs import check_replaceable

NUM_OCCLUSION_LEVELS = 4
SEED_PARAMETER = "seed"
TRIAL_ARGUMENTS = ["--only", "${args_json}"]  # W&B substitutes the trial's parameters.


def _get_parameter_name(factor: str) -> str:
    return factor.replace(".", "/")  # W&B reads a dot as nesting.


def _convert_domain(domain: Any) -> dict[str, Any]:
    """Convert a list of choices, or a `low` to `high` range, to a W&B sweep parameter."""
    if isinstance(domain, list):
        return {"values": domain}
    is_log = domain.get("log", False)
    if isinstance(domain["low"], int) and isinstance(domain["high"], int):
        distribution = "q_log_uniform_values" if is_log else "int_uniform"
        return {"distribution": distribution, "min": domain["low"], "max": domain["high"]}
    distribution = "log_uniform_values" if is_log else "uniform"
    return {"distribution": distribution, "min": float(domain["low"]), "max": float(domain["high"])}


def _create_agent_command(sweep: Sweep, sweep_path: Path, output_directory: Path) -> list[str]:
    command = ["partwise", "sweep", str(sweep_path.resolve()), f"--out={output_directory.resolve()}"]
    for key, value in sweep.trial_overrides.items():
        if key in PATH_KEYS and value != "null":
            value = str(Path(value).expanduser().resolve())
        command.append(f"--{key}={value}")
    return [*command, *sweep.sweep_arguments, *TRIAL_ARGUMENTS]


def _is_exported_sweep(path: Path) -> bool:
    with suppress(yaml.YAMLError, TypeError, KeyError):
        config = yaml.safe_load(path.read_bytes())
        return bool(config["program"] == "partwise" and config["command"][-2:] == TRIAL_ARGUMENTS)
    return False


def export_sweep(sweep: Sweep, sweep_path: Path, output_directory: Path, export_path: Path) -> None:
    """Write a W&B sweep to `export_path`. Its agents run the trials of `sweep_path` into `output_directory`."""
    check_replaceable(export_path, "sweep --export", _is_exported_sweep, option="--export")
    config: dict[str, Any] = {"name": sweep.name}
    if sweep.search is None:
        config["method"] = "grid"
        domains: dict[str, Any] = {factor: list(values) for factor, values in sweep.grid.items()}
    else:
        config["method"] = "bayes" if sweep.search.method == "optuna" else "random"
        config["run_cap"] = sweep.search.trials
        goal = "maximize" if sweep.search.mode == "max" else "minimize"
        config["metric"] = {"name": sweep.search.metric, "goal": goal}
        domains = dict(sweep.search.space)
    domains[SEED_PARAMETER] = sweep.seeds

    config["parameters"] = {_get_parameter_name(key): _convert_domain(domain) for key, domain in domains.items()}
    config["program"] = "partwise"
    config["command"] = _create_agent_command(sweep, sweep_path, output_directory)
    write_text(export_path, yaml.safe_dump(config, sort_keys=False, allow_unicode=True))


def _log_stored_metrics(trial: Trial, directory: SweepDirectory) -> None:
    with create_tracker(trial.config, directory.get_run_path(trial.name)) as tracker:
        tracker.log_metrics(directory.read_metrics(trial.name), 0)


def _run_with_dependencies(trial: Trial, directory: SweepDirectory, environment: dict[str, str]) -> None:
    # A dependency must not log to the W&B run that the agent created for `trial`.
    dependency_environment = {name: value for name, value in environment.items() if name not in AGENT_VARIABLES}
    for dependency in trial.dependencies:
        _run_with_dependencies(dependency, directory, dependency_environment)

    arguments = trial.prepare_arguments(directory)
    # Several agents can need the same trial. One runs it while the others wait.
    with FileLock(directory.get_lock_path(trial.name)):
        if directory.read_final_status(trial.name) == TrialStatus.FINISHED:
            if all(name in environment for name in AGENT_VARIABLES):  # The agent's run still needs the metrics.
                _log_stored_metrics(trial, directory)
            return

        directory.clear_final_status(trial.name)
        run_partwise_command(arguments, directory.get_log_path(trial.name), environment)
        if directory.read_final_status(trial.name) != TrialStatus.FINISHED:
            directory.write_final_status(trial.name, TrialStatus.FAILED)
            raise InputError(f"{trial.name} failed: {directory.read_log_tail(trial.name)}")


def _select_trial(planner: Planner, parameters_json: str) -> Trial:
    with wrap_read_errors("--only", "JSON object of parameters"):
        parameters = json.loads(parameters_json)
        factors = {factor: parameters[_get_parameter_name(factor)] for factor in planner.sweep.factors}
        seed = parameters[SEED_PARAMETER]
    for trial in planner.trials.values():
        if not trial.is_shared and trial.factors == factors and trial.config.seed == seed:
            return trial
    if planner.sweep.search is None:
        raise InputError(f"--only: the sweep has no trial {parameters_json}; list its trials with --dry-run")
    return planner.add_trial(factors, seed)


def run_single_trial(planner: Planner, parameters_json: str) -> Trial:
    """Run one trial and its dependencies without Ray.

    Args:
        planner: The planner of the sweep.
        parameters_json: A JSON object with `seed` and the value of each factor, whose dots are written as slashes.
    """
    trial = _select_trial(planner, parameters_json)
    planner.update_stored_runs()
    planner.write_manifest()
    _run_with_dependencies(trial, planner.directory, dict(os.environ))
    return trial


def _create_workspace_sections(is_detector: bool) -> list[Any]:
    from wandb_workspaces.reports.v2 import BarPlot, LinePlot, MediaBrowser
    from wandb_workspaces.workspaces import Section

    if is_detector:
        score_keys = [f"test/L{level}/mAP" for level in range(NUM_OCCLUSION_LEVELS)]
        curve_keys = ["train/loss", "train/loss_step", "train/lr", "val/mAP"]
    else:
        score_keys = ["test/mAP", "test/accuracy"]
        curve_keys = ["train/error", "train/num_parts", "val/mAP"]
    section_panels: dict[str, Any] = {
        "Scores": [BarPlot(title=key, metrics=[key]) for key in score_keys],
        "Training": [LinePlot(title=key, x=STEP_METRIC, y=[key]) for key in curve_keys],
        "Examples": [MediaBrowser(media_keys=["examples"])],
    }
    return [Section(name=name, panels=panels, is_open=True) for name, panels in section_panels.items()]


def save_workspace(sweep: Sweep, example_trial: Trial) -> str:
    """Save a W&B workspace that groups the runs of `sweep` by its factors, and return its URL."""
    settings = example_trial.config.wandb
    destination = resolve_destination(settings.project, settings.entity)
    if not destination.is_requested:
        raise InputError("--workspace requires a W&B project; name one with --wandb.project")
    if destination.mode in OFFLINE_MODES:
        raise InputError(
            f"--workspace needs the server, but W&B's mode is {destination.mode}; "
            "unset WANDB_MODE and run `wandb online`"
        )
    normalize_environment()
    wandb = import_wandb()
    from wandb_workspaces import workspaces

    sections = _create_workspace_sections(is_detector=hasattr(example_trial.config.data, "levels"))
    runset_settings = workspaces.RunsetSettings(
        filters=[workspaces.Metric("Group") == settings.group, workspaces.Tags().notin([RETEST_TAG])],
        # Without the suffix, a dotted factor would be looked up in a nested config, as `model.value.kernel_size`.
        groupby=[workspaces.Config(f"{factor}.value") for factor in sweep.factors],
    )
    try:
        if not wandb.login(prompt=False, verify=False):
            raise wandb.Error("not logged in; run `wandb login`")
        entity = destination.entity or wandb.Api().default_entity
        workspace = workspaces.Workspace(
            entity, destination.project, sweep.name, sections=sections, runset_settings=runset_settings
        )
        return str(workspace.save().url)
    except wandb.Error as error:
        raise InputError(f"cannot save the workspace: {error}") from error
