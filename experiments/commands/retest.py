"""`partwise test SWEEP_DIR`: tests every finished trial again, into a sweep directory of its own."""

import json
import logging
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import yaml

from experiments.commands.evaluate import evaluate_run
from experiments.config import PATH_KEYS
from experiments.config.signatures import iterate_overrides
from experiments.dashboard import write_dashboard
from experiments.results.factors import RETEST_FACTOR
from experiments.results.terminal import print_sweep_tables
from experiments.sweep_directory import SweepDirectory, TrialStatus
from experiments.sweeping.heartbeat import HeartbeatWriter
from experiments.sweeping.identity import add_defaults, get_test_time_keys
from experiments.sweeping.input_checks import DataChecker
from experiments.sweeping.reporting import report_failures
from experiments.sweeping.spec import Settings
from experiments.sweeping.stored_runs import StoredRun, StoredRuns
from experiments.sweeping.trials import compute_name_hash, format_argument, format_directory_name
from experiments.training.run_directory import RunDirectory, diff_configs
from partwise.errors import InputError, check_argument, format_suggestion
from partwise.io.files import read_json
from partwise.io.outputs import check_replaceable

logger = logging.getLogger("partwise")


@dataclass
class Retest:
    """The test of `trained_run`'s model with the command-line `arguments`, under the name and factors of a trial."""

    name: str
    factors: Settings
    trained_run: StoredRun
    arguments: list[str]


def _parse_overrides(arguments: Sequence[str]) -> dict[str, str]:
    overrides = dict(iterate_overrides(arguments))
    for key in overrides.keys() & PATH_KEYS:
        if overrides[key] not in ("", "null"):
            overrides[key] = str(Path(overrides[key]).expanduser().resolve())
    for key in ("trainer.devices", "trainer.num_nodes"):
        check_argument(overrides.get(key, "1") == "1", key, overrides.get(key), "1 in the test of a sweep")
    return overrides


def _select_overrides(overrides: dict[str, str], run: StoredRun) -> dict[str, str]:
    """Return `overrides` without the arguments that the classes of `run` lack. Other trials may have them."""
    known_keys = add_defaults(run.settings)
    selected_overrides = {}
    for key, value in overrides.items():
        section, *names = key.removesuffix("+").split(".")
        is_class_argument = section in ("model", "data") and section not in overrides and len(names) == 1
        if not is_class_argument or f"{section}.{names[0]}" in known_keys:
            selected_overrides[key] = value
    return selected_overrides


def _plan_retests(stored_runs: StoredRuns, overrides: dict[str, str]) -> list[Retest]:
    """Return a retest for each finished trial. Trials that `overrides` make equal get one."""
    retests: dict[str, Retest] = {}
    unused_keys = set(overrides)
    for name, entry in stored_runs.manifest_entries.items():
        if entry["shared"]:
            continue
        run = stored_runs.get_run(name)
        trained_run = run if run is None or run.is_training else stored_runs.find_tested_run(run)
        if run is None or trained_run is None or not trained_run.directory.is_finished:
            logger.warning("%s has no finished model, so it is not tested", name)
            continue

        test_time_keys = get_test_time_keys(run.settings)
        changed_keys = diff_configs(trained_run.settings, run.settings).keys() & test_time_keys
        values = {key: format_argument(run.settings[key]) for key in sorted(changed_keys)}
        run_overrides = _select_overrides(overrides, run)
        unused_keys -= run_overrides.keys()
        factors = dict(entry["factors"])
        for key in factors.keys() & run_overrides.keys() & test_time_keys:
            factors[key] = run_overrides[key] if key in PATH_KEYS else yaml.safe_load(run_overrides[key])
        values = {key: value for key, value in values.items() if key not in run_overrides} | run_overrides
        arguments = [f"--{key}={value}" for key, value in values.items()]
        retests.setdefault(f"{trained_run.name} {factors} {arguments}", Retest(name, factors, trained_run, arguments))

    if retests and unused_keys:
        key = min(unused_keys)
        known_keys = {known_key for run in stored_runs for known_key in run.settings}
        raise InputError(f"unknown key '{key}'.{format_suggestion(key, known_keys)}")
    return list(retests.values())


def _get_default_directory(sweep: SweepDirectory, overrides: dict[str, str]) -> Path:
    short_values = {key: Path(value).name if key in PATH_KEYS else value for key, value in overrides.items()}
    name = format_directory_name(short_values) or "test"
    return sweep.root / "tests" / f"{name}-{compute_name_hash(repr(sorted(overrides.items())))}"


def _is_up_to_date(retest: Retest, run_directory: RunDirectory, data_checker: DataChecker) -> bool:
    """Return whether an earlier command has finished `retest`, after its model was trained."""
    if not run_directory.is_finished:
        return False
    run = StoredRun(run_directory)
    if not data_checker.has_same_data(run, run.load_config(), retest.trained_run):
        raise InputError(
            f"{run_directory.path}: the data has changed since this test; delete it or choose another --out"
        )
    return run_directory.result_path.stat().st_mtime >= retest.trained_run.directory.result_path.stat().st_mtime


def _run_retests(retests: Sequence[Retest], output: SweepDirectory) -> list[str]:
    """Run the `retests` that `output` lacks in this process, and return the names of those that failed."""
    data_checker = DataChecker()
    statuses = {}
    for retest in retests:
        is_up_to_date = _is_up_to_date(retest, RunDirectory(output.get_run_path(retest.name)), data_checker)
        statuses[retest.name] = TrialStatus.FINISHED if is_up_to_date else TrialStatus.WAITING

    heartbeat = HeartbeatWriter(output)
    heartbeat.update(statuses)
    with heartbeat.write_periodically():
        for retest in retests:
            if statuses[retest.name] == TrialStatus.FINISHED:
                continue
            heartbeat.update(statuses | {retest.name: TrialStatus.RUNNING})
            output.clear_final_status(retest.name)
            try:
                evaluate_run(retest.trained_run.directory.path, retest.arguments, output.get_run_path(retest.name))
                statuses[retest.name] = TrialStatus.FINISHED
            except InputError as error:
                statuses[retest.name] = TrialStatus.FAILED
                output.write_final_status(retest.name, TrialStatus.FAILED)
                output.append_to_log(retest.name, f"error: {error}")
            logger.info("%s: %s", retest.name, statuses[retest.name])
        heartbeat.update(statuses)
    return [name for name, status in statuses.items() if status == TrialStatus.FAILED]


def _check_output_directory(output: SweepDirectory, origin: dict[str, object]) -> None:
    check_replaceable(output.dashboard_path, "dashboard")
    if output.manifest_path.exists() and output.read_manifest().get("retest") != origin:
        raise InputError(f"{output.root} holds a sweep, or a test with other settings; choose another --out")


def _print_json(retests: Sequence[Retest], output: SweepDirectory) -> None:
    trials = []
    for retest in retests:
        run_directory = RunDirectory(output.get_run_path(retest.name))
        result = read_json(run_directory.result_path) if run_directory.is_finished else None
        trials.append({"name": retest.name, "factors": retest.factors, "result": result})
    print(json.dumps({"directory": str(output.root), "trials": trials}))


def retest_sweep(path: Path, arguments: Sequence[str], output_directory: Path | None, as_json: bool) -> None:
    """Test the model of each finished trial in the sweep directory `path` again. No trial's own result changes.

    Args:
        path: The sweep directory.
        arguments: Overrides of test-time settings. Each applies to the trials whose classes accept it.
        output_directory: Becomes a sweep directory with the same factors. By default, it is in `path/tests`.
        as_json: Print each trial's result, instead of the table.

    Raises:
        InputError: If a test failed. The other tests still run and are reported.
    """
    sweep = SweepDirectory(path)
    manifest = sweep.read_manifest()
    if "retest" in manifest:
        raise InputError(f"{path} holds tests and no models; pass the directory of the sweep that they have tested")
    overrides = _parse_overrides(arguments)
    retests = _plan_retests(StoredRuns(sweep), overrides)
    if not retests:
        raise InputError(f"{path} has no finished trial to test; rerun the sweep's command to resume it")

    output = SweepDirectory(output_directory or _get_default_directory(sweep, overrides))
    origin: dict[str, object] = {"sweep": manifest["name"], "overrides": overrides}
    _check_output_directory(output, origin)
    # The extra factor keeps a retest from sharing a mean with its original, even if their settings are equal.
    entries = [
        {"name": retest.name, "factors": retest.factors | {RETEST_FACTOR: output.root.name}, "shared": False}
        for retest in retests
    ]
    with RunDirectory(output.root).acquire_lock():
        output.write_manifest(manifest["name"], manifest["table"], entries, retest=origin)
        failed_names = _run_retests(retests, output)
        if not any(output.get_run_path(retest.name).exists() for retest in retests):
            output.manifest_path.unlink()  # A mistyped setting must not add failed trials to the sweep's table.
            raise InputError(output.read_log_tail(retests[0].name).rpartition("error: ")[2])
        write_dashboard([output.root], output.dashboard_path)

    if as_json:
        _print_json(retests, output)
    else:
        print_sweep_tables(output.root)
        print(f"The scores and the dashboard are in {output.root}")
    report_failures(output, failed_names)
